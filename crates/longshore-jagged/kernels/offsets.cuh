// The check that offsets never fall.

// Calls `falls(s)` for each sample of the tile whose end lies before its start.
template <class Offset, class Report>
LS_DEVICE void find_falls(const Offset* offsets, u32 samples, u32 tile, Report falls) {
  if (samples == 0) return;
  Offset start[EACH], end[EACH];
  FOR_EACH(k) {
    const u32 s = lesser(item(tile, k), samples - 1);
    start[k] = ls::load_once(offsets + s);
    end[k] = ls::load_once(offsets + s + 1);
  }
  FOR_EACH(k) {
    if (end[k] < start[k]) falls(lesser(item(tile, k), samples - 1));
  }
}
