/* What an emulated program asks of the emulated driver. */
#include <stdint.h>

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define SHARED_BYTES 20480

struct Index { uint32_t x; };
struct Place { Index thread, block, blocks; char *shared; };

EXPORTED const Place *emulated_place();
/* A barrier is known by its line. The block's returns whether any of its threads has voted. */
EXPORTED bool emulated_block_barrier(int line, bool vote);
EXPORTED void emulated_grid_barrier(int line);
