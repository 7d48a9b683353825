/* Rounds the sides of a product to bfloat16. It follows vectors.h.

   One instruction multiplies and adds two steps of the sum at once, so both sides are packed into words that
   hold a pair of steps each. */

typedef float floats VECTOR(16);
typedef uint32_t pairs VECTOR(16);
typedef int16_t halves __attribute__((vector_size(64)));

#if defined(__AVX512BF16__) && !defined(ROUNDED)
#include <immintrin.h>
#define ROUNDED(low, high) (halves) _mm512_cvtne2ps_pbh(high, low)
#endif

#if defined(__AMXBF16__) /* older clang's name */
#define __AMX_BF16__ 1
#endif

#define PAIRS (DEPTH / 2)
#define BLOCK_ROWS 128
#define PANEL 64

/* A block of rows of the left side and a panel of the right, for `steps` pairs of steps. */
typedef struct {
  _Alignas(64) uint32_t left[BLOCK_ROWS * PAIRS], right[PAIRS * PANEL];
  long steps, left_row, left_step;
  float *corner; /* of the whole result */
  long out_row;
  int add;
  const Finish *finish;
} Packed;

#ifdef ROUNDED
#define IN_TURNS 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31

/* Up to 16 floats, and zeros after them. */
INLINE floats some(const float *x, long step, long count) {
  if (__builtin_expect(step == 1 && count >= 16, 1)) return *(const floats *)x;
  floats found = {0};
  for (int i = 0; i < 16 && i < count; i++) found[i] = x[i * step];
  return found;
}

INLINE pairs in_turns(floats first, floats second) {
  const halves both = ROUNDED(first, second);
#if defined(__clang__)
  return (pairs)__builtin_shufflevector(both, both, IN_TURNS);
#else
  return (pairs)__builtin_shuffle(both, (halves){IN_TURNS});
#endif
}

/* x[p][j] for k steps and n dense columns, to packed[p / 2][j]. */
static void pack_columns(long k, long n, const float *x, long x_step, uint32_t *packed, long packed_step) {
  for (long p = 0; p < k; p += 2, x += 2 * x_step, packed += packed_step) {
    long j = 0;
    for (; p + 1 < k && j + 16 <= n; j += 16)
      *(pairs *)(packed + j) = in_turns(*(const floats *)(x + j), *(const floats *)(x + x_step + j));
    for (; j < n; j += 16)
      *(pairs *)(packed + j) = in_turns(some(x + j, 1, n - j), some(x + x_step + j, 1, p + 1 < k ? n - j : 0));
  }
}

/* x[i][p] for m rows and k steps, to packed[i][p / 2]. Zeros fill each row to whole vectors. */
static void pack_rows(long m, long k, const float *x, long x_row, long x_step, uint32_t *packed) {
  for (long i = 0; i < m; i++, x += x_row, packed += PAIRS)
    for (long p = 0; p < k; p += 32)
      *(pairs *)(packed + p / 2) =
          (pairs)ROUNDED(some(x + p * x_step, x_step, k - p), some(x + (p + 16) * x_step, x_step, k - p - 16));
}

/* `store_tile` for a row of `count` floats. */
INLINE void store_sums(const int count, const void *sums, const Packed *p, float *out, long column) {
  UNROLLED for (int done = 0; done < count; done += 4 * WIDTH) {
    const int vectors = count - done < 4 * WIDTH ? (count - done) / WIDTH : 4;
    vector row[1][4];
    UNROLLED for (int j = 0; j < vectors; j++) row[0][j] = ((const vector *)sums)[done / WIDTH + j];
    store_tile(1, vectors, row, p->add, p->finish, p->corner, &out, column + done);
  }
}
#endif
