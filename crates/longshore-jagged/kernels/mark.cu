// Checks every id and offset, and records each id: as a bit, or in the hash table.

#include "tile.cuh"
#include "cache.cuh"
#include "offsets.cuh"
#include "unique.cuh"

// A line holds a word of the bitmap and the bits to set in it, or HASHED with the position of the
// tile's leader for some id, and then that id's owner.
struct Cache {
  u32 tags[LINES];
  u32 values[LINES];
};

LS_DEVICE bool has(u32 set, u32 k) { return set >> k & 1; }

// Most bits are set already, and a load is far cheaper than an atomic. A stale one does no harm.
LS_DEVICE void set_bits(const Args& args, const u32 (&word)[EACH], const u32 (&bits)[EACH]) {
  const auto address = [&](u32 k) { return &args.cells[word[k] / 3].bits[word[k] % 3]; };
  u32 known[EACH];
  FOR_EACH(k) known[k] = bits[k] ? *address(k) : 0;
  FOR_EACH(k) {
    if (bits[k] & ~known[k]) atomicOr(address(k), bits[k]);
  }
}

// Finds or becomes the owner of each id in `pending`, the kth of which is at `first + k * WAVE`.
//
// A table probes its own part of the slots, two for each of its ids. A slot holds an owner's
// position plus one, and in the bits above some of its hash, so that few owners need be looked at.
// The probes of a thread's ids advance together, and their latencies overlap.
template <u32 COUNT>
LS_DEVICE void find_owners(const Args& args, const Table& table, u32 first, u32 pending,
                           const Index* id, u32* code) {
  u32* slots = args.slots + 2 * u64(table.begin);
  const u32 size = 2 * (table.end - table.begin), position_bits = ~0u >> __clz(args.id_count);
  const auto next = [&](u32 slot) { return slot + 1 == size ? 0 : slot + 1; };
  u32 slot[COUNT], own[COUNT], entry[COUNT];
  UNROLLED for (u32 k = 0; k < COUNT; ++k) {
    const u64 hash = scramble(args, id[k]);
    slot[k] = (hash >> 32) * size >> 32;
    own[k] = (u32(hash) & ~position_bits) | (first + k * ls::WAVE + 1);
  }

  while (pending) {
    for (u32 probing = pending; probing;) {
      UNROLLED for (u32 k = 0; k < COUNT; ++k) {
        if (has(probing, k)) entry[k] = atomicCAS(slots + slot[k], 0u, own[k]);
      }
      UNROLLED for (u32 k = 0; k < COUNT; ++k) {
        if (!has(probing, k)) continue;
        if (entry[k] == 0) entry[k] = own[k];
        if ((entry[k] ^ own[k]) <= position_bits) probing ^= 1u << k;
        slot[k] = next(slot[k]);
      }
    }

    Index found[COUNT];
    UNROLLED for (u32 k = 0; k < COUNT; ++k) {
      const bool other = has(pending, k) && entry[k] != own[k];
      found[k] = other ? args.ids[(entry[k] & position_bits) - 1] : id[k];
    }
    UNROLLED for (u32 k = 0; k < COUNT; ++k) {
      if (!has(pending, k) || found[k] != id[k]) continue;
      code[k] = HASHED | ((entry[k] & position_bits) - 1);
      pending ^= 1u << k;
    }
  }
}

// Hashes the ids in `pending` of a span that lies in one table. The wave numbers its new owners
// with one atomic.
LS_DEVICE void hash_span(const Args& args, u32 tile, u32 pending, const Index (&id)[EACH],
                         u32 (&code)[EACH]) {
  const Table table = table_at(args, span_start(tile));
  find_owners<EACH>(args, table, item(tile, 0), pending, id, code);

  const auto owns = [&](u32 k) { return has(pending, k) && code[k] == (HASHED | item(tile, k)); };
  u32 owners = 0;
  FOR_EACH(k) owners += __popcll(ls::ballot(owns(k)));
  u32 next = 0;
  if (ls::lane() == 0 && owners) next = atomicAdd(args.first_hashed + table.last, owners);
  next = ls::shuffle(next, 0);
  FOR_EACH(k) {
    const u64 lanes = ls::ballot(owns(k));
    if (owns(k)) args.numbers[item(tile, k)] = next + __popcll(lanes & ls::lanes_below());
    next += __popcll(lanes);
  }
}

// Hashes one id of a span that crosses tables. Returns its code.
LS_DEVICE u32 hash_one(const Args& args, u32 position, Index id) {
  const Table table = table_at(args, position);
  u32 code = 0;
  find_owners<1>(args, table, position, 1, &id, &code);
  if (code == (HASHED | position)) {
    args.numbers[position] = atomicAdd(args.first_hashed + table.last, 1u);
  }
  return code;
}

LS_DEVICE u32 line_of_id(const Args& args, Index id) { return u32(scramble(args, id)) % LINES; }

LS_DEVICE void mark_tile(const Args& args, Cache& cache, u32 tile) {
  Index id[EACH];
  FOR_EACH(k) id[k] = item(tile, k) < args.id_count ? ls::load_once(args.ids + item(tile, k)) : 0;
  if (!args.state->sound) return;
  Table table = table_at(args, span_start(tile));
  const bool one_table = lesser(span_start(tile) + SPAN, args.id_count) <= table.end;
  FOR_EACH(k) cache.tags[own_line(k)] = VACANT, cache.values[own_line(k)] = 0;
  __syncthreads();

  // Offer each id to the cache. These sets say what remains to be done for which.
  u32 uncached = 0, to_hash = 0, leading = 0, following = 0;
  u32 code[EACH];
  FOR_EACH(k) {
    const u32 i = item(tile, k);
    code[k] = 0;
    if (i >= args.id_count) continue;
    if (i >= table.end) table = table_at(args, i);

    if (as_unsigned(id[k]) < table.dense) {
      code[k] = table.first_cell * CELL_BITS + u32(id[k]);
      const u32 word = code[k] / 32, line = word % LINES;
      if (claim(cache.tags + line, word) == word) {
        atomicOr(cache.values + line, 1u << code[k] % 32);
      } else {
        uncached |= 1u << k;
      }
    } else if (as_unsigned(id[k]) <= table.largest) {
      const u32 leader = claim(cache.tags + line_of_id(args, id[k]), HASHED | i) ^ HASHED;
      const bool follows = leader != i && table.begin <= leader && leader < table.end &&
                           args.ids[leader] == id[k];
      leading |= u32(leader == i) << k;
      following |= u32(follows) << k;
      to_hash |= u32(!follows) << k;
    } else {
      raise(args, NEGATIVE_ID, i);  // `count` works out which kind of bad id it is
    }
  }

  u32 word[EACH], bits[EACH];
  FOR_EACH(k) word[k] = code[k] / 32, bits[k] = u32(has(uncached, k)) << code[k] % 32;
  set_bits(args, word, bits);

  if (ls::ballot(to_hash)) {
    if (one_table) hash_span(args, tile, to_hash, id, code);
    FOR_EACH(k) {
      if (!one_table && has(to_hash, k)) code[k] = hash_one(args, item(tile, k), id[k]);
      if (has(leading, k)) cache.values[line_of_id(args, id[k])] = code[k];
    }
  }
  __syncthreads();

  if (following) {
    FOR_EACH(k) {
      if (has(following, k)) code[k] = cache.values[line_of_id(args, id[k])];
    }
  }
  FOR_EACH(k) {
    if (item(tile, k) < args.id_count) ls::store_once(args.codes + item(tile, k), code[k]);
    word[k] = cache.tags[own_line(k)];
    bits[k] = word[k] & HASHED ? 0 : cache.values[own_line(k)];
  }
  set_bits(args, word, bits);
  __syncthreads();
}

LS_DEVICE void check_offsets(const Args& args, u32 tile) {
  const u32 samples = args.sample_count;
  find_falls(args.offsets, samples, tile, [&](u32 s) { raise(args, FALLING_OFFSET, s + 1); });
  if (tile == 0 && threadIdx.x == 0) {
    if (args.offsets[0] != 0) raise(args, BAD_FIRST_OFFSET, 0);
    if (args.offsets[samples] != Offset(args.id_count)) raise(args, BAD_LAST_OFFSET, samples);
  }
}

// A table's ids go to the samples of its last feature's group, so that must have some.
LS_DEVICE void check_group(const Args& args, u32 t) {
  const Table table = args.tables[t];
  const Group group = args.groups[t];
  const bool no_samples = first_sample(args, group.begin) == first_sample(args, group.end);
  if (table.last == t && table.begin < table.end && no_samples) raise(args, GROUP_WITHOUT_SAMPLES, t);
}

LS_KERNEL(mark, Args, THREADS) {
  __shared__ Cache cache;
  const u32 id_tiles = tiles_of(args.id_count);
  for (u32 job = blockIdx.x; job < id_tiles + sample_tiles(args); job += gridDim.x) {
    if (job < id_tiles) {
      mark_tile(args, cache, job);
    } else {
      check_offsets(args, job - id_tiles);
    }
  }
  for (u64 t = ls::grid_thread(); t <= args.feature_count; t += ls::grid_threads()) {
    args.cells[args.first_cells[t]].rank = 1;
    if (UNEVEN && t < args.feature_count && args.state->sound) check_group(args, u32(t));
  }
}
