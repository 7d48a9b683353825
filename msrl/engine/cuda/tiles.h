/* A block computes one square tile of a matrix product, from slabs of both sides in shared memory. */

/* One side from the tile's corner on: rows of the left, or columns of the right. `lines` of them are left. */
struct Side {
  const float *data;
  int64_t line, step, lines; /* the strides from one line to the next, and along the sum */
};

/* A thread's share of SIDE lines by DEPTH terms. It waits in registers while the slab before is multiplied. */
template <int SIDE, int DEPTH> struct Slab {
  static constexpr int SHARE = SIDE * DEPTH / THREADS;
  float values[SHARE];

  /* Neighbouring threads take neighbouring addresses, whichever way the side lies. */
  template <typename Visit> INLINE void each(const Side &x, Visit visit) {
    const bool along_sum = x.step == 1;
    const int line = along_sum ? threadIdx.x / DEPTH : threadIdx.x % SIDE;
    const int term = along_sum ? threadIdx.x % DEPTH : threadIdx.x / SIDE;
    const int lines = along_sum ? THREADS / DEPTH : 0, terms = along_sum ? 0 : THREADS / SIDE;
#pragma unroll
    for (int i = 0; i < SHARE; i++) visit(i, line + i * lines, term + i * terms);
  }

  __device__ __forceinline__ void fetch(const Side &x, int64_t first, int64_t k) {
    each(x, [&](int i, int line, int term) {
      values[i] = line < x.lines && first + term < k ? x.data[line * x.line + (first + term) * x.step] : 0;
    });
  }
};

/* Each thread has a small square of the result in registers, and adds its terms in their order. */
template <int SIDE> KERNEL void tile(Side a, Side b, int64_t k, float *out, int64_t out_row) {
  constexpr int DEPTH = 2048 / SIDE, OWN = SIDE / 16;
  struct alignas(OWN * 4) Run { float at[OWN]; };
  typedef Run Slabs[DEPTH][16 + 1]; /* a run more, to spread a column over the banks */
  static_assert(2 * sizeof(Slabs) <= SHARED_BYTES && THREADS == 16 * 16);
  Slabs &left = *(Slabs *)shared_memory, &right = ((Slabs *)shared_memory)[1];
  const int row = threadIdx.x / 16, column = threadIdx.x % 16;
  float sums[OWN][OWN] = {};
  Slab<SIDE, DEPTH> of_a, of_b;
  of_a.fetch(a, 0, k), of_b.fetch(b, 0, k);
  for (int64_t first = 0; first < k; first += DEPTH) {
    of_a.each(a, [&](int i, int line, int term) { left[term][line / OWN].at[line % OWN] = of_a.values[i]; });
    of_b.each(b, [&](int i, int line, int term) { right[term][line / OWN].at[line % OWN] = of_b.values[i]; });
    __syncthreads();
    if (first + DEPTH < k) of_a.fetch(a, first + DEPTH, k), of_b.fetch(b, first + DEPTH, k);
#pragma unroll 8
    for (int term = 0; term < DEPTH; term++) {
      const Run x = left[term][row], y = right[term][column];
#pragma unroll
      for (int i = 0; i < OWN * OWN; i++) sums[i / OWN][i % OWN] += x.at[i / OWN] * y.at[i % OWN];
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < OWN * OWN; i++) {
    const int y = row * OWN + i / OWN, x = column * OWN + i % OWN;
    if (y < a.lines && x < b.lines) out[y * out_row + x] = sums[i / OWN][i % OWN];
  }
}

#if TENSOR_CORES
/* 64x64, with both sides rounded to bfloat16 and sums in float32. Each of the 8 warps has 16 rows by 32 columns. */
KERNEL void tile_on_tensor_cores(Side a, Side b, int64_t k, float *out, int64_t out_row) {
  using namespace nvcuda::wmma;
  constexpr int SIDE = 64, DEPTH = 64, LINE = DEPTH + 8, RESULT_ROW = SIDE + 4;
  typedef __nv_bfloat16 Slabs[SIDE][LINE];
  typedef float Result[SIDE][RESULT_ROW];
  static_assert(2 * sizeof(Slabs) <= SHARED_BYTES && sizeof(Result) <= SHARED_BYTES && THREADS == 8 * 32);
  Slabs &left = *(Slabs *)shared_memory, &right = ((Slabs *)shared_memory)[1];
  const int warp = threadIdx.x / 32, row = warp / 2 * 16, column = warp % 2 * 32;
  fragment<matrix_a, 16, 16, 16, __nv_bfloat16, row_major> x;
  fragment<matrix_b, 16, 16, 16, __nv_bfloat16, col_major> y;
  fragment<accumulator, 16, 16, 16, float> sums[2];
  fill_fragment(sums[0], 0.0f), fill_fragment(sums[1], 0.0f);
  Slab<SIDE, DEPTH> of_a, of_b;
  of_a.fetch(a, 0, k), of_b.fetch(b, 0, k);
  for (int64_t first = 0; first < k; first += DEPTH) {
    of_a.each(a, [&](int i, int line, int term) { left[line][term] = __float2bfloat16(of_a.values[i]); });
    of_b.each(b, [&](int i, int line, int term) { right[line][term] = __float2bfloat16(of_b.values[i]); });
    __syncthreads();
    if (first + DEPTH < k) of_a.fetch(a, first + DEPTH, k), of_b.fetch(b, first + DEPTH, k);
#pragma unroll
    for (int term = 0; term < DEPTH; term += 16) {
      load_matrix_sync(x, &left[row][term], LINE);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        load_matrix_sync(y, &right[column + 16 * half][term], LINE);
        mma_sync(sums[half], x, y, sums[half]);
      }
    }
    __syncthreads();
  }
  Result &result = *(Result *)shared_memory;
  store_matrix_sync(&result[row][column], sums[0], RESULT_ROW, mem_row_major);
  store_matrix_sync(&result[row][column + 16], sums[1], RESULT_ROW, mem_row_major);
  __syncthreads();
  for (int i = threadIdx.x; i < SIDE * SIDE; i += THREADS)
    if (i / SIDE < a.lines && i % SIDE < b.lines) out[i / SIDE * out_row + i % SIDE] = result[i / SIDE][i % SIDE];
  __syncthreads();
}
#endif
