/* The stable order of each row of N keys: a merge sort in which every item works out its own place. */
template <int64_t ROWS, int64_t N>
KERNEL void sort(int64_t block, int64_t blocks, const int32_t *keys, int32_t *order, int32_t *scratch) {
  constexpr int RUN = 64, WAYS = 4;
  int32_t *to = order, *from = scratch;
  const auto turn = [&] { int32_t *const other = to; to = from, from = other; };
  for (int64_t width = RUN; width < N; width *= WAYS) turn(); /* so that the last merge writes `order` */

  /* In a short run, an item's place is the number of those that go before it. */
  for (uint64_t point = block * THREADS + threadIdx.x; point < ROWS * N; point += blocks * THREADS) {
    const uint32_t i = point % N, start = i / RUN * RUN;
    const int32_t *const row = keys + (point - i), key = row[i];
    uint32_t place = start;
#pragma unroll 16
    for (uint32_t j = start; j < start + (N < RUN ? N : RUN); j++)
      if (j < N) place += row[j] < key || (row[j] == key && j < i);
    to[point - i + place] = i;
  }

  /* In a merge, it is its place in its own run plus the number of those that go before it in each of the others.
     These are searched side by side, so that their loads wait together. */
  for (int64_t width = RUN; width < N; width *= WAYS) {
    if (blocks > 1) GRID_BARRIER();
    else __syncthreads();
    turn();
    for (uint64_t point = block * THREADS + threadIdx.x; point < ROWS * N; point += blocks * THREADS) {
      const int64_t i = point % N, row = point - i, own = i & -width;
      const int32_t item = from[point], key = keys[row + item];
      uint32_t before[WAYS - 1] = {};
      for (uint32_t step = width; step; step /= 2) {
#pragma unroll
        for (int k = 0; k < WAYS - 1; k++) {
          const int64_t other = own ^ (k + 1) * width, tried = other + before[k] + step - 1;
          const bool exists = before[k] + step <= width && tried < N;
          const int32_t found = keys[row + from[row + (exists ? tried : i)]];
          before[k] += exists & (found < key | found == key & other < own) ? step : 0;
        }
      }
      int64_t place = (own & -width * WAYS) + i - own;
      for (const uint32_t count : before) place += count;
      to[row + place] = item;
    }
  }
}
