/* `matmul` with both sides rounded to bfloat16, and float32 sums. It follows matrices.h.

   One instruction multiplies and adds two steps of the sum at once, so both sides are packed into words that
   hold a pair of steps each. */

typedef float floats VECTOR(16);
typedef uint32_t pairs VECTOR(16);
typedef int16_t halves __attribute__((vector_size(64)));

#if defined(__AVX512BF16__) && !defined(ROUNDED)
#include <immintrin.h>
#define ROUNDED(low, high) (halves) _mm512_cvtne2ps_pbh(high, low)
#define ADD_PAIRS(sums, x, y) _mm512_dpbf16_ps(sums, (__m512bh)(x), (__m512bh)(y))
#endif

#ifndef ROUNDED
const int msrl_has_bfloat16 = 0;
#define matmul_bfloat16 0
#else
const int msrl_has_bfloat16 = 1;

#define PAIRS (DEPTH / 2)
#define BLOCK_ROWS 128
#define PANEL 64
#define IN_TURNS 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31

/* Up to 16 floats, and zeros after them. */
INLINE floats some(const float *x, long step, long count) {
  if (step == 1 && count >= 16) return *(const floats *)x;
  floats found = {0};
  for (int i = 0; i < 16 && i < count; i++) found[i] = x[i * step];
  return found;
}

/* x[p][j] for k steps and n dense columns, to packed[p / 2][j]. */
static void pack_columns(long k, long n, const float *x, long x_step, uint32_t *packed, long packed_step) {
  for (long p = 0; p < k; p += 2, x += 2 * x_step, packed += packed_step)
    for (long j = 0; j < n; j += 16) {
      const halves both = ROUNDED(some(x + j, 1, n - j), some(x + x_step + j, 1, p + 1 < k ? n - j : 0));
#if defined(__clang__)
      *(pairs *)(packed + j) = (pairs)__builtin_shufflevector(both, both, IN_TURNS);
#else
      *(pairs *)(packed + j) = (pairs)__builtin_shuffle(both, (halves){IN_TURNS});
#endif
    }
}

/* x[i][p] for m rows and k steps, to packed[i][p / 2]. */
static void pack_rows(long m, long k, const float *x, long x_row, long x_step, uint32_t *packed) {
  for (long i = 0; i < m; i++, x += x_row, packed += PAIRS)
    for (long p = 0; p < k; p += 32)
      *(pairs *)(packed + p / 2) =
          (pairs)ROUNDED(some(x + p * x_step, x_step, k - p), some(x + (p + 16) * x_step, x_step, k - p - 16));
}

INLINE void pair_tile(const int rows, const int vectors, const Slab *s, const uint32_t *a, const uint32_t *b, float *out) {
  const long a_row = s->a_row, a_step = s->a_step;
  floats sums[6][4];
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (floats){0};
  if (s->add)
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = ((floats *)(out + i * s->out_row))[j];
  for (long left = s->k; left > 0; left--, a += a_step, b += PANEL) {
    pairs row[4];
    UNROLLED for (int j = 0; j < vectors; j++) row[j] = ((const pairs *)b)[j];
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = ADD_PAIRS(sums[i][j], (pairs){0} + a[i * a_row], row[j]);
  }
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < vectors; j++) ((floats *)(out + i * s->out_row))[j] = sums[i][j];
}

INLINE void pair_panel(const int vectors, long m, const Slab *s, const uint32_t *a, const uint32_t *b, float *out) {
  long i = 0;
  for (; m - i >= 6 && m - i != 8; i += 6) pair_tile(6, vectors, s, a + i * s->a_row, b, out + i * s->out_row);
  for (; m - i >= 4; i += 4) pair_tile(4, vectors, s, a + i * s->a_row, b, out + i * s->out_row);
  for (; i < m; i++) pair_tile(1, vectors, s, a + i * s->a_row, b, out + i * s->out_row);
}

static void matmul_bfloat16(long m, long n, long k, const float *a, long a_row, long a_step, const float *b,
                            long b_step, float *out, long out_row) {
  _Alignas(64) uint32_t left[BLOCK_ROWS * PAIRS], right[PAIRS * PANEL];
  const int by_columns = a_row == 1;
  for (long i = 0; i < m; i += BLOCK_ROWS)
    for (long done = 0; done < k; done += DEPTH) {
      const long rows = m - i < BLOCK_ROWS ? m - i : BLOCK_ROWS, depth = k - done < DEPTH ? k - done : DEPTH;
      const Slab s = {(depth + 1) / 2, by_columns ? 1 : PAIRS, by_columns ? BLOCK_ROWS : 1, PANEL, out_row, done > 0};
      if (by_columns) pack_columns(depth, rows, a + i + done * a_step, a_step, left, BLOCK_ROWS);
      else pack_rows(rows, depth, a + i * a_row + done * a_step, a_row, a_step, left);
      for (long j = 0, width; j < n; j += width) {
        width = n - j >= 64 ? 64 : n - j >= 32 ? 32 : 16;
        pack_columns(depth, width, b + done * b_step + j, b_step, right, PANEL);
        float *corner = out + i * out_row + j;
        if (width == 64) pair_panel(4, rows, &s, left, right, corner);
        else if (width == 32) pair_panel(2, rows, &s, left, right, corner);
        else pair_panel(1, rows, &s, left, right, corner);
      }
    }
}
#endif
