/* Matrix products in float32. It follows vectors.h. */

/* A part of a product: `k` steps of its sum. `finish` is given with the last of them. */
typedef struct {
  long k, a_row, a_step, b_step, out_row;
  int add;
  const Finish *finish;
  float *out;
} Slab;

/* `count` tiles, one below the other, from `row` and `column` of the result. */
INLINE void tiles(const int rows, const int vectors, long count, const Slab *s, const float *a_corner,
                  const float *b_panel, long row, long column) {
  const long a_row = s->a_row, a_step = s->a_step, b_step = s->b_step;
  for (; count > 0; count--, row += rows) {
    vector sums[TALLEST][4];
    EACH_SUM sums[i][j] = (vector){0};
    const float *a = a_corner + row * a_row, *b = b_panel;
    long left = s->k;
    do {
      vector of_b[4];
      UNROLLED for (int j = 0; j < vectors; j++) of_b[j] = in_register(((const vector *)b)[j]);
      EACH_SUM sums[i][j] += a[i * a_row] * of_b[j];
      a += a_step, b += b_step;
    } while (--left);
    float *out[TALLEST];
    UNROLLED for (int i = 0; i < rows; i++) out[i] = s->out + (row + i) * s->out_row;
    store_tile(rows, vectors, sums, s->add, s->finish, s->out, out, column);
  }
}

/* Each shape is a function of its own. Inlined into one, they make gcc spill sums from their registers. */
typedef void Tiles(long count, const Slab *s, const float *a, const float *b, long row, long column);
#define TILES(rows, vectors)                                                                                          \
  KERNEL void tiles_##rows##x##vectors(long count, const Slab *s, const float *a, const float *b, long row, long column) { \
    tiles(rows, vectors, count, s, a, b, row, column);                                                                \
  }
#define ALL_TILES(SHAPE) SHAPE(6, 4) SHAPE(4, 4) SHAPE(2, 4) SHAPE(1, 4) SHAPE(8, 2) SHAPE(6, 2) SHAPE(4, 2) SHAPE(1, 2) \
  SHAPE(8, 1) SHAPE(4, 1) SHAPE(1, 1)
ALL_TILES(TILES)

/* For a panel of 1, 2 or 4 vectors, the tiles that fill the registers, and then those for what is left. */
typedef struct { long rows; void *function; } Shape;
#if TILE_VECTORS == 4
#define SHAPES(kind) {[1] = {{8, kind##_8x1}, {4, kind##_4x1}, {1, kind##_1x1}}, \
                      [2] = {{8, kind##_8x2}, {4, kind##_4x2}, {1, kind##_1x2}}, \
                      [4] = {{6, kind##_6x4}, {4, kind##_4x4}, {2, kind##_2x4}, {1, kind##_1x4}}}
#else
#define SHAPES(kind) {[1] = {{8, kind##_8x1}, {4, kind##_4x1}, {1, kind##_1x1}}, \
                      [2] = {{6, kind##_6x2}, {4, kind##_4x2}, {1, kind##_1x2}}, \
                      [4] = {{2, kind##_2x4}, {1, kind##_1x4}}}
#endif

/* How many tiles of a shape to take from `left` rows. 8 go as 4 + 4, since a tile of 2 waits on its own sums. */
INLINE long tile_count(const Shape *shape, long left) {
  if (shape->rows == 6) return left / 6 - (left > 6 && left % 6 == 2);
  return left >> __builtin_ctzl(shape->rows);
}

/* The vectors of the next panel, with `left` columns to go. One or two rows need wide tiles to keep busy. */
INLINE int panel_vectors(long m, long left) {
  return left >= 4 * WIDTH && (TILE_VECTORS == 4 || m <= 2) ? 4 : left >= 2 * WIDTH ? 2 : 1;
}

static void panel(int vectors, long m, const Slab *s, const float *a, const float *b, long column) {
  static const Shape shapes[5][4] = SHAPES(tiles);
  long row = 0;
  for (const Shape *shape = shapes[vectors]; row < m; shape++) {
    const long count = tile_count(shape, m - row);
    if (count) ((Tiles *)shape->function)(count, s, a, b, row, column);
    row += count * shape->rows;
  }
}

/* A panel of a wide b, with its rows far apart, would fall into a few sets of the cache. So it is copied first. */
KERNEL void copied_panel(long m, Slab s, const float *a, const float *b, long column) {
  _Alignas(64) float copy[DEPTH][TILE_VECTORS * WIDTH];
  for (long p = 0; p < s.k; p++)
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) ((vector *)copy[p])[j] = ((const vector *)(b + p * s.b_step))[j];
  s.b_step = TILE_VECTORS * WIDTH;
  panel(TILE_VECTORS, m, &s, a, copy[0], column);
}

static void matmul(long m, long n, long k, const float *a, long a_row, long a_step, const float *b, long b_step,
                   float *out, long out_row, const Finish *finish) {
  for (long done = 0; done < k; done += DEPTH, a += DEPTH * a_step, b += DEPTH * b_step) {
    const int is_last = k - done <= DEPTH;
    const Slab s = {is_last ? k - done : DEPTH, a_row, a_step, b_step, out_row, done > 0, is_last ? finish : 0, out};
    for (long j = 0, vectors; j < n; j += vectors * WIDTH) {
      vectors = panel_vectors(m, n - j);
      if (vectors == TILE_VECTORS && m >= 96 && b_step >= 256) copied_panel(m, s, a, b + j, j);
      else panel(vectors, m, &s, a, b + j, j);
    }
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
