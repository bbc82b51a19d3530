// How work is cut up, and the searches and sums that all the kernels use.
//
// The host defines INDEX (i32 or i64), THREADS (a block's) and EACH (items to a thread).

typedef INDEX Index;
constexpr u64 INDEX_MAX = ~u64(0) >> (65 - 8 * sizeof(Index));

// A block takes a tile of items, and each of its waves a span of that tile.
constexpr u32 TILE = THREADS * EACH;
constexpr u32 SPAN = ls::WAVE * EACH;

#define UNROLLED _Pragma("unroll")
#define FOR_EACH(k) UNROLLED for (u32 k = 0; k < EACH; ++k)

// There are fewer than 2^31 items of any kind, so no position in a tile wraps.
LS_DEVICE u32 tiles_of(u32 items) { return (items + TILE - 1) / TILE; }
LS_DEVICE u32 span_start(u32 tile) { return tile * TILE + ls::wave() * SPAN; }
LS_DEVICE u32 item(u32 tile, u32 k) { return span_start(tile) + k * ls::WAVE + ls::lane(); }

template <class T>
LS_DEVICE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
LS_DEVICE T greater(T a, T b) {
  return a < b ? b : a;
}

// Negative ids become larger than any limit.
LS_DEVICE u64 as_unsigned(Index id) { return u64(i64(id)); }

// The first of `low..high` for which `holds` is false, or `high`.
template <class Predicate>
LS_DEVICE u32 partition_point(u32 low, u32 high, Predicate holds) {
  while (low < high) {
    const u32 middle = low + (high - low) / 2;
    if (holds(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Which of `count` ranges holds `value`, given where each starts. It is never an empty one.
template <class T>
LS_DEVICE u32 range_of(const T* starts, u32 count, T value) {
  return partition_point(1, count, [&](u32 r) { return starts[r] <= value; }) - 1;
}

template <class T>
struct Sums {
  T before;  // over the threads below this one
  T total;
};

// Every thread of the block must call it.
template <class T>
LS_DEVICE Sums<T> block_sums(T value) {
  constexpr u32 WAVES = THREADS / ls::WAVE;
  __shared__ T of_wave[WAVES];
  const T running = ls::wave_prefix_sum(value);
  if (ls::lane() == ls::WAVE - 1) of_wave[ls::wave()] = running;
  __syncthreads();
  const T own = ls::lane() < WAVES ? of_wave[ls::lane()] : T(0);
  __syncthreads();
  const T waves = ls::wave_prefix_sum(own);
  const T before_wave = ls::shuffle(waves - own, ls::wave());
  return {before_wave + running - value, ls::shuffle(waves, WAVES - 1)};
}
