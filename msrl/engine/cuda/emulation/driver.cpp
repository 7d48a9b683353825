/* The part of NVIDIA's driver that driver.py calls, for two cards that are emulated on the CPU, in turns.

   Each thread of a launch is a coroutine that runs up to its next barrier. Blocks, and the threads of each, take
   their turns in an order that is shuffled at every barrier, so a missing barrier gives wrong results. Threads
   that wait at different barriers, which would hang a card, fail the launch. New memory is full of NaN. */
#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "interface.h"

/* A test may change these, and reads the last three. */
EXPORTED int emulated_multiprocessors = 3;
EXPORTED uint64_t emulated_memory = 8ull << 30;
EXPORTED uint64_t emulated_launches = 0, emulated_uploaded = 0, emulated_downloaded = 0, emulated_downloads = 0;
EXPORTED uint64_t emulated_barriers = 0; /* of the grid */

/* They exist if a sanitizer is loaded. ThreadSanitizer then knows the barriers, and finds races in any order. */
#define WEAK extern "C" __attribute__((weak))
WEAK void __sanitizer_start_switch_fiber(void **, const void *, size_t);
WEAK void __sanitizer_finish_switch_fiber(void *, const void **, size_t *);
WEAK void *__tsan_get_current_fiber();
WEAK void *__tsan_create_fiber(unsigned);
WEAK void __tsan_switch_to_fiber(void *, unsigned);
WEAK void __tsan_acquire(void *);
WEAK void __tsan_release(void *);

enum Status { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE = 200, INVALID_CONTEXT, NOT_FOUND = 500,
              LAUNCH_FAILED = 719, TOO_MANY_BLOCKS };

/* Threads and barriers. */

constexpr size_t STACK_BYTES = 1 << 17;
constexpr int ENDED = 0; /* a block's barrier is its line, and the grid's minus its line */

struct Thread {
  ucontext_t context;
  const void *stack;
  size_t stack_bytes;
  void *fiber;
  Place place;
  int waits_at, block_barriers, grid_barriers;
};

struct Block {
  std::vector<Thread *> threads;
  char *shared = (char *)aligned_alloc(128, SHARED_BYTES);
  bool votes, outcome;
  char barriers[2]; /* addresses for ThreadSanitizer, used in turn since a fast thread is one barrier ahead */
};

static Thread scheduler, *running;
static Block *block;
static size_t turn;
static char grid_barriers[2];
static void (*kernel)(void *), *argument;
static std::mt19937 chance;

static void release(void *barrier) { if (__tsan_release) __tsan_release(barrier); }
static void acquire(void *barrier) { if (__tsan_acquire) __tsan_acquire(barrier); }

static void pass_to(Thread *next) {
  Thread *const self = running;
  running = next;
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(next->fiber, 1 /* with no order between the two */);
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(nullptr, next->stack, next->stack_bytes);
  swapcontext(&self->context, &next->context);
}

static void arrive() {
  if (!__sanitizer_finish_switch_fiber) return;
  const bool from_scheduler = running != &scheduler && turn == 0;
  __sanitizer_finish_switch_fiber(nullptr, from_scheduler ? &scheduler.stack : nullptr,
                                  from_scheduler ? &scheduler.stack_bytes : nullptr);
}

static void wait_at(int where, char *barrier) {
  running->waits_at = where;
  release(barrier);
  pass_to(++turn < block->threads.size() ? block->threads[turn] : &scheduler);
  arrive();
  acquire(barrier);
}

EXPORTED const Place *emulated_place() { return &running->place; }
EXPORTED void emulated_grid_barrier(int line) { wait_at(-line, grid_barriers + ++running->grid_barriers % 2); }
EXPORTED bool emulated_block_barrier(int line, bool vote) {
  block->votes |= vote;
  wait_at(line, block->barriers + ++running->block_barriers % 2);
  return block->outcome;
}

static void thread_main() {
  arrive();
  acquire(grid_barriers);
  kernel(argument);
  emulated_grid_barrier(ENDED);
}

/* Runs a block up to the grid's next barrier. False if its threads part ways. */
static bool advance(Block *next) {
  for (block = next;;) {
    std::shuffle(block->threads.begin(), block->threads.end(), chance);
    pass_to(block->threads[turn = 0]);
    arrive();
    block->outcome = block->votes, block->votes = false;
    for (const Thread *thread : block->threads)
      if (thread->waits_at != block->threads[0]->waits_at) return false;
    if (block->threads[0]->waits_at <= ENDED) return true;
  }
}

static void prepare(Thread *thread, Place place) {
  if (!thread->stack) {
    thread->stack_bytes = STACK_BYTES;
    thread->stack = mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect((void *)thread->stack, 4096, PROT_NONE);
    if (__tsan_create_fiber) thread->fiber = __tsan_create_fiber(0);
  }
  thread->place = place, thread->block_barriers = thread->grid_barriers = 0;
  getcontext(&thread->context);
  thread->context.uc_stack = {(void *)thread->stack, 0, STACK_BYTES};
  makecontext(&thread->context, thread_main, 0);
}

static Status run_grid(uint32_t block_count, uint32_t thread_count) {
  static std::vector<Block *> kept;
  while (kept.size() < block_count) kept.push_back(new Block());
  std::vector<Block *> blocks(kept.begin(), kept.begin() + block_count);
  for (uint32_t b = 0; b < block_count; b++) {
    while (blocks[b]->threads.size() < thread_count) blocks[b]->threads.push_back(new Thread());
    for (uint32_t t = 0; t < thread_count; t++)
      prepare(blocks[b]->threads[t], {{t}, {b}, {block_count}, blocks[b]->shared});
  }
  running = &scheduler;
  if (__tsan_get_current_fiber) scheduler.fiber = __tsan_get_current_fiber();
  for (int round = 0;; round++) {
    std::shuffle(blocks.begin(), blocks.end(), chance);
    for (Block *each : blocks) memset(each->shared, 0xff, SHARED_BYTES);
    release(grid_barriers + round % 2);
    for (Block *each : blocks)
      if (!advance(each) || each->threads[0]->waits_at != blocks[0]->threads[0]->waits_at) return LAUNCH_FAILED;
    acquire(grid_barriers + (round + 1) % 2);
    if (blocks[0]->threads[0]->waits_at == ENDED) return SUCCESS;
    emulated_barriers++;
  }
}

/* The driver's functions. */

static std::recursive_mutex lock;
static thread_local int contexts;
static std::map<char *, size_t> on_card, pinned, variables;

#define IN_CONTEXT const std::lock_guard guard(lock); if (!contexts) return INVALID_CONTEXT

static bool holds(const std::map<char *, size_t> &memory, const char *start, size_t size) {
  auto after = memory.upper_bound((char *)start);
  return after != memory.begin() && (--after, start + size <= after->first + after->second);
}

static Status allocate(std::map<char *, size_t> &memory, char **address, size_t size) {
  if (!size) return INVALID_VALUE;
  if (posix_memalign((void **)address, 256, size)) return OUT_OF_MEMORY;
  memory[(char *)memset(*address, 0xff, size)] = size;
  return SUCCESS;
}

static Status give_back(std::map<char *, size_t> &memory, char *address) {
  return memory.erase(address) ? (free(address), SUCCESS) : INVALID_VALUE;
}

static size_t free_bytes() {
  size_t left = emulated_memory;
  for (const auto &[_, size] : on_card) left -= std::min(left, size);
  return left;
}

EXPORTED Status cuInit(unsigned) { return SUCCESS; }
EXPORTED Status cuDriverGetVersion(int *version) { return *version = 13000, SUCCESS; }
EXPORTED Status cuDeviceGetCount(int *count) { return *count = 2, SUCCESS; }
EXPORTED Status cuDeviceGet(int *device, int index) { return *device = index, SUCCESS; }
EXPORTED Status cuDeviceGetName(char *name, int size, int) { return snprintf(name, size, "emulated on the CPU"), SUCCESS; }
EXPORTED Status cuDevicePrimaryCtxRetain(void **context, int) { return *context = &lock, SUCCESS; }
EXPORTED Status cuCtxPushCurrent(void *context) { return context == &lock ? (contexts++, SUCCESS) : INVALID_CONTEXT; }
EXPORTED Status cuCtxPopCurrent(void **context) { IN_CONTEXT; return contexts--, *context = &lock, SUCCESS; }
EXPORTED Status cuStreamSynchronize(void *) { IN_CONTEXT; return SUCCESS; }

EXPORTED Status cuDeviceGetAttribute(int *value, int attribute, int) {
  enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, COOPERATIVE_LAUNCH = 95 };
  const std::map<int, int> known = {
      {MULTIPROCESSORS, emulated_multiprocessors}, {MAJOR, 9}, {MINOR, 0}, {COOPERATIVE_LAUNCH, 1}};
  return known.count(attribute) ? (*value = known.at(attribute), SUCCESS) : INVALID_VALUE;
}

EXPORTED Status cuMemGetInfo(size_t *left, size_t *all) { IN_CONTEXT; return *left = free_bytes(), *all = emulated_memory, SUCCESS; }
EXPORTED Status cuMemAlloc(char **address, size_t size) { IN_CONTEXT; return size > free_bytes() ? OUT_OF_MEMORY : allocate(on_card, address, size); }
EXPORTED Status cuMemFree(char *address) { IN_CONTEXT; return give_back(on_card, address); }
EXPORTED Status cuMemHostAlloc(char **address, size_t size, unsigned) { IN_CONTEXT; return allocate(pinned, address, size); }
EXPORTED Status cuMemFreeHost(char *address) { IN_CONTEXT; return give_back(pinned, address); }
EXPORTED Status cuMemHostGetDevicePointer(char **there, char *here, unsigned) { IN_CONTEXT; return *there = here, SUCCESS; }

EXPORTED Status cuMemcpyHtoD(char *to, const char *from, size_t size) {
  IN_CONTEXT;
  return holds(on_card, to, size) || holds(variables, to, size) ? (memcpy(to, from, size), emulated_uploaded += size, SUCCESS) : INVALID_VALUE;
}

EXPORTED Status cuMemcpyHtoDAsync(char *to, const char *from, size_t size, void *) {
  IN_CONTEXT;
  return holds(pinned, from, size) ? cuMemcpyHtoD(to, from, size) : INVALID_VALUE;
}

EXPORTED Status cuMemcpyDtoH(char *to, const char *from, size_t size) {
  IN_CONTEXT;
  return holds(on_card, from, size) ? (memcpy(to, from, size), emulated_downloaded += size, emulated_downloads++, SUCCESS) : INVALID_VALUE;
}

/* The image is a shared library. A linker puts its table of sections last, which gives its length. */
EXPORTED Status cuModuleLoadData(void **module, const Elf64_Ehdr *image) {
  IN_CONTEXT;
  std::string path = std::string(getenv("TMPDIR") ?: "/tmp") + "/msrl-module-XXXXXX";
  const int file = mkstemp(path.data());
  const ssize_t size = image->e_shoff + image->e_shnum * image->e_shentsize;
  *module = write(file, image, size) == size ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  close(file), unlink(path.c_str());
  return *module ? SUCCESS : INVALID_IMAGE;
}

EXPORTED Status cuModuleUnload(void *module) { IN_CONTEXT; return dlclose(module), SUCCESS; }
EXPORTED Status cuModuleGetFunction(void **function, void *module, const char *name) {
  IN_CONTEXT;
  return (*function = dlsym(module, name)) ? SUCCESS : NOT_FOUND;
}

EXPORTED Status cuModuleGetGlobal(char **address, size_t *size, void *module, const char *name) {
  IN_CONTEXT;
  Dl_info found;
  const Elf64_Sym *symbol;
  if (!(*address = (char *)dlsym(module, name))) return NOT_FOUND;
  dladdr1(*address, &found, (void **)&symbol, RTLD_DL_SYMENT);
  variables.erase(variables.lower_bound(*address), variables.lower_bound(*address + symbol->st_size));
  return *size = variables[*address] = symbol->st_size, SUCCESS;
}

EXPORTED Status cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, void *, int, size_t) { IN_CONTEXT; return *blocks = 1, SUCCESS; }

EXPORTED Status cuLaunchCooperativeKernel(void (*function)(void *), unsigned blocks, unsigned, unsigned, unsigned threads,
                                          unsigned, unsigned, unsigned, void *, void **arguments) {
  IN_CONTEXT;
  if (blocks > emulated_multiprocessors) return TOO_MANY_BLOCKS;
  kernel = function, argument = arguments[0], emulated_launches++;
#ifdef __x86_64__ /* denormals are flushed, as on a card; each thread starts with this mode */
  const unsigned mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(mode | 0x8040);
#endif
  const Status status = run_grid(blocks, threads);
#ifdef __x86_64__
  __builtin_ia32_ldmxcsr(mode);
#endif
  return status;
}

/* The bindings find all the others through this one. */
EXPORTED Status cuGetProcAddress_v2(const char *name, void **function, int, uint64_t, int *) {
  static void *const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return *function = dlsym(self, name), SUCCESS;
}
