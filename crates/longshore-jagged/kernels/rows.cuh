// What the kernels of `expand` and `sum_rows` share. A row is cut into columns of one access each.

#if !LS_NVIDIA && defined(__clang__)
#define memcpy __builtin_memcpy  // With HIP's own, parts of a vector are loaded twice.
#endif

template <u32 SIZE>
struct Access;
template <>
struct Access<2> {
  typedef u16 Word;
};
template <>
struct Access<4> {
  typedef u32 Word;
};
template <>
struct Access<8> {
  typedef u64 Word;
};
template <>
struct Access<16> {
  typedef ls::Bytes16 Word;
};

template <class Word>
LS_DEVICE Word zero_word() {
  const u32 zeros[4] = {0, 0, 0, 0};
  Word word;
  memcpy(&word, zeros, sizeof(Word));
  return word;
}

// Leaves word for the host of an entry of `reverse` that is outside the rows. It is one store, so
// the reports of several threads cannot mix.
LS_DEVICE void report_stray(u64* strays, u32 position, u32 rows) {
  *static_cast<volatile u64*>(strays) = u64(position + 1) << 32 | rows;
}
