/* The names of ../platform.h, and those of CUDA's that programs use, on a CPU. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "interface.h"

#define __device__
#define __forceinline__ inline
#define INLINE static inline
#define KERNEL static __attribute__((noinline))
#define ENTRY(name, Type, argument) EXPORTED void name(const Type &argument)
#define CONSTANT(Type, name) extern "C" { __attribute__((visibility("default"))) Type name; }
#define ASSUME(condition) assert(condition)
#define GLOBAL(address) (address)

#define threadIdx (emulated_place()->thread)
#define blockIdx (emulated_place()->block)
#define gridDim (emulated_place()->blocks)
#define shared_memory (emulated_place()->shared)
#define __syncthreads() (void)emulated_block_barrier(__LINE__, false)
#define __syncthreads_or(vote) emulated_block_barrier(__LINE__, vote)
#define GRID_BARRIER() emulated_grid_barrier(__LINE__)

/* Threads change only at barriers, so nothing comes between the load and the store. */
INLINE void atomicMin(unsigned long long *place, unsigned long long value) {
  if (value < __atomic_load_n(place, __ATOMIC_RELAXED)) __atomic_store_n(place, value, __ATOMIC_RELAXED);
}

template <int LANES, typename T, typename Combine> INLINE T fold_in_warp(T value, Combine combine) {
  T *const own = (T *)shared_memory + threadIdx.x;
  *own = value;
  __syncthreads();
  if (threadIdx.x % LANES == 0)
    for (int distance = LANES / 2; distance; distance /= 2)
      for (int lane = 0; lane < distance; lane++) own[lane] = combine(own[lane], own[lane + distance]);
  if (threadIdx.x % LANES == 0) value = *own;
  __syncthreads();
  return value;
}

struct __nv_bfloat16 {
  uint16_t bits;
  operator float() const { const uint32_t wide = (uint32_t)bits << 16; float x; return memcpy(&x, &wide, 4), x; }
};

INLINE __nv_bfloat16 __float2bfloat16(float x) { /* to the nearest, and on a tie to the even one */
  uint32_t bits;
  memcpy(&bits, &x, 4);
  return {(uint16_t)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

/* A warp holds a 16x16 matrix together. Here its first thread holds all of it, and does all the work. */
namespace nvcuda::wmma {
struct matrix_a; struct matrix_b; struct accumulator; struct row_major; struct col_major;
enum layout_t { mem_row_major };
template <typename Use, int M, int N, int K, typename T, typename Layout = void> struct fragment { float at[16][16]; };
typedef fragment<matrix_a, 16, 16, 16, __nv_bfloat16, row_major> Left;
typedef fragment<matrix_b, 16, 16, 16, __nv_bfloat16, col_major> Right;
typedef fragment<accumulator, 16, 16, 16, float> Sums;

template <typename Visit> INLINE void each_element(Visit visit) {
  if (threadIdx.x % 32 == 0)
    for (int i = 0; i < 256; i++) visit(i / 16, i % 16);
}
template <typename T> INLINE void require_alignment(const T *data, unsigned stride) {
  assert((uintptr_t)data % 32 == 0 && stride * sizeof(T) % 16 == 0);
}
INLINE void fill_fragment(Sums &sums, float value) { each_element([&](int i, int j) { sums.at[i][j] = value; }); }
INLINE void load_matrix_sync(Left &a, const __nv_bfloat16 *data, unsigned stride) {
  require_alignment(data, stride), each_element([&](int i, int k) { a.at[i][k] = data[i * stride + k]; });
}
INLINE void load_matrix_sync(Right &b, const __nv_bfloat16 *data, unsigned stride) {
  require_alignment(data, stride), each_element([&](int k, int j) { b.at[k][j] = data[j * stride + k]; });
}
INLINE void mma_sync(Sums &out, const Left &a, const Right &b, const Sums &in) {
  each_element([&](int i, int j) {
    out.at[i][j] = in.at[i][j];
    for (int k = 0; k < 16; k++) out.at[i][j] += a.at[i][k] * b.at[k][j];
  });
}
INLINE void store_matrix_sync(float *data, const Sums &sums, unsigned stride, layout_t) {
  require_alignment(data, stride), each_element([&](int i, int j) { data[i * stride + j] = sums.at[i][j]; });
}
}
