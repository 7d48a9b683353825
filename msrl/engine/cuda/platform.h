/* What a program takes from CUDA. emulation/platform.h has the same names for a CPU. */
#include <cooperative_groups.h>
#include <cuda/std/cstdint>
#if TENSOR_CORES
#include <cuda_bf16.h>
#include <mma.h>
#endif

using cuda::std::int16_t, cuda::std::int32_t, cuda::std::int64_t, cuda::std::int8_t;
using cuda::std::uint16_t, cuda::std::uint32_t, cuda::std::uint64_t, cuda::std::uint8_t;
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#endif

#define INLINE static __device__ __forceinline__
#define KERNEL static __device__ __noinline__
#define ENTRY(name, Type, argument) \
  extern "C" __global__ void __launch_bounds__(THREADS, 2) name(const Type argument)
#define CONSTANT(Type, name) extern "C" { __constant__ Type name; }
#define ASSUME(condition) __builtin_assume(condition)
#define GLOBAL(address) __cvta_global_to_generic((size_t)(address)) /* not shared memory: loads are faster */
#define GRID_BARRIER() wait_for_grid()

KERNEL void wait_for_grid() { cooperative_groups::this_grid().sync(); }

/* The first of each LANES neighbouring threads gets their values combined. All of the block call it. */
template <int LANES, typename T, typename Combine> INLINE T fold_in_warp(T value, Combine combine) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) value = combine(value, __shfl_down_sync(~0u, value, distance));
  return value;
}

/* A block's shared memory. Whoever uses it ends with a barrier, so that the next can write at once. */
#define SHARED_BYTES 20480
__shared__ __align__(128) char shared_memory[SHARED_BYTES];
