/* What generated code, the runtime and Python agree on. */
#define _GNU_SOURCE
#include <math.h>
#include <stdint.h>

typedef struct Context Context;

/* Whether a block of code is faster with its bands on one thread or on several; see pacing.h. */
#define PACE_SAMPLES 5
typedef struct {
  int alone, on_trial, samples;
  int64_t last_visit, measure_from, intervals[PACE_SAMPLES], usual;
} Pace;

/* Some axes of a product, with their strides in its left side and in its result; see windows.h. */
#define MOST_AXES 4
typedef struct {
  int count;
  long extent[MOST_AXES], a[MOST_AXES], out[MOST_AXES];
} Axes;

/* What is done to a product's sums before they are stored, in this order. See finishes.py. */
typedef struct {
  const float *bias; /* for each column, to add */
  int rectifies;     /* whether a negative sum becomes 0 */
  const float *gate; /* lies as the result does; where it is not positive, a sum becomes 0 */
} Finish;

typedef void Matmul(long m, long n, long k, const float *a, long a_row, long a_step, const float *b, long b_step,
                    float *out, long out_row, const Finish *finish);

/* Strides count floats. */
typedef struct {
  int (*enter)(int (*program)(Context *), Context *c);
  int (*call_host)(Context *c, int index);
  void (*pace)(Pace *pace);
  void (*parallel)(void (*band)(Context *, long), Context *c, long parts, int alone);
  Matmul *matmul, *matmul_bfloat16;
  void (*windows)(const Axes *rows, const Axes *steps, long n, const float *a, const float *b, long b_step,
                  float *out, int add, const Finish *finish);
  void (*dots)(long m, long n, long k, const float *a, long a_row, const float *b, long b_column, float *out,
               long out_row, long out_column);
  void (*transpose)(long rows, long columns, const float *in, long in_row, float *out, long out_row);
  void (*sort)(long n, const int32_t *keys, int32_t *order, int32_t *scratch);
} Runtime;

/* See shortcut.py. `ports` has the addresses of a call's inputs, and then of its outputs. */
typedef struct {
  int64_t (*function)(int64_t data, void **ports, int64_t part, int64_t parts);
  int64_t data, parts;
} Shortcut;

typedef struct {
  const Shortcut *shortcut;
  void **ports;
} HostCall;

struct Context {
  const Runtime *runtime;
  char *arena;
  void **outside;
  int (*host)(int index);
  int64_t bad_index;
  uint64_t float_mode; /* the caller's, to put back for Python */
  const HostCall *host_calls, *calling;
  int needs_python;
};

#define ARENA(type, offset) ((type *)(c->arena + offset))
#define OUTSIDE(type, index) ((type *)c->outside[index])
#define KERNEL __attribute__((noinline, visibility("hidden")))
#define INLINE static inline __attribute__((always_inline))
/* gcc refuses to vectorise a loop whose loads have a wide stride, but only if it knows that stride. */
#define UNKNOWN_ONE(name) long name = 1; __asm__("" : "+r"(name))
#define CHECK(indices, count, bound, code)                             \
  for (long i = 0; i < count; i++)                                     \
    if ((uint64_t)(int64_t)(indices)[i] >= bound) return c->bad_index = (indices)[i], code
