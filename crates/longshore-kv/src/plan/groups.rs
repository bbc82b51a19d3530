//! Cutting a load into groups of layers, each of which the model can wait for.

use std::ops::Range;

use super::{Geometry, MIB};

/// A group is a launch. The first is about a tenth of the load, so that the model starts early. Later ones
/// grow, up to the size at which the pause between launches no longer shows and a slot's bytes make a long
/// read. A coded slot is read in several places, and so needs more.
pub(super) fn for_kernel(geometry: &Geometry, layers: &[Range<usize>], count: u64) -> Vec<Range<usize>> {
    let bytes = |layer: usize| geometry.layer_bytes[layer].saturating_mul(count);
    let mut left = layers.iter().cloned().flatten().map(bytes).fold(0, u64::saturating_add);
    let largest = (64 * MIB).max(count.saturating_mul(if geometry.is_coded { 32 << 10 } else { 4 << 10 }));
    let mut budget = (left / 10).clamp(4 * MIB, largest);
    let mut groups = Vec::new();
    for range in layers {
        let (mut start, mut filled) = (range.start, 0u64);
        for layer in range.clone() {
            // A small remainder is not worth a launch of its own.
            if filled > 0 && filled.saturating_add(bytes(layer)) > budget && left > budget / 2 {
                groups.push(start..layer);
                (start, filled, budget) = (layer, 0, largest.min(budget.saturating_mul(4)));
            }
            (filled, left) = (filled.saturating_add(bytes(layer)), left.saturating_sub(bytes(layer)));
        }
        groups.push(start..range.end);
    }
    groups
}

#[cfg(test)]
#[allow(clippy::single_range_in_vec_init)]
mod tests {
    use super::*;
    use crate::describe::Direction;

    fn layers_of(count: usize, bytes: u64) -> Geometry {
        Geometry::new(Direction::Inward, vec![bytes; count], Vec::new(), false)
    }

    #[test]
    fn a_small_load_is_a_launch_or_two() {
        assert_eq!(for_kernel(&layers_of(80, 512), &[0..80], 64), [0..80]);
        assert_eq!(for_kernel(&layers_of(32, 4096), &[0..32], 64).len(), 2);
    }

    #[test]
    fn a_bulk_load_starts_with_a_tenth_at_most() {
        for (layers, row_bytes) in [(32, 4096), (80, 512), (36, 256), (61, 656)] {
            let groups = for_kernel(&layers_of(layers, row_bytes), &[0..layers], 8192);
            assert!(groups[0].len() * 10 <= layers, "{groups:?}");
            assert!(groups.into_iter().flatten().eq(0..layers));
        }
    }

    #[test]
    fn groups_never_span_layers_that_were_not_asked_for() {
        assert_eq!(for_kernel(&layers_of(6, 8), &[1..3, 5..6], 1), [1..3, 5..6]);
    }
}
