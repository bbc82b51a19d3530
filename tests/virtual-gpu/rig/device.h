// HIP's kernel language for the host's compiler. It comes before every kernel's source, and
// includes nothing, so that a build is quick. The source has already passed the real hiprtc.

#define __HIP__ 1
#define __HIPCC__ 1
#define __HIPCC_RTC__ 1
#define __HIP_DEVICE_COMPILE__ 1
#define __HIP_PLATFORM_AMD__ 1
#define __AMDGCN__ 1
#if defined(__gfx942__) || defined(__gfx950__)
#define __HIP_NO_IMAGE_SUPPORT 1
#endif

#define __global__
#define __device__
#define __host__
#define __constant__
#define __shared__ static  // One block runs at a time.
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

typedef __SIZE_TYPE__ size_t;

extern "C" {
// Constant for as long as any one thread can tell.
__attribute__((const)) unsigned vgpu_thread_index(), vgpu_block_index(), vgpu_block_threads(),
    vgpu_grid_blocks();
unsigned vgpu_barrier(bool vote);
unsigned long long vgpu_ballot(bool vote);
unsigned long long vgpu_shuffle(unsigned long long value, unsigned source_lane);
void vgpu_wave_sync();
void vgpu_give_way();
[[noreturn]] void vgpu_trap(const char* reason);
extern char vgpu_dynamic_shared[];
}

namespace vgpu {

struct Index {
  unsigned x, y, z;
};

template <class T>
struct Identity {
  typedef T Type;
};

// Keeps a parameter out of deduction, so that it converts as it does for HIP's overloads.
template <class T>
using Same = typename Identity<T>::Type;

template <class T, class Change>
T atomically(T* at, Change change) {
  vgpu_give_way();
  const T old = *at;
  *at = change(old);
  return old;
}

// Calls a kernel with the arguments that HIP has laid out, each at its own alignment.
template <class... Parameters>
void call(void (*kernel)(Parameters...), const char* arguments) {
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), const Parameters*... values) { kernel(*values...); }
  };
  size_t end = 0;
  const auto next = [&](size_t bytes, size_t alignment) {
    end = (end + alignment - 1) / alignment * alignment + bytes;
    return arguments + end - bytes;
  };
  InOrder{kernel,
          reinterpret_cast<const Parameters*>(next(sizeof(Parameters), alignof(Parameters)))...};
}

}  // namespace vgpu

#define VGPU_ENTRY(kernel)                                                              \
  extern "C" __attribute__((flatten)) void vgpu_entry_##kernel(const char* arguments) { \
    vgpu::call(kernel, arguments);                                                      \
  }

// ---- The grid, blocks and waves -----------------------------------------------------------------

#define threadIdx (vgpu::Index{vgpu_thread_index(), 0, 0})
#define blockIdx (vgpu::Index{vgpu_block_index(), 0, 0})
#define blockDim (vgpu::Index{vgpu_block_threads(), 1, 1})
#define gridDim (vgpu::Index{vgpu_grid_blocks(), 1, 1})
constexpr int warpSize = __AMDGCN_WAVEFRONT_SIZE;

inline void __syncthreads() { vgpu_barrier(false); }
inline int __syncthreads_count(int vote) { return vgpu_barrier(vote); }
inline int __syncthreads_or(int vote) { return vgpu_barrier(vote) != 0; }
inline int __syncthreads_and(int vote) { return vgpu_barrier(!vote) == 0; }

inline unsigned long long __ballot(int vote) { return vgpu_ballot(vote); }
inline int __any(int vote) { return vgpu_ballot(vote) != 0; }
inline int __all(int vote) { return vgpu_ballot(!vote) == 0; }

template <class T>
auto __shfl(T value, int source, int width = warpSize) {
  union {
    unsigned long long bits;
    decltype(+value) promoted;
  } word{0};
  word.promoted = value;
  const int lane = vgpu_thread_index() % warpSize;
  word.bits = vgpu_shuffle(word.bits, (lane & -width) + (source & (width - 1)));
  return word.promoted;
}

inline void __builtin_amdgcn_wave_barrier() { vgpu_wave_sync(); }
inline void __builtin_amdgcn_s_sleep(int) { vgpu_give_way(); }
inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __threadfence() { vgpu_give_way(); }
inline void __threadfence_block() { vgpu_give_way(); }
inline void __threadfence_system() { vgpu_give_way(); }
#define __builtin_trap() vgpu_trap("trap")

// ---- Memory -------------------------------------------------------------------------------------

#define __builtin_nontemporal_load(from) (*(from))
#define __builtin_nontemporal_store(value, to) (void)(*(to) = (value))
#define memcpy __builtin_memcpy
#define memset __builtin_memset

#define VGPU_ATOMIC(name, result)                               \
  template <class T>                                            \
  T name(T* at, vgpu::Same<T> value) {                          \
    return vgpu::atomically(at, [=](T old) { return result; }); \
  }                                                             \
  template <class T>                                            \
  T name##_system(T* at, vgpu::Same<T> value) {                 \
    return name(at, value);                                     \
  }
// Atomic sums wrap, signed ones too.
VGPU_ATOMIC(atomicAdd, T(0ull + old + value))
VGPU_ATOMIC(atomicSub, T(0ull + old - value))
VGPU_ATOMIC(atomicAnd, old& value)
VGPU_ATOMIC(atomicOr, old | value)
VGPU_ATOMIC(atomicXor, old ^ value)
VGPU_ATOMIC(atomicMin, value < old ? value : old)
VGPU_ATOMIC(atomicMax, value > old ? value : old)
VGPU_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
VGPU_ATOMIC(atomicExch, value)
VGPU_ATOMIC(unsafeAtomicAdd, old + value)

template <class T>
T atomicCAS(T* at, vgpu::Same<T> expected, vgpu::Same<T> value) {
  return vgpu::atomically(at, [=](T old) { return old == expected ? value : old; });
}

template <class T>
T atomicCAS_system(T* at, vgpu::Same<T> expected, vgpu::Same<T> value) {
  return atomicCAS(at, expected, value);
}

#define VGPU_VECTORS(name, T)                                \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VGPU_VECTORS(int, int)
VGPU_VECTORS(uint, unsigned)
VGPU_VECTORS(float, float)
VGPU_VECTORS(longlong, long long)
VGPU_VECTORS(ulonglong, unsigned long long)

// The virtual GPU says that it has no images.
typedef struct __hip_texture* hipTextureObject_t;
template <class T>
T tex1D(hipTextureObject_t, float) {
  vgpu_trap("there is no texture hardware");
}
template <class T>
T tex2D(hipTextureObject_t, float, float) {
  vgpu_trap("there is no texture hardware");
}

// ---- Arithmetic ---------------------------------------------------------------------------------

inline unsigned __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __ffsll(unsigned long long x) { return __builtin_ffsll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) << shift % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) >> shift % 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = 1ull * high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

template <class A, class B>
auto min(A a, B b) {
  return b < a ? b : a;
}
template <class A, class B>
auto max(A a, B b) {
  return a < b ? b : a;
}

extern "C" {
float fabsf(float), floorf(float), ceilf(float), truncf(float), rintf(float), roundf(float);
float sqrtf(float), expf(float), logf(float), sinf(float), cosf(float), tanhf(float);
float fminf(float, float), fmaxf(float, float), fmodf(float, float), fmaf(float, float, float);
double fabs(double), floor(double), ceil(double), sqrt(double);
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
