/* A matrix product whose left side is read, and whose result is written, through several strided axes.

   That is a convolution with no matrix of patches: a row is a pixel and a step of the sum is a place in its
   window, or the other way round for the weight's gradient. It follows matrices.h. */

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

/* As a Slab, with the offset in `a` of each of its steps, and the places of a block of rows. */
#define BLOCK 192
typedef struct {
  long k, steps[DEPTH], b_step;
  const float *a[BLOCK], *b, *corner;
  float *out[BLOCK];
  int add;
  const Finish *finish;
  const char *ahead; /* what to prefetch of `a`, which moves on by `pace` bytes at each step of a tile */
  long pace;
} Strip;

INLINE void strips(const int rows, const int vectors, long count, Strip *s, long row, long column) {
  const long b_step = s->b_step, pace = s->pace;
  const char *ahead = s->ahead;
  for (; count > 0; count--, row += rows) {
    const float *a[TALLEST], *b = s->b + column;
    vector sums[TALLEST][4];
    EACH_SUM sums[i][j] = (vector){0};
    UNROLLED for (int i = 0; i < rows; i++) a[i] = s->a[row + i];
    const long *step = s->steps, *end = step + s->k;
    do {
      vector of_b[4];
      UNROLLED for (int j = 0; j < vectors; j++) of_b[j] = in_register(((const vector *)b)[j]);
      EACH_SUM sums[i][j] += a[i][*step] * of_b[j];
      b += b_step, __builtin_prefetch(ahead += pace, 0, 2);
    } while (++step < end);
    store_tile(rows, vectors, sums, s->add, s->finish, s->corner, s->out + row, column);
  }
  s->ahead = ahead;
}

typedef void Strips(long count, Strip *s, long row, long column);
#define STRIPS(rows, vectors) \
  KERNEL void strips_##rows##x##vectors(long count, Strip *s, long row, long column) { strips(rows, vectors, count, s, row, column); }
ALL_TILES(STRIPS)

static void block_of_rows(long m, long n, Strip *s) {
  static const Shape shapes[5][4] = SHAPES(strips);
  for (long column = 0, vectors; column < n; column += vectors * WIDTH) {
    vectors = panel_vectors(m, n - column);
    long row = 0;
    for (const Shape *shape = shapes[vectors]; row < m; shape++) {
      const long count = tile_count(shape, m - row);
      if (count) ((Strips *)shape->function)(count, s, row, column);
      row += count * shape->rows;
    }
  }
}

/* Lists the places of the next `count` rows. */
static void find_rows(Strip *s, Odometer *row, const Axes *axes, long count, const float *a, float *out) {
  for (long i = 0; i < count; i++) s->a[i] = a + row->a, s->out[i] = out + row->out, advance(row, axes);
}

static void windows(const Axes *rows, const Axes *steps, long n, const float *a, const float *b, long b_step,
                    float *out, int add, const Finish *finish) {
  const long m = size_of(rows), k = size_of(steps);
  /* In a weight's gradient each step lies in another cache line, so fewer of them fit. */
  const long deepest = k > 4 * m ? DEPTH / 4 : DEPTH, slabs = (k + deepest - 1) / deepest, depth = (k + slabs - 1) / slabs;
  /* A group of rows meets every slab of b while its own results are still in cache. */
  const long group = k > m ? m : BLOCK;
  Strip s;
  s.b_step = b_step, s.corner = out;
  /* A large batch comes from memory, so the tiles prefetch one image ahead. Its axis has the longest stride. */
  const Axes *outer = rows->a[0] > steps->a[0] ? rows : steps;
  const long vectors = panel_vectors(m, n), tile_rows = vectors == TILE_VECTORS ? 6 : TALLEST;
  s.ahead = (const char *)(a + outer->a[0]);
  s.pace = 4 * outer->a[0] * outer->extent[0] * tile_rows * vectors * WIDTH / (m * n * k) + 1;
  Odometer first = {0}, row;
  for (long begun = 0; begun < m; begun += group, first = row) {
    Odometer step = {0};
    for (long done = 0; done < k; done += depth) {
      const int is_last = k - done <= depth;
      s.k = is_last ? k - done : depth, s.b = b + done * b_step, s.add = add || done > 0, s.finish = is_last ? finish : 0;
      if (slabs > 1 || !begun)
        for (long p = 0; p < s.k; p++) s.steps[p] = step.a, advance(&step, steps);
      row = first;
      for (long left = m - begun < group ? m - begun : group; left > 0; left -= BLOCK) {
        find_rows(&s, &row, rows, left < BLOCK ? left : BLOCK, a, out);
        block_of_rows(left < BLOCK ? left : BLOCK, n, &s);
      }
    }
  }
}
