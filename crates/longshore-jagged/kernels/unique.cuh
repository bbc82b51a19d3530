// What the kernels of `unique_indices` share. They run in this order:
//
//   plan     gives the tables that fit a place in the bitmap, and clears it
//   mark     sets each id's bit, or enters it in the hash table
//   count    ranks the bitmap's cells, and reports the number of unique ids
//   write_*  writes the outputs, all but the part that the next two settle
//   sort_*   put the hashed ids in order
//   follow   gives each hashed id the rank of its owner
//   tally    counts each unique id and finds its lowest feature, on request
//
// The unique ids of a table are those in its bitmap, then those that were hashed. Only the last
// table can have both: ids past its size are hashed.

// The host defines the types of the offsets and of the tables' arrays, which need not be the ids'.
// It also defines UNEVEN, whether the features differ in batch size: `plan` has no register to ask with.
typedef OFFSET Offset;
typedef BASE Base;
constexpr u64 KEY_MAX = sizeof(Base) == 8 ? ~u64(0) >> 1 : INDEX_MAX;

// 96 bits of the bitmap, and how many are set in all earlier cells: one load gives an id's rank.
// Until `count` has run, a rank that is not zero asks for the rank of a cell that may be empty.
struct alignas(16) Cell {
  u32 bits[3];
  u32 rank;
};
constexpr u32 CELL_BITS = 96;

// Name every member of a temporary: NVRTC 13.0 can leave those that are omitted uninitialised.
LS_DEVICE Cell empty_cell() { return {{0, 0, 0}, 0}; }

// No tile of a scan is shorter, and `cell_scan` has a word for each.
constexpr u32 SHORTEST_SCAN_TILE = 512;

// `mark` leaves a code for each id: its bit, or HASHED and the position of its owner, the copy of
// that id which got into the hash table.
constexpr u32 HASHED = 1u << 31;

// The table of a feature. Its features are adjacent, and so are their ids.
struct alignas(16) Table {
  u32 begin, end;  // positions of its ids
  u32 first_cell;
  u32 dense;    // ids below this have a bit
  u64 largest;  // the largest valid id
  u32 last;     // its last feature, under which its cells and hashed ids are counted
};

struct alignas(8) Group {
  u32 begin, end;  // features
};

// In order of precedence. `Kind` in fault.rs has the same numbers.
enum Fault : u32 {
  NO_FAULT,
  BAD_BASE,
  BAD_GROUP,
  BAD_FIRST_OFFSET,
  BAD_LAST_OFFSET,
  FALLING_OFFSET,
  GROUP_WITHOUT_SAMPLES,
  NEGATIVE_ID,
  ID_PAST_TABLE,
  KEY_OVERFLOW,
};

struct State {
  u64 fault;   // the first one, as its kind above its position; all ones for none
  u32 sound;   // whether the tables and the features' bounds can be relied on
  u32 cells;   // in use, with one past the last table
  u32 hashed;  // unique ids in the hash table
  u32 unique;
};

struct Status {
  i64 unique, fault, place, value, limit, hashed;
};

// Arrays by feature have an entry past the last.
struct Args {
  const Base* bases;
  const Base* group_starts;
  const Offset* offsets;
  const Index* ids;
  const u32* first_samples;  // by feature, if UNEVEN. Otherwise each has `batch_size`

  Offset* out_lengths;
  Offset* out_offsets;
  Index* out_unique;
  i64* out_reverse;
  Index* out_counts;
  Index* out_features;
  Status* status;

  State* state;
  Table* tables;       // by feature
  Group* groups;       // by feature
  u32* first_ids;      // by feature
  u32* first_cells;    // by feature
  u32* first_hashed;   // by feature: unique hashed ids, its own until `count`, then earlier tables'
  Cell* cells;
  u32* cell_scan;
  u32* codes;     // by position
  u32* slots;     // the hash table: two for each position. All zeros between calls
  u32* numbers;   // by an owner's position: its number in its table, and then what `follow` needs
  u32* owners;    // by hashed id: its owner's position
  u64* samples;   // the key of one hashed id in every SAMPLED
  u32* ranks;     // by the number that the sort gives an owner. Null if there is no sort

  u64 seed;
  u32 id_count;
  u32 feature_count;
  u32 sample_count;
  u32 batch_size;
  u32 cell_capacity;
  u32 sweepers;  // how many blocks share a pass over the cells
  u32 padded;    // whether `out_unique` is filled up with zeros
  u32 unused;
};

LS_DEVICE void raise(const Args& args, Fault kind, u32 position) {
  const u64 fault = u64(kind) << 32 | position;
  if (fault < args.state->fault) atomicMin(&args.state->fault, fault);
}

LS_DEVICE bool failed(const Args& args) { return args.state->fault != ~u64(0); }

LS_DEVICE u32 first_sample(const Args& args, u32 feature) {
  return UNEVEN ? args.first_samples[feature] : feature * args.batch_size;
}

// The offsets have an entry past the last sample, so there is always a tile.
LS_DEVICE u32 sample_tiles(const Args& args) { return tiles_of(args.sample_count + 1); }

LS_DEVICE u32 feature_at(const Args& args, u32 position) {
  return range_of(args.first_ids, args.feature_count, position);
}

LS_DEVICE Table table_at(const Args& args, u32 position) {
  return args.tables[feature_at(args, position)];
}

// How many bits are set, and how many ids are unique, in the tables before that of `feature`.
LS_DEVICE u32 bits_before(const Args& args, u32 feature) {
  return args.cells[args.first_cells[feature]].rank;
}

LS_DEVICE u32 unique_before(const Args& args, u32 feature) {
  return bits_before(args, feature) + args.first_hashed[feature];
}

// The finaliser of SplitMix64. The seed is random, so no fixed set of ids collides.
LS_DEVICE u64 scramble(const Args& args, u64 x) {
  x += args.seed;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The sort's splitters are one item, chosen at random, from each window of SAMPLED.
constexpr u32 SAMPLED = 256;

LS_DEVICE u32 sampled_in(const Args& args, u32 window) {
  return window * SAMPLED + u32(scramble(args, window)) % SAMPLED;
}
