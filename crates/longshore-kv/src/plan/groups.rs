//! Cutting a load into groups of layers, each of which the model can wait for.

use std::ops::Range;

use super::{CopyCosts, Geometry, MIB, Request};
use crate::describe::{BANDS, Code, even_parts};

/// Even parts of all layers, which a page-major pool keeps as runs: eighths, or fewer if those would be small.
/// A load that is over in well under a millisecond is one group, and so travels as whole slots.
pub(super) fn for_copy_engine(geometry: &Geometry, costs: CopyCosts, request: Request<'_>) -> Vec<Range<usize>> {
    let (layers, count) = (request.layers, request.count as u64);
    if !request.layer_by_layer {
        return layers.to_vec();
    }
    let bytes = geometry.row_bytes(&(0..geometry.layer_bytes.len())).saturating_mul(count);
    let mut parts = if bytes < 32 * MIB { 1 } else { BANDS.min(1 << (bytes / (8 * MIB)).ilog2()) };
    if geometry.has_code(|code| matches!(code, Code::Exact(_) | Code::Lossy(_))) {
        // Its pages are small, and each part of one is a copy.
        let page_slots = geometry.by_page.as_ref().map_or(1, |view| view.unit_slots as u64);
        let page_bytes = geometry.link_bytes(&(0..geometry.pairs.len())).saturating_mul(page_slots);
        parts = parts.min(1 << (page_bytes / costs.plain).max(1).ilog2());
    }
    let parts = even_parts(&geometry.layer_bytes, parts);
    let within = |asked: &Range<usize>, part: &Range<usize>| asked.start.max(part.start)..asked.end.min(part.end);
    let groups = layers.iter().flat_map(|asked| parts.iter().map(move |part| within(asked, part)));
    groups.filter(|group| !group.is_empty()).collect()
}

/// A group is a launch. The first is about a tenth of the load, so that the model starts early. Later ones
/// grow, up to the size at which the pause between launches no longer shows and a slot's bytes make a long
/// read. A coded slot is read in several places, and so needs more.
pub(super) fn for_kernel(geometry: &Geometry, request: Request<'_>) -> Vec<Range<usize>> {
    let (layers, count) = (request.layers, request.count as u64);
    if !request.layer_by_layer {
        return layers.to_vec();
    }
    let bytes = |layer: usize| geometry.layer_bytes[layer].saturating_mul(count);
    let mut left = layers.iter().cloned().flatten().map(bytes).fold(0, u64::saturating_add);
    let largest = (64 * MIB).max(count.saturating_mul(if geometry.has_code(|code| code != Code::Plain) {
        32 << 10
    } else {
        4 << 10
    }));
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
