/* A block computes one tile of a matrix product, from slabs of both sides in shared memory. */

/* One side from the tile's corner on: rows of the left, or columns of the right. `lines` of them are left.
   Neighbours in memory are terms of one line if ALONG_SUM. IN_FOURS says that they come in aligned fours. */
template <bool ALONG_SUM_, bool IN_FOURS_> struct Side {
  static constexpr bool ALONG_SUM = ALONG_SUM_, IN_FOURS = IN_FOURS_;
  const float *data;
  int64_t line, step, lines; /* the strides from one line to the next, and along the sum */
};

struct alignas(16) Four { float at[4]; };

/* A thread's share of LINES lines by DEPTH terms. It waits in registers while the slab before is multiplied. */
template <typename Side, int LINES, int DEPTH> struct Slab {
  static constexpr bool ALONG_SUM = Side::ALONG_SUM;
  static constexpr int ROWS = ALONG_SUM ? LINES : DEPTH, FOURS = LINES * DEPTH / 4 / ROWS, SHARE = ROWS * FOURS / THREADS;
  typedef Four Shared[ROWS][FOURS + 1]; /* as it lies in memory, with a Four more to spread a column over the banks */
  Four values[SHARE];

  /* Gives the place of each Four of this thread, as the line and the term of its first value. */
  template <typename Visit> INLINE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < SHARE; i++) {
      const int row = threadIdx.x / FOURS + i * (THREADS / FOURS), column = threadIdx.x % FOURS * 4;
      visit(i, ALONG_SUM ? row : column, ALONG_SUM ? column : row);
    }
  }

  __device__ __forceinline__ void fetch(const Side &x, int64_t first, int64_t k) {
    each([&](int i, int line, int term) {
      const auto exists = [&](int j) { return line + j * !ALONG_SUM < x.lines && first + term + j * ALONG_SUM < k; };
      const int64_t place = line * x.line + (first + term) * x.step;
      values[i] = {};
      if constexpr (Side::IN_FOURS) {
        if (exists(0)) values[i] = *(const Four *)(x.data + place);
      } else {
#pragma unroll
        for (int j = 0; j < 4; j++)
          if (exists(j)) values[i].at[j] = x.data[place + j * (ALONG_SUM ? x.step : x.line)];
      }
    });
  }

  __device__ __forceinline__ void put(Shared &shared) const {
    each([&](int i, int line, int term) { (ALONG_SUM ? shared[line][term / 4] : shared[term][line / 4]) = values[i]; });
  }

  /* The four lines of thread `own`, which are chosen so that threads read different banks. */
  INLINE int line_of(int own, int i) { return ALONG_SUM ? own + i * (LINES / 4) : own * 4 + i; }

  INLINE void read(const Shared &shared, int own, int term, float (&found)[4][4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Four four = ALONG_SUM ? shared[line_of(own, i)][term / 4] : shared[term + i][own];
#pragma unroll
      for (int j = 0; j < 4; j++) (ALONG_SUM ? found[i][j] : found[j][i]) = four.at[j];
    }
  }
};

/* Each thread has 4x4 sums in registers. In a small tile, several slices of threads share the terms of each. */
template <int ROWS, int COLUMNS, typename A, typename B>
INLINE void tile(A a, B b, int64_t k, float *out, int64_t out_row) {
  constexpr int DEPTH = ROWS + COLUMNS > 64 ? 32 : 64, SLICE = ROWS / 4 * COLUMNS / 4, SLICES = THREADS / SLICE;
  typedef Slab<A, ROWS, DEPTH> Left;
  typedef Slab<B, COLUMNS, DEPTH> Right;
  struct Slabs { typename Left::Shared left; typename Right::Shared right; };
  typedef float Result[SLICES][ROWS][COLUMNS + 4];
  static_assert(sizeof(Slabs) <= SHARED_BYTES && sizeof(Result) <= SHARED_BYTES);
  Slabs &slabs = *(Slabs *)shared_memory;
  const int slice = threadIdx.x / SLICE, own = threadIdx.x % SLICE;
  const int row = own / 8 % (ROWS / 4), column = own % 8 + own / (2 * ROWS) * 8; /* a warp has 4 by 8 of them */
  float sums[4][4] = {};
  Left of_a;
  Right of_b;
  of_a.fetch(a, 0, k), of_b.fetch(b, 0, k);
#pragma unroll 1
  for (int64_t first = 0; first < k; first += DEPTH) {
    of_a.put(slabs.left), of_b.put(slabs.right);
    __syncthreads();
    if (first + DEPTH < k) of_a.fetch(a, first + DEPTH, k), of_b.fetch(b, first + DEPTH, k);
#pragma unroll 4
    for (int term = 0; term < DEPTH / SLICES; term += 4) {
      float x[4][4], y[4][4];
      Left::read(slabs.left, row, slice * (DEPTH / SLICES) + term, x);
      Right::read(slabs.right, column, slice * (DEPTH / SLICES) + term, y);
#pragma unroll
      for (int i = 0; i < 64; i++) sums[i / 4 % 4][i % 4] += x[i / 4 % 4][i / 16] * y[i % 4][i / 16];
    }
    __syncthreads();
  }
  Result &result = *(Result *)shared_memory;
#pragma unroll
  for (int i = 0; i < 16; i++) result[slice][Left::line_of(row, i / 4)][Right::line_of(column, i % 4)] = sums[i / 4][i % 4];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS / THREADS; i++) {
    const int y = threadIdx.x / COLUMNS + i * (THREADS / COLUMNS), x = threadIdx.x % COLUMNS;
    float total = result[0][y][x];
#pragma unroll
    for (int other = 1; other < SLICES; other++) total += result[other][y][x];
    if (y < a.lines && x < b.lines) out[y * out_row + x] = total;
  }
  __syncthreads();
}

#if TENSOR_CORES
/* 64x64, with both sides rounded to bfloat16 and sums in float32. Each of the 8 warps has 16 rows by 32 columns. */
template <typename A, typename B> INLINE void tile_on_tensor_cores(A a, B b, int64_t k, float *out, int64_t out_row) {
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
  Slab<A, SIDE, DEPTH> of_a;
  Slab<B, SIDE, DEPTH> of_b;
  const auto round_into = [](Slabs &shared, const auto &slab) {
    slab.each([&](int i, int line, int term) {
#pragma unroll
      for (int j = 0; j < 4; j++)
        (slab.ALONG_SUM ? shared[line][term + j] : shared[line + j][term]) = __float2bfloat16(slab.values[i].at[j]);
    });
  };
  of_a.fetch(a, 0, k), of_b.fetch(b, 0, k);
  for (int64_t first = 0; first < k; first += DEPTH) {
    round_into(left, of_a), round_into(right, of_b);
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
