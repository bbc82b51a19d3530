//! A route's strands as the kernel reads them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use longshore_runtime::internal::pieces;
use longshore_runtime::{Device, Result};

use super::kernel::{Variant, Work};
use super::planes::{Planes, Seat};
use crate::packing::Format;
use crate::plan::Direction;
use crate::route::Leg;
use crate::strand::{Place, Strand};

/// The kernel's `Strand`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    first_column: u64,
    columns: u64,
    segment_columns: u64,
    dst: Place,
    src: Place,
    seat: [u64; 3],
}

/// The kernel's `Piece`: an address, and how far the GPU's view is shifted from there on.
type Shift = [u64; 2];

/// The strands that take the same work. Each class has launches of its own, so that one odd buffer
/// does not slow the rest.
pub(super) struct Class {
    pub work: Work,
    /// For packed strands: where the GPU finds the first record, and their format.
    pub packed: Option<(u64, Format)>,
    general: bool,
    /// Whether a host slot holds many strands side by side.
    pub interleaved: bool,
    /// Of its first entry, in the table.
    offset: usize,
    /// The layer of each strand, ascending.
    layers: Vec<usize>,
    /// The first column of each strand, and then the end of the last.
    columns: Vec<u64>,
}

/// Some of a class's strands.
pub(super) struct Span {
    /// Of the first entry, in the table.
    pub offset: usize,
    pub strands: usize,
    pub columns: Range<u64>,
}

impl Class {
    pub fn variant(&self, staged: bool) -> Variant {
        Variant { work: self.work, general: self.general, staged }
    }

    pub fn span(&self, layers: &Range<usize>) -> Span {
        let [first, end] = [layers.start, layers.end].map(|edge| self.layers.partition_point(|&layer| layer < edge));
        let offset = self.offset + first * size_of::<Entry>();
        Span { offset, strands: end - first, columns: self.columns[first]..self.columns[end] }
    }
}

/// The shifts, and then each class's entries.
pub(super) struct Table {
    bytes: Vec<u8>,
    classes: Vec<Class>,
    /// 0 unless the GPU sees some buffer in pieces that lie apart. Then the entries hold host
    /// addresses, and the kernel translates each one.
    pub shifts: usize,
}

impl Table {
    pub fn new(device: Device, legs: &[Leg], direction: Direction, planes: Option<&Planes>) -> Result<Self> {
        let (strands, shifts) = as_seen_by(device, legs)?;
        let seat = |n: usize| planes.map_or(Seat::default(), |planes| planes.seats[n]);
        // No unit may straddle two pieces.
        let seams = shifts.iter().fold(0, |bits, [address, shift]| bits | address | shift);
        let work_of = |n: usize| {
            if let Some(packing) = legs[n].packing {
                return if packing.is_save { Work::Pack } else { Work::Unpack };
            }
            let (Strand { dst, src, segment_bytes, .. }, seat) = (strands[n], seat(n));
            let bits =
                dst.alignment_bits() | src.alignment_bits() | segment_bytes | seat.plane_width | seat.plane_offset;
            Work::Copy(1 << (bits | seams | 16).trailing_zeros())
        };

        let mut table =
            Self { bytes: bytemuck::cast_slice(&shifts).to_vec(), classes: Vec::new(), shifts: shifts.len() };
        for work in [Work::Pack, Work::Unpack].into_iter().chain([16, 8, 4, 2, 1].map(Work::Copy)) {
            let members: Vec<usize> = (0..legs.len()).filter(|&n| work_of(n) == work).collect();
            let Some(first) = members.first().map(|&n| strands[n]) else { continue };
            let host = if direction == Direction::Outward { first.dst } else { first.src };
            let mut class = Class {
                work,
                packed: legs[members[0]]
                    .packing
                    .map(|packing| (if packing.is_save { first.dst } else { first.src }.base, packing.share.format)),
                general: !shifts.is_empty()
                    || members.iter().any(|&n| strands[n].dst.page_slots | strands[n].src.page_slots != 0),
                interleaved: members.len() > 1 && (host.slot_stride as i64).unsigned_abs() / 2 >= first.row_bytes(),
                offset: table.bytes.len(),
                layers: members.iter().map(|&n| legs[n].layer).collect(),
                columns: vec![0],
            };
            let mut first_column = 0;
            for n in members {
                let (strand, Seat { plane_start, plane_width, plane_offset }) = (strands[n], seat(n));
                let entry = Entry {
                    first_column,
                    columns: strand.row_bytes() / work.unit(),
                    segment_columns: strand.segment_bytes / work.unit(),
                    dst: strand.dst,
                    src: strand.src,
                    seat: [plane_start, plane_width, plane_offset],
                };
                table.bytes.extend_from_slice(bytemuck::bytes_of(&entry));
                first_column += entry.columns;
                class.columns.push(first_column);
            }
            table.classes.push(class);
        }
        Ok(table)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn is_packed(&self) -> bool {
        self.classes.iter().any(|class| class.packed.is_some())
    }

    pub fn classes(&self) -> &[Class] {
        &self.classes
    }
}

/// The strands at the GPU's addresses; or, where one shift does not serve a whole buffer, unchanged
/// and with the shifts of all their pieces.
fn as_seen_by(device: Device, legs: &[Leg]) -> Result<(Vec<Strand>, Vec<Shift>)> {
    let (mut moved, mut shifts, mut apart) = (Vec::new(), Vec::new(), false);
    for leg in legs {
        let mut strand = leg.strand;
        for (place, buffer) in [&mut strand.dst, &mut strand.src].into_iter().zip(&leg.buffers) {
            let mut pieces: Vec<Shift> = (pieces(buffer, device)?.iter())
                .map(|piece| [piece.address, piece.device_address.wrapping_sub(piece.address)])
                .collect();
            pieces.dedup_by_key(|[_, shift]| *shift);
            place.base = place.base.wrapping_add(pieces[0][1]);
            apart |= pieces.len() > 1;
            shifts.extend(pieces);
        }
        moved.push(strand);
    }
    if !apart {
        return Ok((moved, Vec::new()));
    }
    shifts.sort_unstable();
    shifts.dedup_by_key(|[_, shift]| *shift);
    // The lowest address is no seam.
    shifts[0][0] = 0;
    Ok((legs.iter().map(|leg| leg.strand).collect(), shifts))
}
