// Has the compiler describe a kernel's argument struct, in a table that layout.rs finds in the machine code.
//
// C++ cannot list a struct's fields, but it can say whether a name is one. So every word of the source is tried.

namespace ls {
namespace layout {

enum : u32 { ABSENT, VALUE, POINTER, CONST_POINTER, SAMPLER, BIT_FIELD };

struct Facts {
  u32 kind;
  u32 scalar;     // of the value or of what is pointed at: 1 + its place in Rust's `Scalar::ALL`, or else 0
  u32 alignment;  // of what is pointed at
  u32 count;      // an array's elements, over all its dimensions; 0 if it is none
  u64 bytes;      // of one element
};

// NVRTC has no offsetof, but a pointer to a member is stored as its offset.
template <class Member>
struct Entry {
  Member member;
  Facts facts;
};

template <bool>
struct If {};
template <>
struct If<true> {
  typedef void Type;
};

#define LS_KNOWN static __device__ constexpr

LS_KNOWN u32 scalar(...) { return 0; }
#define LS_SCALAR(T, number) \
  LS_KNOWN u32 scalar(const volatile T*) { return number; }
LS_SCALAR(bool, 1)
LS_SCALAR(char, 2)
LS_SCALAR(i8, 2)
LS_SCALAR(u8, 3)
LS_SCALAR(i16, 4)
LS_SCALAR(u16, 5)
LS_SCALAR(i32, 6)
LS_SCALAR(u32, 7)
LS_SCALAR(long, 8)
LS_SCALAR(i64, 8)
LS_SCALAR(unsigned long, 9)
LS_SCALAR(u64, 9)
LS_SCALAR(float, 10)
LS_SCALAR(double, 11)
#ifdef LS_HAS_NUMBERS
LS_SCALAR(f16, 12)
LS_SCALAR(bf16, 13)
LS_SCALAR(f8e4m3, 14)
LS_SCALAR(f8e5m2, 15)
#endif

template <class T, class = typename If<__is_enum(T)>::Type>
LS_KNOWN u32 scalar(const volatile T*) {
  return scalar((__underlying_type(T)*)nullptr);
}

template <class T, class = decltype(sizeof(T))>
LS_KNOWN u32 alignment(T*) {
  return alignof(T);
}
LS_KNOWN u32 alignment(...) { return 1; }

LS_KNOWN u32 pointer_kind(volatile void*) { return POINTER; }
LS_KNOWN u32 pointer_kind(...) { return CONST_POINTER; }

template <class T>
LS_KNOWN Facts facts();

// The types that are more than a value.
LS_KNOWN Facts special(...) { return {}; }
LS_KNOWN Facts special(const Sampler*) { return {SAMPLER, 0, 0, 0, sizeof(Sampler)}; }

template <class T>
LS_KNOWN Facts special(T* const volatile __restrict__*) {
  return {pointer_kind((T*)nullptr), scalar((T*)nullptr), alignment((T*)nullptr), 0, sizeof(T*)};
}

#if !LS_NVIDIA && defined(__clang__)
template <class T>
LS_KNOWN Facts special(LS_GLOBAL T* const volatile __restrict__*) {
  return facts<T*>();
}
#endif

template <class T, u64 N>
LS_KNOWN Facts special(T (*)[N]) {
  Facts each = facts<T>();
  each.count = N * (each.count ? each.count : 1);
  return each;
}

template <class T>
LS_KNOWN Facts facts() {
  const Facts found = special((T*)nullptr);
  return found.kind != ABSENT ? found : Facts{VALUE, scalar((T*)nullptr), 0, 0, sizeof(T)};
}

// Where overloads end in `int`, `long` and `...`, a 0 chooses the first that fits.
template <class Args, class T, class Owner, class = decltype(sizeof(T))>
LS_KNOWN Entry<T Args::*> entry(T Owner::* member, int) {
  return {member, facts<T>()};
}

// A static member, or a method.
template <class Args, class T>
LS_KNOWN Entry<u64> entry(T, long) {
  return {};
}

// A field whose name was not tried may lie in what looks like padding. So the fields are counted too, by how many
// initialisers the struct takes. An array takes one for each element, and a base one for each of its own fields.
template <class Args, u32>
struct Initialiser {
  template <class T, class = typename If<!__is_base_of(T, Args)>::Type>
  __device__ operator T() const;
};

template <u32... I>
struct List {
  typedef List<I..., I...> Twice;
  typedef List<I..., I..., 0> TwiceAndOne;
};

template <u32 N, bool IS_ODD = N % 2>
struct Zeros {
  typedef typename Zeros<N / 2>::Type::Twice Type;
};
template <u32 N>
struct Zeros<N, true> {
  typedef typename Zeros<N / 2>::Type::TwiceAndOne Type;
};
template <>
struct Zeros<0> {
  typedef List<> Type;
};

template <class Args, u32... I>
LS_KNOWN auto takes(Args*, List<I...>*) -> decltype(void(Args{Initialiser<Args, I>()...}), true) {
  return __is_aggregate(Args);
}
LS_KNOWN bool takes(...) { return false; }

// A binary search. It never finds too many, and too few only past 1023 or in a struct with constructors.
template <class Args, u32 FOUND = 0, u32 STEP = 512>
struct Elements {
  static constexpr u32 TRIED = FOUND + STEP > sizeof(Args) ? FOUND : FOUND + STEP;
  static constexpr bool FITS = takes((Args*)nullptr, (typename Zeros<TRIED>::Type*)nullptr);
  static constexpr u32 COUNT = Elements<Args, FITS ? TRIED : FOUND, STEP / 2>::COUNT;
};
template <class Args, u32 FOUND>
struct Elements<Args, FOUND, 0> {
  static constexpr u32 COUNT = FOUND;
};

}  // namespace layout
}  // namespace ls

#define LS_HEAD(mark) \
  u64 ls_head[4] = {mark, sizeof(LsArguments), alignof(LsArguments), ls::layout::Elements<LsArguments>::COUNT};

#define LS_PROBE(name)                                                                                        \
  template <class LsArgs>                                                                                     \
  LS_KNOWN auto ls_probe_##name(LsArgs*, int)->decltype(ls::layout::entry<LsArgs>(&LsArgs::name, 0)) {        \
    return ls::layout::entry<LsArgs>(&LsArgs::name, 0);                                                       \
  }                                                                                                           \
  template <class LsArgs>                                                                                     \
  LS_KNOWN auto ls_probe_##name(LsArgs* ls_args, long)->decltype(ls_args->name = {}, ls::layout::Entry<u64>()) { \
    return {0, {ls::layout::BIT_FIELD}};                                                                      \
  }                                                                                                           \
  LS_KNOWN ls::layout::Entry<u64> ls_probe_##name(const void*, ...) { return {}; }

#define LS_ENTRY(name) \
  decltype(ls_probe_##name((LsArguments*)nullptr, 0)) ls_entry_##name = ls_probe_##name((LsArguments*)nullptr, 0);
