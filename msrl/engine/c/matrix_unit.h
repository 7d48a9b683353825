/* Multiplies packed bfloat16 on Intel's matrix unit, AMX. It follows bfloat16.h.

   The unit has eight registers of 16 x 16 words. Four hold a square of 32 x 32 sums, and two each side's part. */

#if defined(ROUNDED) && (defined(__AMX_BF16__) || defined(TILE_MULTIPLY))
#ifndef TILE_MULTIPLY
#include <sys/syscall.h>
#include <unistd.h>
#define TILE_ZERO _tile_zero
#define TILE_LOAD(tile, from, stride) _tile_loadd(tile, (from), (stride))
#define TILE_STORE(tile, to, stride) _tile_stored(tile, (to), (stride))
#define TILE_MULTIPLY _tile_dpbf16ps
#define TILES_CONFIGURE _tile_loadconfig
#define TILES_RELEASE _tile_release

/* Linux gives a process the registers only when it asks: ARCH_REQ_XCOMP_PERM, for XFEATURE_XTILEDATA. */
static int is_available(void) { return syscall(SYS_arch_prctl, 0x1023, 18) == 0; }
#else
static int is_available(void) { return 1; }
#endif

/* gcc 12 does not know that the unit's instructions touch memory. */
#define KEEP_ORDER(address) __asm__ volatile("" : : "r"(address) : "memory")

static void begin_products(void) {
  static const _Alignas(64) struct {
    uint8_t palette, first_row, unused[14];
    uint16_t bytes[16];
    uint8_t rows[16];
  } shapes = {1, 0, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  KEEP_ORDER(&shapes);
  TILES_CONFIGURE(&shapes);
}

/* Or each switch between threads would have 8 KiB more to save. */
static void end_products(void) { TILES_RELEASE(); }

INLINE long rounded_up(long x, long unit) { return (x + unit - 1) / unit * unit; }

/* The unit takes whole squares, by rows, so zeros fill them. */
static void pack_left(Packed *p, long rows, long depth, const float *a, long a_row, long a_step) {
  if (a_row == 1) {
    _Alignas(64) uint32_t by_steps[16][BLOCK_ROWS];
    for (long done = 0; done < depth; done += 32) {
      if (depth - done < 32) memset(by_steps, 0, sizeof by_steps);
      pack_columns(depth - done < 32 ? depth - done : 32, rows, a + done * a_step, a_step, by_steps[0], BLOCK_ROWS);
      transpose(16, rounded_up(rows, 16), (const float *)by_steps, BLOCK_ROWS, (float *)p->left + done / 2, PAIRS);
    }
  } else {
    pack_rows(rows, depth, a, a_row, a_step, p->left);
  }
  memset(p->left + rows * PAIRS, 0, (rounded_up(rows, 32) - rows) * PAIRS * 4);
}

INLINE void square(const int width, const Packed *p, const uint32_t *a, const uint32_t *b, float sums[32][32]) {
  TILE_ZERO(0); TILE_ZERO(1); TILE_ZERO(2); TILE_ZERO(3);
  for (long done = 0; done < p->steps; done += 16, a += 16, b += 16 * PANEL) {
    TILE_LOAD(4, a, 4 * PAIRS); TILE_LOAD(6, b, 4 * PANEL); TILE_MULTIPLY(0, 4, 6);
    TILE_LOAD(5, a + 16 * PAIRS, 4 * PAIRS); TILE_MULTIPLY(2, 5, 6);
    if (width == 16) continue;
    TILE_LOAD(7, b + 16, 4 * PANEL); TILE_MULTIPLY(1, 4, 7); TILE_MULTIPLY(3, 5, 7);
  }
  TILE_STORE(0, &sums[0][0], 128); TILE_STORE(1, &sums[0][16], 128);
  TILE_STORE(2, &sums[16][0], 128); TILE_STORE(3, &sums[16][16], 128);
  KEEP_ORDER(sums);
}

INLINE void squares(const int width, const Packed *p, long rows, long j, float *out, long column) {
  _Alignas(64) float sums[32][32];
  for (long top = 0; top < rows; top += 32) {
    KEEP_ORDER(p);
    square(width, p, p->left + top * PAIRS, p->right + j, sums);
    for (long i = 0; i < 32 && top + i < rows; i++) store_sums(width, sums[i], p, out + (top + i) * p->out_row, column + j);
  }
}

/* `out` is the first of the `rows`. */
static void multiply_panel(Packed *p, long rows, long width, float *out, long column) {
  memset(p->right + p->steps * PANEL, 0, (rounded_up(p->steps, 16) - p->steps) * PANEL * 4);
  if (width == 16) squares(16, p, rows, 0, out, column);
  else for (long j = 0; j < width; j += 32) squares(32, p, rows, j, out, column);
}
#define HAS_PANELS
#endif
