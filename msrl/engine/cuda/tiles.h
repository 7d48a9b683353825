/* A block computes one tile of a matrix product, from slabs of both sides in shared memory. */

/* One side from the tile's corner on: rows of the left, or columns of the right. `lines` of them are left.
   Neighbours in memory are terms of one line if ALONG_SUM. IN_FOURS says that they come in aligned fours. */
template <bool ALONG_SUM_, bool IN_FOURS_> struct Side {
  static constexpr bool ALONG_SUM = ALONG_SUM_, IN_FOURS = IN_FOURS_;
  const float *data;
  int64_t line, step, lines; /* the strides from one line to the next, and along the sum */
};

struct alignas(16) Four { float at[4]; };

/* LINES lines by DEPTH terms of one side. */
template <typename Side, int LINES, int DEPTH> struct Slab {
  static constexpr bool ALONG_SUM = Side::ALONG_SUM;
  static constexpr int ROWS = ALONG_SUM ? LINES : DEPTH, FOURS = LINES * DEPTH / 4 / ROWS;
  Four fours[ROWS][FOURS + 1]; /* as it lies in memory, with a Four more to spread a column over the banks */

  /* Gives each Four that this thread fetches, with the line and the term of its first value. */
  template <typename Visit> METHOD void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < ROWS * FOURS / THREADS; i++) {
      const int row = threadIdx.x / FOURS + i * (THREADS / FOURS), column = threadIdx.x % FOURS;
      visit(fours[row][column], ALONG_SUM ? row : 4 * column, ALONG_SUM ? 4 * column : row);
    }
  }

  /* Starts to copy the terms from `first` on, of `k`. What lies beyond the side's edges becomes 0. */
  METHOD void fetch(const Side &x, int64_t first, int64_t k) {
    each([&](Four &four, int line, int term) {
      const auto exists = [&](int j) { return line + j * !ALONG_SUM < x.lines && first + term + j * ALONG_SUM < k; };
      const int64_t place = line * x.line + (first + term) * x.step;
      if constexpr (Side::IN_FOURS) {
        start_copy<16>(&four, x.data + (exists(0) ? place : 0), exists(0));
      } else {
#pragma unroll
        for (int j = 0; j < 4; j++)
          start_copy<4>(four.at + j, x.data + (exists(j) ? place + j * (ALONG_SUM ? x.step : x.line) : 0), exists(j));
      }
    });
  }

  /* Line i of the COUNT that thread `own` multiplies. They are chosen so that threads read different banks. */
  template <int COUNT> INLINE int line_of(int own, int i) {
    return ALONG_SUM ? own + i * (LINES / COUNT) : (own + i / 4 * (LINES / COUNT)) * 4 + i % 4;
  }

  /* Four terms of each of those lines. */
  template <int COUNT> METHOD void read(int own, int term, float (&found)[COUNT][4]) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const int line = line_of<COUNT>(own, i);
      const Four four = ALONG_SUM ? fours[line][term / 4] : fours[term + i % 4][line / 4];
#pragma unroll
      for (int j = 0; j < 4; j++) (ALONG_SUM ? found[i][j] : found[i / 4 * 4 + j][i % 4]) = four.at[j];
    }
  }
};

template <typename A, typename B, int ROWS, int COLUMNS, int DEPTH> struct Slabs {
  Slab<A, ROWS, DEPTH> left;
  Slab<B, COLUMNS, DEPTH> right;

  /* Calls `use` on each pair of slabs in turn, while the next are on their way into a ring of ROOM bytes. */
  template <int ROOM, typename Use> INLINE void each(const A &a, const B &b, int64_t k, Use use) {
    constexpr int RING = ROOM / sizeof(Slabs);
    static_assert(RING >= 2);
    Slabs *const ring = (Slabs *)shared_memory;
    const uint32_t count = (k + DEPTH - 1) / DEPTH;
    const auto fetch = [&](uint32_t n) {
      if (n < count) ring[n % RING].left.fetch(a, (int64_t)n * DEPTH, k), ring[n % RING].right.fetch(b, (int64_t)n * DEPTH, k);
      end_group_of_copies();
    };
#pragma unroll
    for (int n = 0; n < RING - 1; n++) fetch(n);
#pragma unroll 1
    for (uint32_t n = 0; n < count; n++) {
      wait_for_copies<RING - 2>();
      __syncthreads();
      fetch(n + RING - 1); /* into the place of the pair before, which all threads are done with */
      use(ring[n % RING]);
    }
    __syncthreads();
  }
};

/* Each thread has 8x4 sums in registers, and several slices of threads share the terms of each sum. */
template <int ROWS, int COLUMNS, typename A, typename B>
INLINE void tile(A a, B b, int64_t k, float *out, int64_t out_row) {
  constexpr int OWN_ROWS = 8, DEPTH = ROWS + COLUMNS > 64 ? 32 : 64;
  constexpr int SLICE = ROWS / OWN_ROWS * COLUMNS / 4, SLICES = THREADS / SLICE;
  typedef Slabs<A, B, ROWS, COLUMNS, DEPTH> Pair;
  typedef float Result[SLICES][ROWS][COLUMNS + 4];
  static_assert(sizeof(Result) <= SHARED_BYTES);
  /* A warp has 4 by 8 threads. Shared memory serves threads 1 or 2 apart together if they read the same. */
  const int slice = threadIdx.x / SLICE, warp = threadIdx.x % SLICE / 32, lane = threadIdx.x % 32;
  const int row = warp / (COLUMNS / 32) * 4 + lane / 16 * 2 + lane % 2, column = warp % (COLUMNS / 32) * 8 + lane / 2 % 8;
  float sums[OWN_ROWS][4] = {};
  Pair::template each<SHARED_BYTES>(a, b, k, [&](const Pair &pair) {
#pragma unroll
    for (int term = 0; term < DEPTH / SLICES; term += 4) {
      float x[OWN_ROWS][4], y[4][4];
      pair.left.read(row, slice * (DEPTH / SLICES) + term, x);
      pair.right.read(column, slice * (DEPTH / SLICES) + term, y);
#pragma unroll
      for (int i = 0; i < OWN_ROWS * 16; i++) sums[i / 16][i % 4] += x[i / 16][i / 4 % 4] * y[i % 4][i / 4 % 4];
    }
  });
  Result &result = *(Result *)shared_memory;
#pragma unroll
  for (int i = 0; i < OWN_ROWS * 4; i++) {
    const int y = Slab<A, ROWS, DEPTH>::template line_of<OWN_ROWS>(row, i / 4);
    result[slice][y][Slab<B, COLUMNS, DEPTH>::template line_of<4>(column, i % 4)] = sums[i / 4][i % 4];
  }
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
  constexpr int SIDE = 64, DEPTH = 32, LINE = DEPTH + 8, RESULT_ROW = SIDE + 4;
  typedef Slabs<A, B, SIDE, SIDE, DEPTH> Pair;
  typedef __nv_bfloat16 Rounded[SIDE][LINE];
  typedef float Result[SIDE][RESULT_ROW];
  constexpr int ROOM = SHARED_BYTES - 2 * sizeof(Rounded);
  static_assert(sizeof(Result) <= SHARED_BYTES && THREADS == 8 * 32);
  Rounded &left = *(Rounded *)(shared_memory + ROOM), &right = (&left)[1];
  const int warp = threadIdx.x / 32, row = warp / 2 * 16, column = warp % 2 * 32;
  fragment<matrix_a, 16, 16, 16, __nv_bfloat16, row_major> x;
  fragment<matrix_b, 16, 16, 16, __nv_bfloat16, col_major> y;
  fragment<accumulator, 16, 16, 16, float> sums[2];
  fill_fragment(sums[0], 0.0f), fill_fragment(sums[1], 0.0f);
  const auto round_into = [](Rounded &rounded, auto &slab) {
    slab.each([&](const Four four, int line, int term) {
#pragma unroll
      for (int j = 0; j < 4; j++)
        (slab.ALONG_SUM ? rounded[line][term + j] : rounded[line + j][term]) = __float2bfloat16(four.at[j]);
    });
  };
  Pair::template each<ROOM>(a, b, k, [&](Pair &pair) {
    round_into(left, pair.left), round_into(right, pair.right);
    __syncthreads();
#pragma unroll
    for (int term = 0; term < DEPTH; term += 16) {
      load_matrix_sync(x, &left[row][term], LINE);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        load_matrix_sync(y, &right[column + 16 * half][term], LINE);
        mma_sync(sums[half], x, y, sums[half]);
      }
    }
  });
  Result &result = *(Result *)shared_memory;
  store_matrix_sync(&result[row][column], sums[0], RESULT_ROW, mem_row_major);
  store_matrix_sync(&result[row][column + 16], sums[1], RESULT_ROW, mem_row_major);
  __syncthreads();
  for (int i = threadIdx.x; i < SIDE * SIDE; i += THREADS)
    if (i / SIDE < a.lines && i % SIDE < b.lines) out[i / SIDE * out_row + i % SIDE] = result[i / SIDE][i % SIDE];
  __syncthreads();
}
#endif
