/* Multiplies packed bfloat16 in vector registers, with AVX-512 BF16. It follows bfloat16.h. */

#if defined(ROUNDED) && !defined(__AMX_BF16__) && !defined(TILE_MULTIPLY)
#ifndef ADD_PAIRS
#include <cpuid.h>
#define ADD_PAIRS(sums, x, y) _mm512_dpbf16_ps(sums, (__m512bh)(x), (__m512bh)(y))

/* Intel's CPUs take twice as long for that instruction as for one of float32, and so gain nothing. */
static int is_available(void) {
  unsigned leaves, maker, rest[2];
  __cpuid(0, leaves, maker, rest[0], rest[1]);
  return maker == signature_AMD_ebx;
}
#else
static int is_available(void) { return 1; }
#endif

static void begin_products(void) {}
static void end_products(void) {}

static void pack_left(Packed *p, long rows, long depth, const float *a, long a_row, long a_step) {
  if (a_row == 1) pack_columns(depth, rows, a, a_step, p->left, p->left_step = BLOCK_ROWS), p->left_row = 1;
  else pack_rows(rows, depth, a, a_row, a_step, p->left), p->left_row = PAIRS, p->left_step = 1;
}

INLINE void pair_tile(const int rows, const int vectors, const Packed *p, long row, float *out, long column) {
  const long a_row = p->left_row, a_step = p->left_step;
  const uint32_t *a = p->left + row * a_row, *b = p->right;
  floats sums[6][4];
  EACH_SUM sums[i][j] = (floats){0};
  long left = p->steps;
  do {
    pairs of_b[4];
    UNROLLED for (int j = 0; j < vectors; j++) of_b[j] = ((const pairs *)b)[j];
    EACH_SUM sums[i][j] = ADD_PAIRS(sums[i][j], (pairs){0} + a[i * a_row], of_b[j]);
    a += a_step, b += PANEL;
  } while (--left);
  UNROLLED for (int i = 0; i < rows; i++) store_sums(16 * vectors, sums[i], p, out + (row + i) * p->out_row, column);
}

#define PAIR_TILE(rows, vectors) \
  KERNEL void pairs_##rows##x##vectors(const Packed *p, long row, float *out, long column) { pair_tile(rows, vectors, p, row, out, column); }
#define PAIR_TILES(vectors) PAIR_TILE(6, vectors) PAIR_TILE(4, vectors) PAIR_TILE(1, vectors)
PAIR_TILES(4) PAIR_TILES(2) PAIR_TILES(1)
#define OF_WIDTH(rows) (width == 64 ? pairs_##rows##x4 : width == 32 ? pairs_##rows##x2 : pairs_##rows##x1)

/* `out` is the first of the `rows`. */
static void multiply_panel(Packed *p, long rows, long width, float *out, long column) {
  long i = 0;
  for (; rows - i >= 6 && rows - i != 8; i += 6) OF_WIDTH(6)(p, i, out, column);
  for (; rows - i >= 4; i += 4) OF_WIDTH(4)(p, i, out, column);
  for (; i < rows; i++) OF_WIDTH(1)(p, i, out, column);
}
#define HAS_PANELS
#endif
