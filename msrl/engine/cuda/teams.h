/* How blocks share the work of a stage, and how a launch ends. */

/* launcher.py fills it. */
struct Arguments {
  int64_t *status;             /* in the host's memory: FINISHED, FAILED, or the number of a host call */
  unsigned long long *failure; /* the check's number << 40 | the place of its bad index; all ones if none */
  int64_t resume;              /* the host call that has just returned, or 0 */
  char *slots[SLOTS];
};
#define FINISHED 0
#define FAILED (-1)
#define AT(type, slot, start) ((type *)(given.slots[slot] + start))
#define LEAVE(why) { if (blockIdx.x == 0 && threadIdx.x == 0) *given.status = why; return; }

/* The blocks that run one kernel: the whole grid, or one alone. */
struct Team {
  uint32_t rank, size;
  __device__ uint32_t thread() const { return rank * THREADS + threadIdx.x; }
  __device__ uint32_t threads() const { return size * THREADS; }
};
#define ALONE (Team{0, 1})

KERNEL Team grid_from(uint32_t first) { return {(blockIdx.x + gridDim.x - first % gridDim.x) % gridDim.x, gridDim.x}; }

#define IN_BLOCKS(first, jobs) if (const Team team = grid_from(first); team.rank < jobs)
#define IN_BLOCK(first) for (bool is_ours = grid_from(first).rank == 0; is_ours; is_ours = false)

/* Whether this block has found an index out of range. The first one of all is recorded. */
template <typename Index>
KERNEL bool check(Team team, const Index *indices, uint64_t count, uint64_t bound, uint64_t number,
                  unsigned long long *failure) {
  bool is_bad = false;
  for (uint64_t i = team.thread(); i < count && !is_bad; i += team.threads())
    if ((is_bad = (uint64_t)(int64_t)indices[i] >= bound)) atomicMin(failure, number << 40 | i);
  return __syncthreads_or(is_bad);
}

/* A fast block may have failed in the next stage already. All must leave together, so that does not count yet. */
INLINE bool has_failed(const volatile unsigned long long *failure, uint64_t first, uint64_t end) {
  const uint64_t number = *failure >> 40;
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
  constexpr int FIRST = LANES > 16 ? 16 : 1; /* these lanes gather the others, and lane 0 then gathers them */
  T *const own = (T *)shared_memory + threadIdx.x;
  *own = value;
  __syncthreads();
  if (lane < FIRST) {
    for (int k = FIRST; k < LANES; k += FIRST) value = combine(value, own[k * SPACING]);
    *own = value;
  }
  __syncthreads();
  if (FIRST == 1) return value;
  if (lane == 0)
    for (int k = 1; k < FIRST; k++) value = combine(value, own[k * SPACING]);
  __syncthreads();
  return value;
}
