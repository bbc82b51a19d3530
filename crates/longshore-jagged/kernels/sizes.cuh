// What the two kernels of `hash_size_cumsum` share. The host defines OFFSET, the offsets' type.

typedef OFFSET Offset;

struct SizeArgs {
  const Offset* offsets;
  const Index* ids;
  Index* out_bases;
  Index* out_groups;
  i64* verdict;  // for the host: 0 if the input was valid, else 1
  u64* sizes;    // by feature, then a word that is set on bad offsets. All zeros between calls
  u32 id_count;
  u32 feature_count;
  u32 batch_size;
  u32 run;  // how many tiles' worth of ids a job has
};
