/* Decides by measurement whether a block's bands go to several threads.

   What sharing gains depends on things that change while a run goes on: how far apart the cores are, and
   who else wants them. The parts give the same bits on any thread, so the choice is free. Now and then the
   block tries the other way for a few visits, and keeps whichever brings it round sooner. */
#include <time.h>

#define SETTLE 300000     /* nanoseconds, for a worker to wake and caches to fill after a change */
#define HOLD 10000000     /* at least, between trials */
#define HOLD_FOR_LOSS 50  /* and this many times what the last trial lost */

static int64_t median(int64_t *x) {
  for (int i = 1; i < PACE_SAMPLES; i++)
    for (int j = i; j > 0 && x[j - 1] > x[j]; j--) {
      const int64_t larger = x[j - 1];
      x[j - 1] = x[j], x[j] = larger;
    }
  return x[PACE_SAMPLES / 2];
}

static void pace(Pace *p) {
  struct timespec clock;
  clock_gettime(CLOCK_MONOTONIC, &clock);
  const int64_t now = clock.tv_sec * 1000000000LL + clock.tv_nsec, before = p->last_visit;
  p->last_visit = now;
  if (before <= p->measure_from) return;
  const int sample = p->samples++ % PACE_SAMPLES; /* two Python threads may run one library at once */
  p->intervals[sample] = now - before;
  if (sample < PACE_SAMPLES - 1) return;
  const int64_t interval = median(p->intervals);
  p->samples = 0;
  if (!p->on_trial) {
    p->usual = interval, p->measure_from = now + SETTLE;
    p->alone = !p->alone, p->on_trial = 1;
    return;
  }
  p->on_trial = 0;
  p->measure_from = now + HOLD;
  if (interval < p->usual) return;
  p->alone = !p->alone;
  p->measure_from += HOLD_FOR_LOSS * (1 - (double)p->usual / (interval + 1)) * (SETTLE + (PACE_SAMPLES + 1) * interval);
}
