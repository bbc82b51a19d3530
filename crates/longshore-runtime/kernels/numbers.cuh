// Narrow floats, and sums over a wave. A source that has such names of its own is compiled without this file.

namespace ls {

// ---- Sums over a wave ---------------------------------------------------------------------------
// Every lane of the wave must reach these calls together. T is a type that `shuffle` takes.

// The sum of `value` over all lanes. Each lane gets the same bits.
template <class T>
LS_DEVICE T wave_sum(T value) {
#pragma unroll
  for (u32 step = 1; step < WAVE; step *= 2) value += shuffle(value, lane() ^ step);
  return value;
}

#if LS_NVIDIA && __CUDA_ARCH__ >= 800
LS_DEVICE u32 wave_sum(u32 value) { return __reduce_add_sync(~0u, value); }
LS_DEVICE i32 wave_sum(i32 value) { return __reduce_add_sync(~0u, value); }
#endif

// The sum of `value` over this lane and those below it.
template <class T>
LS_DEVICE T wave_prefix_sum(T value) {
#pragma unroll
  for (u32 step = 1; step < WAVE; step *= 2) {
    const T below = shuffle(value, (lane() - step) % WAVE);
    if (lane() >= step) value += below;
  }
  return value;
}

// ---- Narrow floats ------------------------------------------------------------------------------
// Narrowing gives the same bits on every GPU. It rounds to the nearest, and a tie to the even. What
// rounds past the highest finite value becomes an infinity, or in e4m3, which has none, a NaN of
// its sign. A NaN becomes all ones but the sign.

namespace floats {

LS_DEVICE bool is_nan(float value) { return (__float_as_uint(value) & 0x7fffffff) > 0x7f800000; }

// A format's conversions by arithmetic, which an instruction must match. HIGHEST is its highest finite value's bits.
template <u32 WIDTH, u32 MANTISSA, u32 HIGHEST>
struct Format {
  static constexpr u32 SIGN = 1u << (WIDTH - 1), DROPPED = 23 - MANTISSA;
  static constexpr u32 REBIAS = 128 - (SIGN >> (MANTISSA + 1));  // a float's bias less this format's
  static constexpr u32 ROUNDER = (REBIAS + 1 + DROPPED) << 23;   // its last place is worth the least subnormal

  LS_DEVICE u32 narrow(float value) {
    const u32 bits = __float_as_uint(value), size = bits & 0x7fffffff;
    u32 rounded = ((size + (1u << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED) - (REBIAS << MANTISSA);
    if (REBIAS != 0 && size < (REBIAS + 1) << 23)
      rounded = __float_as_uint(__uint_as_float(size) + __uint_as_float(ROUNDER)) - ROUNDER;
    return is_nan(value) ? SIGN - 1 : (bits >> 31) * SIGN | (rounded > HIGHEST ? HIGHEST + 1 : rounded);
  }

  LS_DEVICE float widen(u32 bits) {
    const u32 size = bits % SIGN;
    u32 wide = (size << DROPPED) + (REBIAS << 23);
    if (REBIAS != 0 && size < 1u << MANTISSA)
      wide = __float_as_uint(__uint_as_float(ROUNDER + size) - __uint_as_float(ROUNDER));
    if (size > HIGHEST) wide = 0x7f800000 | size << DROPPED;
    return __uint_as_float(bits / SIGN << 31 | wide);
  }
};

typedef Format<16, 10, 0x7bff> Half;
typedef Format<16, 7, 0x7f7f> Brain;
typedef Format<8, 3, 0x7e> E4M3;
typedef Format<8, 2, 0x7b> E5M2;

}  // namespace floats
}  // namespace ls

// IEEE's half.
struct f16 {
  u16 bits;

  f16() = default;

  explicit __device__ __forceinline__ f16(float value) {
#if LS_NVIDIA
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#elif defined(__clang__)
    asm("" : "+v"(value));  // Or the conversion is fused with the arithmetic before it.
    bits = ls::floats::is_nan(value) ? u16(0x7fff) : __builtin_bit_cast(u16, _Float16(value));
#else
    bits = ls::floats::Half::narrow(value);
#endif
  }

  explicit __device__ __forceinline__ operator float() const {
#if LS_NVIDIA
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#elif defined(__clang__)
    return __builtin_bit_cast(_Float16, bits);
#else
    return ls::floats::Half::widen(bits);
#endif
  }
};

// The upper half of a float.
struct bf16 {
  u16 bits;

  bf16() = default;

  explicit __device__ __forceinline__ bf16(float value) {
#if LS_NVIDIA && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    bits = ls::floats::Brain::narrow(value);
#endif
  }

  explicit __device__ __forceinline__ operator float() const { return __uint_as_float(u32(bits) << 16); }
};

// OCP's two formats. gfx942's instructions are for other ones, and NVIDIA's stop at the highest finite
// value, one step short of what an overflow gives.
#if LS_NVIDIA && __CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
#define LS_CONVERTS_FP8 1
#else
#define LS_CONVERTS_FP8 0
#endif

// torch's float8_e4m3fn.
struct f8e4m3 {
  u8 bits;

  f8e4m3() = default;

  explicit __device__ __forceinline__ f8e4m3(float value) {
#if LS_CONVERTS_FP8
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    bits = u8(pair + (fabsf(value) > 464.0f));
#else
    bits = ls::floats::E4M3::narrow(value);
#endif
  }

  explicit __device__ __forceinline__ operator float() const {
#if LS_CONVERTS_FP8
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(bits)));
    f16 wide;
    wide.bits = u16(pair);
    return float(wide);
#else
    return ls::floats::E4M3::widen(bits);
#endif
  }
};

// torch's float8_e5m2: the upper half of an f16.
struct f8e5m2 {
  u8 bits;

  f8e5m2() = default;

  explicit __device__ __forceinline__ f8e5m2(float value) {
#if LS_CONVERTS_FP8
    u16 pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    bits = u8(pair + (fabsf(value) >= 61440.0f));
#else
    bits = ls::floats::E5M2::narrow(value);
#endif
  }

  explicit __device__ __forceinline__ operator float() const {
    f16 wide;
    wide.bits = u16(bits << 8);
    return float(wide);
  }
};
