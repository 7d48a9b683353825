/* How blocks share the work of a stage, and how a launch ends. */

/* launcher.py fills it. */
struct Addresses {
  int64_t *status;             /* in the host's memory: FINISHED, FAILED, or the number of a host call */
  unsigned long long *failure; /* the check's number << 40 | the place of its bad index; all ones if none */
  char *slots[SLOTS];
};
CONSTANT(Addresses, msrl_addresses)
#define AT(type, slot, start) ((type *)GLOBAL(msrl_addresses.slots[slot] + start))
#define FINISHED 0
#define FAILED (-1)

/* Block 0 leads: it alone follows the program's branches, and names each run of stages that needs the grid. */
static __device__ int next_run;
#define NO_RUN (-1)
enum Outcome { DONE, BAD_INDEX, DISMISSED };
INLINE Outcome run_stages(int run);

/* The grid goes through the next run. Every block but the first does nothing else. */
KERNEL Outcome follow() {
  GRID_BARRIER();
  return run_stages(next_run);
}

INLINE Outcome lead(int run) {
  if (threadIdx.x == 0) next_run = run;
  return follow();
}
#define LEAVE(why) { if (threadIdx.x == 0) *msrl_addresses.status = why; lead(NO_RUN); return; }

/* Between two rounds of a loop that a block runs by itself: the last has written the condition, and the next will. */
template <typename Flag> INLINE bool goes_on(const Flag *condition) {
  __syncthreads();
  return __syncthreads_or(*condition);
}

/* Whether this block has found an index out of range. The first one of all is recorded. */
template <typename Index>
KERNEL bool check(const Index *indices, uint64_t first, uint64_t end, uint64_t bound, uint64_t number) {
  bool is_bad = false;
  for (uint64_t i = first + threadIdx.x; i < end && !is_bad; i += THREADS)
    if ((is_bad = (uint64_t)(int64_t)indices[i] >= bound)) atomicMin(msrl_addresses.failure, number << 40 | i);
  return __syncthreads_or(is_bad);
}

/* A fast block may have failed in the next stage already. All must leave together, so that does not count yet. */
INLINE bool has_failed(uint64_t first, uint64_t end) {
  const uint64_t number = *(volatile unsigned long long *)msrl_addresses.failure >> 40;
  return first <= number && number < end;
}

/* Whether each index is larger than the one before, as a buffer's next rows are. Every block looks for itself. */
template <typename Index> INLINE bool is_rising(const Index *indices, int64_t stride, int64_t count) {
  bool falls = false;
  for (int64_t i = threadIdx.x + 1; i < count; i += THREADS) falls |= indices[i * stride] <= indices[(i - 1) * stride];
  return !__syncthreads_or(falls);
}

/* Lane 0 gets the values of all LANES combined, in a fixed order. Their threads are SPACING apart. */
template <int LANES, int SPACING, typename T, typename Combine>
INLINE T fold(T value, uint32_t lane, Combine combine) {
  constexpr int IN_WARP = SPACING > 1 ? 1 : LANES < 32 ? LANES : 32;
  if (IN_WARP > 1) value = fold_in_warp<IN_WARP>(value, combine);
  if (IN_WARP == LANES) return value;
  T *const own = (T *)shared_memory + threadIdx.x;
  *own = value;
  __syncthreads();
  if (lane == 0)
    for (int k = IN_WARP; k < LANES; k += IN_WARP) value = combine(value, own[k * SPACING]);
  __syncthreads();
  return value;
}
