/* Scalar functions without branches or calls, so that a loop over them vectorises.
   The float ones are within a few units in the last place, and pass NaN on. CUDA has them too, so no
   signed integer may overflow here. */

INLINE int32_t bits_of(float x) { union { float f; int32_t i; } u = {x}; return u.i; }
INLINE float float_of(int32_t x) { union { int32_t i; float f; } u = {x}; return u.f; }

INLINE float vector_exp(float x) {
  x = x < -104.0f ? -104.0f : x;
  x = x > 89.0f ? 89.0f : x;
  const float shifted = x * 1.44269504f + 12582912.0f; /* adding 1.5 * 2^23 rounds to a whole number */
  const float n = shifted - 12582912.0f;
  const float r = x - n * 0.693145752f - n * 1.42860677e-6f; /* log 2, in two parts */
  const float series = 1 + r * (1 + r * (1 / 2.0f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f +
                       r * (1 / 720.0f + r * (1 / 5040.0f)))))));
  const uint32_t biased = bits_of(shifted) - 0x4b400000u + 254; /* 2^n in two factors, so that each is finite */
  return series * float_of((biased >> 1) << 23) * float_of((biased - (biased >> 1)) << 23);
}

INLINE float vector_log(float x) {
  const int32_t exponent = (int32_t)(bits_of(x) - 0x3f3504f3u) >> 23; /* x = m * 2^exponent, with m from √½ to √2 */
  const float m = float_of(bits_of(x) - ((uint32_t)exponent << 23));
  const float s = (m - 1) / (m + 1), z = s * s;
  float y = s * (2 + z * (2 / 3.0f + z * (2 / 5.0f + z * (2 / 7.0f + z * (2 / 9.0f))))) + exponent * 0.693147181f;
  y = x < INFINITY ? y : x;
  y = x < 0 ? NAN : y;
  return x == 0 ? -INFINITY : y;
}

INLINE float vector_log1p(float x) {
  const float u = 1 + x, y = vector_log(u) * (x / (u - 1)); /* the quotient undoes the rounding of u */
  return (u == 1) | (u == INFINITY) ? x : y;
}

/* A rational function fitted to tanh on [0, 9] for the least relative error, which is 2e-8. */
INLINE float vector_tanh(float x) {
  x = x < -9.0f ? -9.0f : x;
  x = x > 9.0f ? 9.0f : x;
  const float z = x * x;
  const float p = 1 + z * (1.338398038e-1f + z * (3.498996202e-3f + z * (2.066126468e-5f + z * 1.341982495e-8f)));
  const float q = 1 + z * (4.671730186e-1f + z * (2.589020685e-2f + z * (3.291038580e-4f + z * 7.804730595e-7f)));
  const float y = x * p / q;
  return fabsf(y) > 1 ? copysignf(1, y) : y;
}

/* sin(x + quarters * π/2). The angle is reduced in doubles, which is accurate up to about 1e8. */
INLINE float quarter_sine(float x, int32_t quarters) {
  const double turns = x * 0.15915494309189533577, fraction = 4 * (turns - rint(turns));
  const float nearest = rintf((float)fraction), r = (float)((fraction - nearest) * 1.57079632679489661923), z = r * r;
  const uint32_t quadrant = (uint32_t)bits_of(nearest + 12582912.0f) + quarters;
  const float sine = r + r * z * (-1 / 6.0f + z * (1 / 120.0f + z * (-1 / 5040.0f + z * (1 / 362880.0f))));
  const float cosine = 1 + z * (-1 / 2.0f + z * (1 / 24.0f + z * (-1 / 720.0f + z * (1 / 40320.0f))));
  const float y = quadrant & 1 ? cosine : sine;
  return quadrant & 2 ? -y : y;
}
INLINE float vector_sin(float x) { return quarter_sine(x, 0); }
INLINE float vector_cos(float x) { return quarter_sine(x, 1); }

/* An int32 that sorts as x does, with NaN last. */
INLINE int32_t sort_key(float x) {
  const int32_t bits = bits_of(x), size = bits & INT32_MAX;
  return x != x ? INT32_MAX : bits < 0 ? -size : size;
}

/* Integer division never traps: dividing by zero gives 0. The arguments are plain names or literals. */
#define is_minus_one(b) ((b) < 0 && (b) + 1 == 0)
#define int_div(a, b) ((b) == 0 ? 0 : is_minus_one(b) ? (int64_t)-(uint64_t)(a) : (a) / (b))
#define int_rest(a, b) ((b) == 0 || is_minus_one(b) ? 0 : (a) % (b))
#define rounds_down(a, b) ((int_rest(a, b) != 0) & (((a) < 0) != ((b) < 0)))
#define int_floor_div(a, b) (int_div(a, b) - rounds_down(a, b))
#define int_floor_mod(a, b) (int_rest(a, b) + (rounds_down(a, b) ? (b) : 0))

INLINE double float_floor_mod(double a, double b) {
  const double rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* As NumPy has it: what goes with that remainder. The rounded quotient may be one more, as for 1 // 0.1. */
INLINE double float_floor_div(double a, double b) {
  const double rest = fmod(a, b);
  return b == 0 ? a / b : rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

INLINE int64_t int_pow(int64_t base, int64_t exponent) {
  uint64_t result = exponent >= 0 || base == 1 || base == -1, power = base;
  for (uint64_t left = exponent; left; left >>= 1, power *= power) result *= left & 1 ? power : 1;
  return result;
}
