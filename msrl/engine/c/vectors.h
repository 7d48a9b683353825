/* What all products share, on the vector types of gcc and clang: storing a tile, and transposition. */
#include <string.h>

#if defined(__AVX512F__) || defined(AS_AVX512) /* that one gives its tiles to any CPU, for tests */
#define WIDTH 16
#define TILE_VECTORS 4 /* a tile is 6 rows of this many vectors, and fills the registers */
#elif defined(__AVX__)
#define WIDTH 8
#define TILE_VECTORS 2
#elif defined(__aarch64__)
#define WIDTH 4
#define TILE_VECTORS 4
#else
#define WIDTH 4
#define TILE_VECTORS 2
#endif
#define TALLEST 8 /* rows of a tile */
#define DEPTH 256 /* of the slab of b that one pass keeps in cache */

#define VECTOR(count) __attribute__((vector_size(4 * count), aligned(4), may_alias))
typedef float vector VECTOR(WIDTH);
typedef int32_t mask VECTOR(WIDTH);
typedef float eight VECTOR(8);
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int32_t eight_indices __attribute__((vector_size(32)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (eight_indices){__VA_ARGS__})
#endif

/* gcc would rather load it again for each use. */
INLINE vector in_register(vector x) {
#if defined(__x86_64__) && !defined(AS_AVX512)
  __asm__("" : "+v"(x));
#endif
  return x;
}

/* Finishes a tile in its registers, and stores it. `corner` is that of the result, and `out` has the tile's rows. */
INLINE void store_tile(const int rows, const int vectors, vector sums[][4], int add, const Finish *finish,
                       const float *corner, float *const *out, long column) {
#define EACH_SUM UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++)
  if (finish) {
    if (add) EACH_SUM sums[i][j] += ((vector *)(out[i] + column))[j];
    if (finish->bias) EACH_SUM sums[i][j] += ((const vector *)(finish->bias + column))[j];
    if (finish->rectifies) EACH_SUM sums[i][j] = (vector)((mask)sums[i][j] & ~(sums[i][j] < 0));
    if (finish->gate)
      EACH_SUM sums[i][j] = (vector)((mask)sums[i][j] & (((const vector *)(finish->gate + (out[i] - corner) + column))[j] > 0));
  } else if (add) { /* rows of the result may overlap, so each is added before the next is read */
    EACH_SUM((vector *)(out[i] + column))[j] += sums[i][j];
    return;
  }
  EACH_SUM((vector *)(out[i] + column))[j] = sums[i][j];
}

INLINE void transpose_eight(eight r[8]) {
  eight t[8];
  UNROLLED for (int i = 0; i < 8; i += 2) {
    t[i] = SHUFFLE(r[i], r[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    t[i + 1] = SHUFFLE(r[i], r[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  eight u[8];
  UNROLLED for (int i = 0; i < 4; i++) {
    const int from = i / 2 * 4 + i % 2;
    u[2 * i] = SHUFFLE(t[from], t[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    u[2 * i + 1] = SHUFFLE(t[from], t[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
  UNROLLED for (int i = 0; i < 4; i++) {
    r[i] = SHUFFLE(u[i], u[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    r[i + 4] = SHUFFLE(u[i], u[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

/* rows and columns are at least 8. */
static void transpose(long rows, long columns, const float *in, long in_row, float *out, long out_row) {
  for (long left = 0; left < columns; left += 16) /* a cache line of each row */
    for (long top = 0; top < rows; top += 16)
      for (long j = left; j < left + 16 && j < columns; j += 8)
        for (long i = top; i < top + 16 && i < rows; i += 8) {
          /* The last block overlaps that before it, to end with the matrix. */
          const long row = i + 8 <= rows ? i : rows - 8, column = j + 8 <= columns ? j : columns - 8;
          eight block[8];
          UNROLLED for (int r = 0; r < 8; r++) block[r] = *(const eight *)(in + (row + r) * in_row + column);
          transpose_eight(block);
          UNROLLED for (int r = 0; r < 8; r++) *(eight *)(out + (column + r) * out_row + row) = block[r];
        }
}
