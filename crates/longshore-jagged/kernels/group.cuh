// What the kernels of `sum_rows` share. They run in this order:
//
//   group_*      sort the ids' positions by row: a stable radix sort, with all three for each digit
//   sum_chunks   adds up the sorted entries, and runs again on what it could not finish
//   sum_gaps     clears the rows that no id has
//
// No float is added atomically, so the order of every sum follows from `reverse` alone.

// Says that row `source` of the values is to be added to row `row` of the sums.
struct alignas(8) Entry {
  u32 row, source;
};
// The source of an entry that adds nothing.
constexpr u32 NOTHING = ~0u;

constexpr u32 DIGIT_BITS = 8;
constexpr u32 DIGITS = 1 << DIGIT_BITS;

struct GroupArgs {
  const Index* reverse;
  const Entry* from;  // null in the first pass, which reads `reverse`
  Entry* to;
  u32* counts;  // by digit, then tile: its own, and after `group_scan` the earlier tiles'
  u32* totals;  // by digit
  u64* strays;
  u32 id_count;
  u32 row_count;
  u32 tiles;
  u32 shift;
  u32 digits;  // in this pass: a power of two, up to DIGITS
  u32 unused;
};

LS_DEVICE u32 digit_of(const GroupArgs& args, Entry entry) { return entry.row >> args.shift & (args.digits - 1); }

// Items past the end repeat the last. An id outside the rows adds nothing, to the row after the last.
LS_DEVICE void load_entries(const GroupArgs& args, u32 tile, Entry (&entry)[EACH]) {
  const auto position = [&](u32 k) { return lesser(item(tile, k), args.id_count - 1); };
  if (args.from) {
    FOR_EACH(k) entry[k] = args.from[position(k)];
    return;
  }
  u64 row[EACH];
  FOR_EACH(k) row[k] = as_unsigned(args.reverse[position(k)]);
  FOR_EACH(k) {
    const bool inside = row[k] < args.row_count;
    entry[k] = {inside ? u32(row[k]) : args.row_count, inside ? position(k) : NOTHING};
  }
}
