/* The stable order of each row of keys: a merge sort in which every item works out its own place. */
KERNEL void sort(int64_t block, int64_t blocks, int64_t rows, int64_t n, const int32_t *keys, int32_t *order, int32_t *scratch) {
  constexpr int64_t RUN = 64;
  int32_t *to = order, *from = scratch;
  const auto turn = [&] { int32_t *const other = to; to = from, from = other; };
  const auto within = [&](int64_t i) { return i < n ? i : n; };
  for (int64_t width = RUN; width < n; width *= 2) turn(); /* so that the last merge writes `order` */

  /* In a short run, an item's place is the number of those that go before it. */
  for (int64_t point = block * THREADS + threadIdx.x; point < rows * n; point += blocks * THREADS) {
    const int64_t i = point % n, row = point - i, start = i / RUN * RUN;
    int64_t place = start;
    for (int64_t j = start; j < within(start + RUN); j++)
      place += keys[row + j] < keys[point] || (keys[row + j] == keys[point] && j < i);
    to[row + place] = i;
  }

  /* In a merge, it is its place in its own run plus the number of those that go before it in the other. */
  for (int64_t width = RUN; width < n; width *= 2) {
    if (blocks > 1) GRID_BARRIER();
    else __syncthreads();
    turn();
    for (int64_t point = block * THREADS + threadIdx.x; point < rows * n; point += blocks * THREADS) {
      const int64_t i = point % n, row = point - i, own = i & -width, other = within(own ^ width);
      const int32_t item = from[point], key = keys[row + item];
      int64_t low = other, high = within(other + width);
      while (low < high) {
        const int64_t middle = (low + high) / 2;
        const int32_t found = keys[row + from[row + middle]];
        if (found < key || (found == key && other < own)) low = middle + 1;
        else high = middle;
      }
      to[row + (own & ~width) + (i - own) + (low - other)] = item;
    }
  }
}
