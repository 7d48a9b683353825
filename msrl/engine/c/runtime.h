/* The table of routines that generated code calls. It follows the runtime's other files. */

/* Denormals are flushed while a program runs: Adam's moments decay into them, and they are slow. */
static int enter(int (*program)(Context *), Context *c) {
  c->float_mode = float_mode();
  set_float_mode(c->float_mode | FLUSH_DENORMALS);
  const int status = program(c);
  set_float_mode(c->float_mode);
  return status;
}

static void take_shortcut(Context *c, long part) {
  const Shortcut *shortcut = c->calling->shortcut;
  const uint64_t own = float_mode();
  set_float_mode(c->float_mode);
  if (!shortcut->function(shortcut->data, c->calling->ports, part, shortcut->parts))
    __atomic_store_n(&c->needs_python, 1, __ATOMIC_RELAXED);
  set_float_mode(own);
}

static int call_host(Context *c, int index) {
  const Shortcut *shortcut = (c->calling = c->host_calls + index)->shortcut;
  if (shortcut && shortcut->function) {
    c->needs_python = 0;
    parallel(take_shortcut, c, shortcut->parts, shortcut->parts == 1);
    if (!c->needs_python) return 0;
  }
  set_float_mode(c->float_mode);
  const int succeeded = c->host(index) == 1;
  set_float_mode(c->float_mode | FLUSH_DENORMALS);
  return !succeeded;
}

/* Stable: by insertion when short, and otherwise one byte of the keys at a time. */
static void sort(long n, const int32_t *keys, int32_t *order, int32_t *scratch) {
  const int by_insertion = n <= 32;
  for (long i = 0, j; i < n; order[j] = i++)
    for (j = i; by_insertion && j > 0 && keys[order[j - 1]] > keys[i]; j--) order[j] = order[j - 1];
  for (int shift = 0; shift < 32 && !by_insertion; shift += 8) {
    const int32_t *from = shift & 8 ? scratch : order;
    int32_t *to = shift & 8 ? order : scratch, starts[257] = {0};
#define DIGIT(i) (((uint32_t)keys[i] ^ 0x80000000u) >> shift & 255)
    for (long i = 0; i < n; i++) starts[DIGIT(i) + 1]++;
    for (int digit = 0; digit < 256; digit++) starts[digit + 1] += starts[digit];
    for (long i = 0; i < n; i++) to[starts[DIGIT(from[i])]++] = from[i];
  }
}

/* bfloat16.h, a library of its own, fills in its routine. */
Runtime msrl_runtime = {enter, call_host, pace, parallel, matmul, 0, windows, dots, transpose, sort};
