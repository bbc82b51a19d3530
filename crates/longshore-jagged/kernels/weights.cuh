// What the two kernels of `acc_weights_and_counts` share.

// It starts as zeros. With up to 2^24 ids a float counts exactly; with more, `count` is an integer
// until `weights_round` has run.
struct alignas(8) Total {
  float sum;
  union {
    float exact;
    u32 whole;
  } count;
};

struct WeightArgs {
  const void* weights;
  const Index* reverse;
  Total* totals;
  i64* verdict;   // for the host: 0 if every index was in range, else 1
  u64* progress;  // how many tiles are checked, and above that how many were bad. Zero between calls
  u32 id_count;
  u32 unique_count;
  u32 whole_counts;
  u32 unused;
};
