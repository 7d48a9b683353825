/* The two instructions of AVX-512 BF16 that the runtime uses, for a CPU without them: cc -include this. */
#define ROUNDED(low, high) ({                                                        \
  const pairs sides[2] = {(pairs)(low), (pairs)(high)};                              \
  typedef int16_t sixteen __attribute__((vector_size(32)));                          \
  union { sixteen half[2]; halves whole; } both;                                     \
  for (int h = 0; h < 2; h++)                                                        \
    both.half[h] = __builtin_convertvector((sides[h] + 0x7FFF + (sides[h] >> 16 & 1)) >> 16, sixteen); \
  both.whole;                                                                        \
})
#undef __AMX_BF16__
#undef __AMXBF16__
#define ADD_PAIRS(sums, x, y) \
  ((sums) + (floats)((x) & 0xFFFF0000) * (floats)((y) & 0xFFFF0000) + (floats)((x) << 16) * (floats)((y) << 16))
