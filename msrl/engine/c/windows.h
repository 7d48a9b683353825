/* A matrix product whose left side is read, and whose result is written, through several strided axes.

   That is a convolution with no matrix of patches: a row is a pixel and a step of the sum is a place in its
   window, or the other way round for the weight's gradient. It follows matrices.h. */

#define TALLEST 8

/* Counts through some axes, and keeps the offset that they give in two arrays. */
typedef struct {
  long at[MOST_AXES], a, out;
} Odometer;

INLINE void advance(Odometer *o, const Axes *axes) {
  for (int d = axes->count - 1; d >= 0; d--) {
    o->a += axes->a[d], o->out += axes->out[d];
    if (++o->at[d] < axes->extent[d]) return;
    o->at[d] = 0, o->a -= axes->extent[d] * axes->a[d], o->out -= axes->extent[d] * axes->out[d];
  }
}

static long size_of(const Axes *axes) {
  long size = 1;
  for (int d = 0; d < axes->count; d++) size *= axes->extent[d];
  return size;
}

typedef struct {
  long k, steps[DEPTH], n, b_step;
  const float *a[TALLEST], *b;
  float *out[TALLEST];
  int add;
} Strip;

INLINE void strip_tile(const int rows, const int vectors, const Strip *s, long column) {
  const float *a[TALLEST], *b = s->b + column;
  const long b_step = s->b_step;
  vector sums[TALLEST][4];
  UNROLLED for (int i = 0; i < rows; i++) {
    a[i] = s->a[i];
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (vector){0};
  }
  for (const long *step = s->steps, *end = step + s->k; step < end; step++, b += b_step) {
    vector row[4];
    UNROLLED for (int j = 0; j < vectors; j++) row[j] = ((const vector *)b)[j];
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += a[i][*step] * row[j];
  }
  /* Rows of the result may overlap, so each is added before the next is read. */
  const int add = s->add;
  UNROLLED for (int i = 0; i < rows; i++) {
    vector *out = (vector *)(s->out[i] + column);
    if (add) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += out[j];
    UNROLLED for (int j = 0; j < vectors; j++) out[j] = sums[i][j];
  }
}

INLINE void strip(const int rows, Strip *s, Odometer *row, const Axes *axes, const float *a, float *out) {
  UNROLLED for (int i = 0; i < rows; i++) s->a[i] = a + row->a, s->out[i] = out + row->out, advance(row, axes);
  long j = 0;
  if (rows <= 6)
    for (; s->n - j >= TILE_VECTORS * WIDTH; j += TILE_VECTORS * WIDTH) strip_tile(rows, TILE_VECTORS, s, j);
#if TILE_VECTORS > 2
  for (; s->n - j >= 2 * WIDTH; j += 2 * WIDTH) strip_tile(rows, 2, s, j);
#endif
  if (j < s->n) strip_tile(rows, 1, s, j);
}

static void windows(const Axes *rows, const Axes *steps, long n, const float *a, const float *b, long b_step,
                    float *out, int add) {
  const long m = size_of(rows), k = size_of(steps);
  /* In a weight's gradient each step lies in another cache line, so fewer of them fit. */
  const long deepest = k > 4 * m ? DEPTH / 4 : DEPTH, slabs = (k + deepest - 1) / deepest, depth = (k + slabs - 1) / slabs;
  /* A block of rows meets every slab of b while its own results are still in cache. */
  const long block = k > m ? m : 24 * TALLEST;
  Strip s = {.n = n, .b_step = b_step};
  Odometer first = {0}, row;
  for (long begun = 0; begun < m; begun += block, first = row) {
    Odometer step = {0};
    for (long done = 0; done < k; done += depth) {
      s.k = k - done < depth ? k - done : depth, s.b = b + done * b_step, s.add = add || done > 0;
      for (long p = 0; p < s.k; p++) s.steps[p] = step.a, advance(&step, steps);
      long left = m - begun < block ? m - begun : block;
      row = first;
      if (n < TILE_VECTORS * WIDTH)
        for (; left >= TALLEST; left -= TALLEST) strip(TALLEST, &s, &row, rows, a, out);
      for (; left >= 6 && left != 8; left -= 6) strip(6, &s, &row, rows, a, out);
      for (; left >= 4; left -= 4) strip(4, &s, &row, rows, a, out);
      for (; left > 0; left--) strip(1, &s, &row, rows, a, out);
    }
  }
}
