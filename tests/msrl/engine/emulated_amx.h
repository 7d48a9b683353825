/* The instructions of AMX that the runtime uses, for a CPU without them: cc -include this. */
#include "emulated_bfloat16.h"

/* As on the CPU, a thread must configure its registers before it uses them. */
static _Thread_local union { unsigned words[16][16]; float floats[16][16]; } tile_registers[8];
static _Thread_local int is_configured;

static void configure_tiles(const unsigned char *shapes) {
  is_configured = shapes[0] == 1 && shapes[1] == 0 && (long)shapes % 64 == 0;
  for (int t = 0; t < 16; t++)
    is_configured &= ((const unsigned short *)(shapes + 16))[t] == 64 * (t < 8) && shapes[48 + t] == 16 * (t < 8);
}

static float half_of(unsigned word, int high) {
  const union { unsigned word; float value; } half = {high ? word & 0xFFFF0000 : word << 16};
  return half.value;
}

static void multiply_tiles(int sums, int a, int b) {
  if (!is_configured || sums == a || sums == b || a == b) __builtin_trap();
  for (int i = 0; i < 16; i++)
    for (int p = 0; p < 32; p++)
      for (int j = 0; j < 16; j++)
        tile_registers[sums].floats[i][j] +=
            half_of(tile_registers[a].words[i][p / 2], p % 2) * half_of(tile_registers[b].words[p / 2][j], p % 2);
}

#define EACH_ROW for (int r = 0; r < 16; r++)
#define TILES_CONFIGURE(shapes) configure_tiles((const void *)(shapes))
#define TILES_RELEASE() (is_configured = 0)
#define TILE_ZERO(t) __builtin_memset(&tile_registers[t], 0, 1024)
#define TILE_LOAD(t, from, stride) EACH_ROW __builtin_memcpy(tile_registers[t].words[r], (const char *)(from) + r * (stride), 64)
#define TILE_STORE(t, to, stride) EACH_ROW __builtin_memcpy((char *)(to) + r * (stride), tile_registers[t].words[r], 64)
#define TILE_MULTIPLY multiply_tiles
