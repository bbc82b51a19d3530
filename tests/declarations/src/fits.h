// When a type that Rust declares may stand for the one in a header.
#include <cstddef>
#include <type_traits>

// Rust's u64, which it also uses for addresses and for HSA's handles.
struct Word {
  unsigned long long bits;
};

// Lets an array's type be written before the name.
template <class T>
using Field = T;

template <class Rust, class Declared>
constexpr bool fits() {
  using C = std::remove_cv_t<Declared>;
  if constexpr (std::is_same_v<Rust, C> || std::is_void_v<Rust>) {
    return true;
  } else if constexpr (std::is_void_v<C>) {
    return false;
  } else if constexpr (std::is_pointer_v<Rust> && std::is_pointer_v<C>) {
    return fits<std::remove_pointer_t<Rust>, std::remove_pointer_t<C>>();
  } else if constexpr (std::is_array_v<Rust>) {
    return sizeof(Rust) == sizeof(C);
  } else if constexpr (std::is_same_v<Rust, Word>) {
    return sizeof(C) == sizeof(Word) && !std::is_signed_v<C>;
  } else if constexpr (std::is_integral_v<Rust> && std::is_enum_v<C>) {
    return sizeof(Rust) == sizeof(C);
  } else if constexpr (std::is_integral_v<Rust> && std::is_integral_v<C>) {
    return sizeof(Rust) == sizeof(C) && std::is_signed_v<Rust> == std::is_signed_v<C>;
  } else {
    return false;
  }
}

template <class Rust, class C>
struct Calls;

template <class RustResult, class... Rust, class Result, class... C>
struct Calls<RustResult(Rust...), Result(C...)> {
  static constexpr bool correctly = [] {
    if constexpr (sizeof...(Rust) == sizeof...(C)) {
      return fits<RustResult, Result>() && (fits<Rust, C>() && ...);
    }
    return false;
  }();
};
