// Everything that differs between CUDA and HIP, so that no kernel has to ask.
//
// The runtime puts this file before every kernel's source and defines:
//   LS_ARGUMENT_BYTES   the size of the Rust struct that the kernel is launched with
//   LS_ARGUMENT_PATH    how that struct travels: 0 by value, 1 constant memory, 2 global memory;
//                       or 3, not at all: the source is compiled only to learn the struct's layout

// Neither run-time compiler has <stdint.h>.
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define LS_DEVICE static __device__ __forceinline__

#if defined(__CUDACC_RTC__)
#define LS_NVIDIA 1
#else
#define LS_NVIDIA 0
#endif

// An address that was made from an integer is otherwise "flat" on AMD. Such accesses may end in any
// order, so a wave that needs one waits for all.
#if !LS_NVIDIA && defined(__clang__)
#define LS_GLOBAL __attribute__((address_space(1)))
#else
#define LS_GLOBAL
#endif

// ---- Entry points -------------------------------------------------------------------------------

#if LS_NVIDIA && __CUDA_ARCH__ >= 700 && __CUDACC_VER_MAJOR__ >= 12
#define LS_IN_PLACE __grid_constant__  // Or an array in the struct is copied to local memory.
#else
#define LS_IN_PLACE
#endif

#define LS_ARGUMENT_ALIGNMENT 256

#if LS_ARGUMENT_PATH == 0
#define LS_PARAMETER(Args) const LS_IN_PLACE Args args
#define LS_ARGUMENTS(Args) args
#elif LS_ARGUMENT_PATH == 1
extern "C" {
__constant__ __attribute__((aligned(LS_ARGUMENT_ALIGNMENT))) u8 ls_arguments[LS_ARGUMENT_BYTES];
}
#define LS_PARAMETER(Args)
#define LS_ARGUMENTS(Args) *reinterpret_cast<const Args*>(ls_arguments)
#else
#define LS_PARAMETER(Args) const Args* __restrict__ args
#define LS_ARGUMENTS(Args) *args
#endif

#if LS_ARGUMENT_PATH == 3
#define LS_ENTRY_POINT(max_threads) LS_DEVICE void  // Nothing calls it, so no code is made.
#else
#define LS_ENTRY_POINT(max_threads) extern "C" __global__ void __launch_bounds__(max_threads)
#endif

// Drivers cannot check a kernel's parameters, so only what LS_KERNEL has checked may be launched.
template <class Name>
struct LsIsKernel {
  enum { ls_value = false };
  struct LsArguments {};
};
#define LS_REQUIRE_KERNEL(name)                                                                 \
  static_assert(LsIsKernel<struct name##_name>::ls_value,                                       \
                "the source has no kernel named " #name ": define it with LS_KERNEL");          \
  static_assert(!LsIsKernel<struct name##_name>::ls_value || LS_ARGUMENT_PATH == 3 ||           \
                    sizeof(LsIsKernel<struct name##_name>::LsArguments) == LS_ARGUMENT_BYTES,   \
                "the kernel's argument struct and the Rust one differ in size");

// Opens a kernel's body, in which `args` is a `const Args&` however it travelled.
#define LS_KERNEL(name, Args, max_threads)                                                   \
  static_assert(alignof(Args) <= LS_ARGUMENT_ALIGNMENT, "over-aligned arguments");           \
  template <>                                                                                \
  struct LsIsKernel<struct name##_name> {                                                    \
    enum { ls_value = true };                                                                \
    typedef Args LsArguments;                                                                \
  };                                                                                         \
  LS_DEVICE void name##_body(const Args& args);                                              \
  LS_ENTRY_POINT(max_threads) name(LS_PARAMETER(Args)) { name##_body(LS_ARGUMENTS(Args)); }  \
  LS_DEVICE void name##_body(const Args& args)

namespace ls {

// ---- The grid -----------------------------------------------------------------------------------
// A launch may get fewer blocks than it asked for, so every kernel strides:
//   for (u64 i = ls::grid_thread(); i < count; i += ls::grid_threads())

LS_DEVICE u64 grid_thread() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
LS_DEVICE u64 grid_threads() { return u64(gridDim.x) * blockDim.x; }

// ---- Waves --------------------------------------------------------------------------------------
// Every lane of the wave must reach these calls together. A mask has 64 bits on every GPU.

#if !LS_NVIDIA && (defined(__GFX8__) || defined(__GFX9__))
constexpr u32 WAVE = 64;
#else
constexpr u32 WAVE = 32;
#endif

LS_DEVICE u32 lane() { return threadIdx.x % WAVE; }
LS_DEVICE u32 wave() { return threadIdx.x / WAVE; }
LS_DEVICE u64 lanes_below() { return (u64(1) << lane()) - 1; }

// The lanes for which `condition` holds.
LS_DEVICE u64 ballot(bool condition) {
#if LS_NVIDIA
  return __ballot_sync(~0u, condition);
#else
  return __ballot(condition);
#endif
}

// The `value` of lane `from`.
template <class T>
LS_DEVICE T shuffle(T value, u32 from) {
#if LS_NVIDIA
  return __shfl_sync(~0u, value, from);
#else
  return __shfl(value, int(from));
#endif
}

// Orders shared-memory accesses among the lanes of one wave.
LS_DEVICE void sync_wave() {
#if LS_NVIDIA
  __syncwarp();
#else
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
#endif
}

// ---- Data that is touched once ------------------------------------------------------------------
// These spare the caches, which other kernels are using. T is an integer or `Bytes16`, in global memory.

#if LS_NVIDIA
typedef uint4 Bytes16;
#else
typedef u32 Bytes16 __attribute__((vector_size(16)));
#endif

template <class T>
LS_DEVICE T load_once(const T* from) {
#if LS_NVIDIA
  return __ldcs(from);
#else
  return __builtin_nontemporal_load((const LS_GLOBAL T*)from);
#endif
}

template <class T>
LS_DEVICE void store_once(T* to, T value) {
#if LS_NVIDIA
  __stcs(to, value);
#else
  __builtin_nontemporal_store(value, (LS_GLOBAL T*)to);
#endif
}

// ---- Keeping accesses in flight -----------------------------------------------------------------

// Ends a batch of loads. CDNA counts loads and stores with one counter, so a store that had to wait
// for its own load would wait for the stores before it too.
LS_DEVICE void await_loads() {
#if !LS_NVIDIA && defined(__clang__)
  __builtin_amdgcn_sched_barrier(0);  // Or the first load's use may be moved before the last load.
#if defined(__GFX9__)
  __builtin_amdgcn_s_waitcnt(0x0f70);  // vmcnt(0)
#endif
#endif
}

// A function that gives `find(k)` for each k below N: a batch's addresses, which may take loads to find.
// On AMD such a load would wait for the batch's accesses before it, so there all are found now.
template <u32 N, class Find>
LS_DEVICE auto ahead(Find find) {
#if LS_NVIDIA
  return find;
#else
  decltype(find(0)) found[N];
#pragma unroll
  for (u32 k = 0; k < N; ++k) found[k] = find(k);
  await_loads();
  return [found](u32 k) { return found[k]; };
#endif
}

// ---- Atomics ------------------------------------------------------------------------------------

// Adds to two floats in global memory, which start on an 8-byte boundary. Each sum is atomic.
LS_DEVICE void add_pair(float* pair, float first, float second) {
#if LS_NVIDIA && __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(pair)), "f"(first), "f"(second)
               : "memory");
#else
  atomicAdd(pair, first);
  atomicAdd(pair + 1, second);
#endif
}

}  // namespace ls
