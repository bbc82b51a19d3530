// Writes the outputs. Blocks take one of three jobs: unique ids, the reverse index, or lengths.
// After a fault every output is zeros, so that work already queued behind it stays in bounds.

#include "tile.cuh"
#include "unique.cuh"

// Reads the unique ids off the bitmap. Neighbouring rows of cells go to different blocks, which
// spreads a crowded table over many.
LS_DEVICE void write_unique(const Args& args, u32 sweeper) {
  constexpr u32 AT_ONCE = 4;
  const u32 first = sweeper * THREADS + threadIdx.x, step = args.sweepers * THREADS;
  const u32 cells = failed(args) ? 0 : args.state->cells;
  u32 table_begin = 0, table_end = 0, hashed_before = 0;
  for (u32 round = first; round < cells; round += AT_ONCE * step) {
    Cell cell[AT_ONCE];
    UNROLLED for (u32 k = 0; k < AT_ONCE; ++k) {
      cell[k] = round + k * step < cells ? args.cells[round + k * step] : empty_cell();
    }
    UNROLLED for (u32 k = 0; k < AT_ONCE; ++k) {
      if (!(cell[k].bits[0] | cell[k].bits[1] | cell[k].bits[2])) continue;
      const u32 c = round + k * step;
      if (c >= table_end) {
        const u32 feature = range_of(args.first_cells, args.feature_count, c);
        table_begin = args.first_cells[feature];
        table_end = args.first_cells[feature + 1];
        hashed_before = args.first_hashed[feature];
      }
      Index* out = args.out_unique + cell[k].rank + hashed_before;
      UNROLLED for (u32 word = 0; word < 3; ++word) {
        const u32 first_id = (c - table_begin) * CELL_BITS + word * 32;
        for (u32 bits = cell[k].bits[word]; bits; bits &= bits - 1) {
          *out++ = Index(first_id + __ffs(bits) - 1);
        }
      }
    }
  }
  if (args.padded) {
    for (u32 u = args.state->unique + first; u < args.id_count; u += step) args.out_unique[u] = 0;
  }
}

LS_DEVICE u32 rank_in(const Cell& cell, u32 bit) {
  const u64 low = u64(cell.bits[1]) << 32 | cell.bits[0];
  const u64 below = (u64(1) << bit % 64) - 1;
  return cell.rank + (bit < 64 ? __popcll(low & below)
                               : __popcll(low) + __popc(cell.bits[2] & u32(below)));
}

// Lists the tile's owners, each table's in order of arrival. Without a sort, that order is final.
// Also moves the other ranks past the hashed ids of earlier tables.
LS_DEVICE void list_owners(const Args& args, u32 tile, const u32 (&code)[EACH], u32 (&rank)[EACH]) {
  u32 number[EACH];
  Index id[EACH];
  const auto owns = [&](u32 k) { return item(tile, k) < args.id_count && code[k] == (HASHED | item(tile, k)); };
  FOR_EACH(k) number[k] = owns(k) ? args.numbers[item(tile, k)] : 0;
  FOR_EACH(k) id[k] = owns(k) ? ls::load_once(args.ids + item(tile, k)) : 0;

  u32 table_end = 0, last = 0, hashed_before = 0, bits_through = 0;
  FOR_EACH(k) {
    const u32 i = item(tile, k);
    if (i >= args.id_count) continue;
    if (i >= table_end) {
      const Table table = table_at(args, i);
      table_end = table.end;
      last = table.last;
      hashed_before = args.first_hashed[last];
      bits_through = bits_before(args, last + 1);
    }
    rank[k] += hashed_before;
    if (!owns(k)) continue;

    const u32 h = hashed_before + number[k];
    args.out_unique[h + bits_through] = id[k];
    if (args.ranks) {
      args.owners[h] = i;
      if (h == sampled_in(args, h / SAMPLED)) args.samples[h / SAMPLED] = args.bases[last] + id[k];
    } else {
      args.numbers[i] = h + bits_through;
    }
  }
}

LS_DEVICE void write_reverse(const Args& args, u32 tile) {
  u32 code[EACH], rank[EACH];
  FOR_EACH(k) code[k] = ls::load_once(args.codes + lesser(item(tile, k), args.id_count - 1));
  FOR_EACH(k) code[k] = item(tile, k) < args.id_count ? code[k] : HASHED;
  const bool valid = !failed(args);
  Cell cell[EACH];
  FOR_EACH(k) cell[k] = valid && !(code[k] & HASHED) ? args.cells[code[k] / CELL_BITS] : empty_cell();
  FOR_EACH(k) rank[k] = rank_in(cell[k], code[k] % CELL_BITS);
  if (valid && args.state->hashed) list_owners(args, tile, code, rank);
  FOR_EACH(k) {
    const bool settled = valid ? !(code[k] & HASHED) : item(tile, k) < args.id_count;
    if (settled) ls::store_once(args.out_reverse + item(tile, k), i64(rank[k]));
  }
}

// A group's unique ids are dealt evenly to its samples, the first of which get one more.
LS_DEVICE void write_lengths(const Args& args, u32 tile) {
  const u32 samples = args.sample_count;
  u32 begin = 0, end = failed(args) ? samples : 0, first_rank = 0, each = 0, spare = 0;
  FOR_EACH(k) {
    const u32 s = item(tile, k);
    if (s >= samples) continue;
    if (s >= end) {
      const u32 feature = UNEVEN ? range_of(args.first_samples, args.feature_count, s) : s / args.batch_size;
      const Group group = args.groups[feature];
      begin = first_sample(args, group.begin);
      end = first_sample(args, group.end);
      first_rank = unique_before(args, group.begin);
      const u32 unique = unique_before(args, group.end) - first_rank;
      each = unique / (end - begin);
      spare = unique % (end - begin);
    }
    const u32 n = s - begin;
    ls::store_once(args.out_lengths + s, Offset(each + (n < spare)));
    ls::store_once(args.out_offsets + s, Offset(first_rank + n * each + lesser(n, spare)));
  }
  if (tile == 0 && threadIdx.x == 0) args.out_offsets[samples] = Offset(args.state->unique);
}

LS_KERNEL(write_outputs, Args, THREADS) {
  const u32 first_lengths = args.sweepers + tiles_of(args.id_count);
  for (u32 job = blockIdx.x; job < first_lengths + sample_tiles(args); job += gridDim.x) {
    if (job < args.sweepers) {
      write_unique(args, job);
    } else if (job < first_lengths) {
      write_reverse(args, job - args.sweepers);
    } else {
      write_lengths(args, job - first_lengths);
    }
  }
}
