//! An engine's cache as a pool moves it: without the buffers that have no rows, and with each of the others once.
//!
//! Layers may share a buffer, as they do an indexer's. It becomes a *part* of its own, just before the first layer
//! that has it, and each layer's other buffers are one part. Formats and routes see each part as a layer.
//!
//! A layer that has nothing of its own shares nothing: its buffers may be a scratch space that holds each layer in turn.

use std::collections::HashMap;
use std::ops::Range;

use longshore_runtime::{Device, Error, Result};

use crate::codec;
use crate::describe::{Rows, Sides};
use crate::error::TransferError;
use crate::route::Pair;

/// A buffer, by its layer and its number there.
pub(super) type Position = (usize, usize);

pub(super) struct Cache<'a> {
    layers: Vec<&'a [Rows]>,
    parts: Vec<Vec<Position>>,
    /// For each buffer that has rows, the first that has the same ones.
    originals: HashMap<Position, Position>,
}

/// For each layer, the parts that it needs. Its own comes last, here and in a load.
pub(super) struct Needs(Vec<Vec<usize>>);

impl<'a> Cache<'a> {
    /// Where the caller gives `host_layers`, two buffers are the same only if they are the same there too.
    pub fn new(layers: &'a [impl AsRef<[Rows]>], host_layers: Option<&[Vec<Rows>]>) -> Result<(Self, Needs)> {
        let layers: Vec<_> = layers.iter().map(AsRef::as_ref).collect();
        if host_layers.is_some_and(|host| !layers.iter().map(|layer| layer.len()).eq(host.iter().map(Vec::len))) {
            return Err(Error::invalid("host_layers", "it does not have one set of rows for each buffer of layers"));
        }
        let has_slots = layers.iter().copied().flatten().any(|rows| rows.slots() > 0);
        let kept = |layer: usize| {
            let own = layers[layer];
            (0..own.len()).filter(move |&n| own[n].slots() > 0 || !has_slots).map(move |n| (layer, n))
        };

        let (mut firsts, mut originals, mut shared) = (HashMap::new(), HashMap::new(), HashMap::new());
        for layer in 0..layers.len() {
            let first_with_rows_of = |(layer, n): Position| {
                let on_host = host_layers.map(|host| host[layer][n].identity());
                layers[layer][n].identity().map(|rows| *firsts.entry((rows, on_host)).or_insert((layer, n)))
            };
            let found: Vec<_> = kept(layer).map(first_with_rows_of).collect();
            let may_share = host_layers.is_some() || found.iter().flatten().any(|first| first.0 == layer);
            for (position, first) in kept(layer).zip(found) {
                let original = first.filter(|_| may_share).unwrap_or(position);
                originals.insert(position, original);
                shared.extend((original.0 != layer).then_some((original, None)));
            }
        }

        let (mut parts, mut needs) = (Vec::new(), Vec::new());
        for layer in 0..layers.len() {
            let (mut own, mut needed) = (Vec::new(), Vec::new());
            for position in kept(layer) {
                match shared.get_mut(&originals[&position]) {
                    Some(part) => needed.push(*part.get_or_insert_with(|| {
                        parts.push(vec![position]);
                        parts.len() - 1
                    })),
                    None => own.extend((originals[&position] == position).then_some(position)),
                }
            }
            needed.push(parts.len());
            parts.push(own);
            needs.push(needed);
        }
        Ok((Self { layers, parts, originals }, Needs(needs)))
    }

    pub fn parts(&self) -> Vec<Vec<Rows>> {
        self.parts.iter().map(|part| part.iter().map(|&(layer, n)| self.layers[layer][n].clone()).collect()).collect()
    }

    /// Each buffer that is moved, after the number of its part.
    pub fn buffers(&self) -> impl Iterator<Item = (usize, Position, &'a Rows)> {
        let of_part = move |(part, own): (usize, &Vec<Position>)| {
            own.clone().into_iter().map(move |(layer, n)| (part, (layer, n), &self.layers[layer][n]))
        };
        self.parts.iter().enumerate().flat_map(of_part)
    }

    /// What errors call it.
    pub fn name(&self, (layer, n): Position) -> String {
        if self.layers[layer].len() == 1 { format!("layers[{layer}]") } else { format!("layers[{layer}][{n}]") }
    }

    /// Gives the layers' shape to `moved`, which has rows for each of [`Self::buffers`].
    pub fn spread(&self, moved: Vec<Rows>) -> Vec<Vec<Rows>> {
        let moved_at: HashMap<_, _> = self.buffers().map(|(_, position, _)| position).zip(&moved).collect();
        let of = |(layer, n): Position| match self.originals.get(&(layer, n)) {
            Some(original) => moved_at[original].clone(),
            None => moved[0].none_of(self.layers[layer][n].row_bytes()),
        };
        self.layers.iter().enumerate().map(|(layer, own)| (0..own.len()).map(|n| of((layer, n))).collect()).collect()
    }

    /// What can be refused before seconds are spent on pinning.
    pub fn check(&self, device: Device) -> Result<()> {
        let Some((_, first_position, first)) = self.buffers().min_by_key(|&(_, position, _)| position) else {
            return Err(Error::invalid("layers", "there are no buffers"));
        };
        for (layer, position, rows) in self.buffers() {
            let name = self.name(position);
            if rows.slots() != first.slots() {
                let (own, theirs, first) = (rows.slots(), first.slots(), self.name(first_position));
                let cause = format!("it has {own} slots, but {first} has {theirs}; the first axis is the slot");
                return Err(Error::invalid(name, cause));
            }
            let names = Sides { dst: name.clone(), src: name };
            Pair { layer, rows: Sides { dst: rows, src: rows }, names, coder: codec::plain() }.strands(device)?;
        }
        Ok(())
    }
}

impl Needs {
    pub fn parts(&self) -> usize {
        self.0.last().map_or(0, |last| own(last) + 1)
    }

    /// The parts of these layers, as ascending ranges.
    pub fn parts_of(&self, layers: impl IntoIterator<Item = usize>) -> Result<Vec<Range<usize>>> {
        let mut chosen = vec![false; self.parts()];
        for layer in layers {
            let needed = self.0.get(layer).ok_or(TransferError::NoSuchLayer { layer, layers: self.0.len() })?;
            needed.iter().for_each(|&part| chosen[part] = true);
        }
        let mut ranges: Vec<Range<usize>> = Vec::new();
        for part in (0..chosen.len()).filter(|&part| chosen[part]) {
            match ranges.last_mut() {
                Some(range) if range.end == part => range.end += 1,
                _ => ranges.push(part..part + 1),
            }
        }
        Ok(ranges)
    }

    /// The layers that are whole once these parts have followed the earlier ones.
    pub fn completed_by(&self, parts: &Range<usize>) -> Range<usize> {
        let first_from = |part: usize| self.0.partition_point(|needed| own(needed) < part);
        first_from(parts.start)..first_from(parts.end)
    }
}

fn own(needed: &[usize]) -> usize {
    needed[needed.len() - 1]
}
