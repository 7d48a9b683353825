/* The float mode, and a pool of threads that cannot hold a run up by being absent.

   The caller offers each worker one part, does part 0, and then takes back whatever has not been started.
   A waiting thread yields its core, and an idle worker soon sleeps, so that runs can share cores. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#if defined(__x86_64__)
#define FLUSH_DENORMALS 0x8040
INLINE uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
INLINE void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
INLINE void relax(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
#define FLUSH_DENORMALS (1 << 24)
INLINE uint64_t float_mode(void) { uint64_t mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
INLINE void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
INLINE void relax(void) { __asm__ volatile("isb"); }
#else
#define FLUSH_DENORMALS 0
INLINE uint64_t float_mode(void) { return 0; }
INLINE void set_float_mode(uint64_t mode) { (void)mode; }
INLINE void relax(void) {}
#endif

#define MOST_PARTS 64
#define SPINS 200        /* before a waiting thread starts to yield */
#define YIELDS 1000      /* before an idle worker sleeps */
enum { IDLE, OFFERED, TAKEN };

typedef struct {
  _Alignas(128) atomic_int state;
  atomic_int asleep;
  void (*band)(Context *, long);
  Context *context;
  pthread_t thread;
  int exists;
} Worker;

static Worker workers[MOST_PARTS];
static long started = 1; /* worker 0 is the caller */
static atomic_flag in_use = ATOMIC_FLAG_INIT;
static pthread_mutex_t bed = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_bell = PTHREAD_COND_INITIALIZER;

static void take(Worker *worker) {
  int offered = OFFERED;
  if (atomic_load(&worker->state) != OFFERED || !atomic_compare_exchange_strong(&worker->state, &offered, TAKEN)) return;
  worker->band(worker->context, worker - workers);
  atomic_store_explicit(&worker->state, IDLE, memory_order_release);
}

INLINE void wait_a_little(long waited) { if (waited < SPINS) relax(); else sched_yield(); }

static void *work(void *argument) {
  Worker *worker = argument;
  set_float_mode(float_mode() | FLUSH_DENORMALS);
  for (;; take(worker)) {
    for (long waited = 0; waited < SPINS + YIELDS && atomic_load(&worker->state) != OFFERED; waited++)
      wait_a_little(waited);
    if (atomic_load(&worker->state) == OFFERED) continue;
    pthread_mutex_lock(&bed);
    atomic_store(&worker->asleep, 1);
    if (atomic_load(&worker->state) != OFFERED) pthread_cond_wait(&alarm_bell, &bed);
    atomic_store(&worker->asleep, 0);
    pthread_mutex_unlock(&bed);
  }
  return 0;
}

/* A forked child has the pool's memory, and none of its threads. */
static void forget_workers(void) {
  memset(workers, 0, sizeof workers);
  started = 1;
  atomic_flag_clear(&in_use);
  pthread_mutex_init(&bed, 0);
  pthread_cond_init(&alarm_bell, 0);
}

/* Linux tends to wake a thread on its waker's core, and takes milliseconds to move it to an idle one. */
static void keep_off_my_core(Worker *worker) {
#ifdef __linux__
  cpu_set_t cores;
  if (!worker->exists || sched_getaffinity(0, sizeof cores, &cores) || CPU_COUNT(&cores) < 2) return;
  CPU_CLR(sched_getcpu(), &cores);
  pthread_setaffinity_np(worker->thread, sizeof cores, &cores);
#endif
}

/* A worker that fails to start is merely absent. Workers block signals, which are Python's to handle. */
static void start_workers(long parts) {
  sigset_t all, before;
  if (started == 1) pthread_atfork(0, 0, forget_workers);
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (; started < parts; started++) {
    workers[started].exists = pthread_create(&workers[started].thread, 0, work, &workers[started]) == 0;
    keep_off_my_core(&workers[started]);
  }
  pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void parallel(void (*band)(Context *, long), Context *c, long parts, int alone) {
  if (alone || atomic_flag_test_and_set(&in_use)) { /* in use by a program on another Python thread */
    for (long part = 0; part < parts; part++) band(c, part);
    return;
  }
  if (started < parts) start_workers(parts);
  for (Worker *worker = workers + 1; worker < workers + parts; worker++) {
    worker->band = band, worker->context = c;
    atomic_store(&worker->state, OFFERED);
    if (atomic_load(&worker->asleep) && atomic_exchange(&worker->asleep, 0)) {
      keep_off_my_core(worker);
      pthread_mutex_lock(&bed);
      pthread_cond_broadcast(&alarm_bell);
      pthread_mutex_unlock(&bed);
    }
  }
  band(c, 0);
  for (Worker *worker = workers + 1; worker < workers + parts; worker++) {
    take(worker);
    for (long waited = 0; atomic_load(&worker->state) != IDLE; waited++) wait_a_little(waited);
  }
  atomic_flag_clear(&in_use);
}
