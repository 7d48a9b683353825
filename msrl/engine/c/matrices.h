/* Matrix products and transposition, on the vector types of gcc and clang. */
#include <string.h>

#if defined(__AVX512F__)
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
#define DEPTH 256 /* of the slab of b that one pass keeps in cache */

#define VECTOR(count) __attribute__((vector_size(4 * count), aligned(4), may_alias))
typedef float vector VECTOR(WIDTH);
typedef float eight VECTOR(8);
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int32_t eight_indices __attribute__((vector_size(32)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (eight_indices){__VA_ARGS__})
#endif

typedef struct {
  long k, a_row, a_step, b_step, out_row;
  int add;
} Slab;

INLINE void tile(const int rows, const int vectors, const Slab *s, const float *a, const float *b, float *out) {
  const long a_row = s->a_row, a_step = s->a_step, b_step = s->b_step, out_row = s->out_row;
  vector sums[8][4];
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (vector){0};
  for (long left = s->k; left > 0; left--, a += a_step, b += b_step) {
    vector row[4];
    UNROLLED for (int j = 0; j < vectors; j++) row[j] = ((const vector *)b)[j];
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += a[i * a_row] * row[j];
  }
  if (s->add)
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += ((vector *)(out + i * out_row))[j];
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < vectors; j++) ((vector *)(out + i * out_row))[j] = sums[i][j];
}

/* All m rows of one panel of columns. 8 rows go as 4 + 4, since a tile of 2 waits on its own sums. */
INLINE void panel(const int tall, const int vectors, long m, const Slab *s, const float *a, const float *b, float *out) {
  long i = 0;
  for (; m - i >= tall && m - i != tall + 2; i += tall) tile(tall, vectors, s, a + i * s->a_row, b, out + i * s->out_row);
  for (; m - i >= 4; i += 4) tile(4, vectors, s, a + i * s->a_row, b, out + i * s->out_row);
  for (; m - i >= 2; i += 2) tile(2, vectors, s, a + i * s->a_row, b, out + i * s->out_row);
  if (i < m) tile(1, vectors, s, a + i * s->a_row, b, out + i * s->out_row);
}

/* A panel of a wide b, with its rows far apart, would fall into a few sets of the cache. So it is copied first. */
static __attribute__((noinline)) void copied_panel(long m, Slab s, const float *a, const float *b, float *out) {
  _Alignas(64) float copy[DEPTH][TILE_VECTORS * WIDTH];
  for (long p = 0; p < s.k; p++) memcpy(copy[p], b + p * s.b_step, sizeof copy[p]);
  s.b_step = TILE_VECTORS * WIDTH;
  panel(6, TILE_VECTORS, m, &s, a, copy[0], out);
}

static void matmul(long m, long n, long k, const float *a, long a_row, long a_step, const float *b, long b_step,
                   float *out, long out_row) {
  for (long done = 0; done < k; done += DEPTH, a += DEPTH * a_step, b += DEPTH * b_step) {
    const Slab s = {k - done < DEPTH ? k - done : DEPTH, a_row, a_step, b_step, out_row, done > 0};
    long j = 0;
    /* One or two rows need wider tiles, or each sum would wait for its last addition. */
    for (; m <= 2 && n - j >= 4 * WIDTH; j += 4 * WIDTH)
      if (m == 2) tile(2, 4, &s, a, b + j, out + j);
      else tile(1, 4, &s, a, b + j, out + j);
    for (; n - j >= TILE_VECTORS * WIDTH; j += TILE_VECTORS * WIDTH)
      if (m >= 96 && b_step >= 256) copied_panel(m, s, a, b + j, out + j);
      else panel(6, TILE_VECTORS, m, &s, a, b + j, out + j);
#if TILE_VECTORS > 2
    for (; n - j >= 2 * WIDTH; j += 2 * WIDTH) panel(8, 2, m, &s, a, b + j, out + j);
#endif
    if (j < n) panel(8, 1, m, &s, a, b + j, out + j);
  }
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

/* Where the block after the one at i begins. The last one overlaps that before it, to end at `size`. */
INLINE long next_block(long i, long size) { return i + 8 < size && i + 16 > size ? size - 8 : i + 8; }

/* rows and columns are at least 8. */
static void transpose(long rows, long columns, const float *in, long in_row, float *out, long out_row) {
  for (long j = 0; j < columns; j = next_block(j, columns))
    for (long i = 0; i < rows; i = next_block(i, rows)) {
      eight block[8];
      UNROLLED for (int r = 0; r < 8; r++) block[r] = *(const eight *)(in + (i + r) * in_row + j);
      transpose_eight(block);
      UNROLLED for (int r = 0; r < 8; r++) *(eight *)(out + (j + r) * out_row + i) = block[r];
    }
}

/* The dot products of x with up to eight rows of y at once, so that one transposition sums all their lanes. */
INLINE void eight_dots(long count, long k, const float *x, const float *y, long y_row, float *out, long out_step) {
  const float *rows[8];
  eight sums[8];
  UNROLLED for (int r = 0; r < 8; r++) rows[r] = y + (r < count ? r : 0) * y_row, sums[r] = (eight){0};
  long p = 0;
  for (; p + 8 <= k; p += 8)
    UNROLLED for (int r = 0; r < 8; r++) sums[r] += *(const eight *)(x + p) * *(const eight *)(rows[r] + p);
  transpose_eight(sums);
  eight total = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
  for (; p < k; p++)
    total += x[p] * (eight){rows[0][p], rows[1][p], rows[2][p], rows[3][p], rows[4][p], rows[5][p], rows[6][p], rows[7][p]};
  if (count >= 8 && out_step == 1) *(eight *)out = total;
  else for (int r = 0; r < 8 && r < count; r++) out[r * out_step] = total[r];
}

static void dots(long m, long n, long k, const float *a, long a_row, const float *b, long b_column, float *out,
                 long out_row, long out_column) {
  if (n > m) return dots(n, m, k, b, b_column, a, a_row, out, out_column, out_row);
  for (long i = 0; i < m; i += 8)
    for (long j = 0; j < n; j++)
      eight_dots(m - i, k, b + j * b_column, a + i * a_row, a_row, out + i * out_row + j * out_column, out_row);
}
