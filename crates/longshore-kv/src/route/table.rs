//! A route's strands, as its kernels and the CPU read them.

use std::ops::Range;
use std::sync::Arc;

use longshore_runtime::internal::pieces;
use longshore_runtime::{Buffer, Device, Result};

use crate::codec::{Coder, Shift, Variant};
use crate::describe::{Direction, Sides, Strand};

/// A strand in bytes, with what it came from.
pub(super) struct Member<'a> {
    pub pair: usize,
    pub strand: Strand,
    pub coder: &'a Arc<dyn Coder>,
    pub buffers: &'a Sides<Buffer>,
}

pub(crate) struct Table {
    /// Empty unless the GPU sees some buffer in pieces that lie apart. Then the strands hold host
    /// addresses, and the kernel translates each one.
    pub shifts: Vec<Shift>,
    pub classes: Vec<Class>,
}

/// The strands of one code and unit. Each class has launches of its own, so that one odd buffer does
/// not slow the rest.
pub(crate) struct Class {
    pub coder: Arc<dyn Coder>,
    pub variant: Variant,
    /// Whether a host slot holds many strands side by side.
    pub interleaved: bool,
    pub strands: Vec<Strand>,
    /// The pair of each strand, ascending.
    pairs: Vec<usize>,
    /// Of its first strand, in the table's bytes.
    offset: usize,
}

impl Class {
    /// The strands of these pairs, and where they start in the table's bytes.
    pub fn strands_of(&self, pairs: &Range<usize>) -> (&[Strand], usize) {
        let first_from = |edge: usize| self.pairs.partition_point(|&pair| pair < edge);
        let own = first_from(pairs.start)..first_from(pairs.end);
        (&self.strands[own.clone()], self.offset + own.start * size_of::<Strand>())
    }
}

impl Table {
    pub(super) fn new(device: Device, mut members: Vec<Member<'_>>, direction: Direction) -> Result<Self> {
        let shifts = move_to_device_addresses(device, &mut members)?;
        // No unit may straddle two pieces.
        let seams = shifts.iter().fold(0, |bits, shift| bits | shift.from | shift.by);
        let mut classes: Vec<Class> = Vec::new();
        for Member { pair, strand, coder, .. } in members {
            let unit =
                coder.unit(strand.dst.alignment_bits() | strand.src.alignment_bits() | strand.segment_columns | seams);
            let fits = |class: &Class| (class.variant.code, class.variant.unit) == (coder.code(), unit);
            let number = classes.iter().position(fits).unwrap_or_else(|| {
                let variant = Variant { code: coder.code(), unit, general: !shifts.is_empty(), staged: None };
                let (coder, strands, pairs) = (coder.clone(), Vec::new(), Vec::new());
                classes.push(Class { coder, variant, interleaved: false, strands, pairs, offset: 0 });
                classes.len() - 1
            });
            let class = &mut classes[number];
            class.variant.general |= strand.dst.page_slots | strand.src.page_slots != 0;
            class.pairs.push(pair);
            class.strands.push(Strand {
                first_column: class.strands.last().map_or(0, |last| last.first_column + last.columns),
                columns: strand.columns / unit,
                segment_columns: strand.segment_columns / unit,
                ..strand
            });
        }

        let mut offset = size_of_val(&shifts[..]);
        for class in &mut classes {
            let (first, unit) = (class.strands[0], class.variant.unit);
            let host_stride = (direction.host(first.places()).slot_stride as i64).unsigned_abs();
            class.interleaved = class.strands.len() > 1 && host_stride / 2 >= first.columns * unit;
            (class.offset, offset) = (offset, offset + size_of_val(&class.strands[..]));
        }
        Ok(Self { shifts, classes })
    }

    /// The shifts, and then each class's strands.
    pub fn bytes(&self) -> Vec<u8> {
        let strands = self.classes.iter().map(|class| bytemuck::cast_slice(&class.strands));
        Vec::from_iter(std::iter::once(bytemuck::cast_slice::<_, u8>(&self.shifts)).chain(strands)).concat()
    }
}

/// Gives the strands the device's addresses, and returns no shifts. But if some buffer needs more than one shift,
/// all strands keep the host's addresses, and it returns the shifts of all their pieces.
fn move_to_device_addresses(device: Device, members: &mut [Member<'_>]) -> Result<Vec<Shift>> {
    let shifts_of = |buffer: &Buffer| -> Result<Vec<Shift>> {
        let pieces = pieces(buffer, device)?.into_iter();
        let mut shifts: Vec<_> = pieces
            .map(|piece| Shift { from: piece.address, by: piece.device_address.wrapping_sub(piece.address) })
            .collect();
        shifts.dedup_by_key(|shift| shift.by);
        Ok(shifts)
    };
    let each: Vec<_> =
        members.iter().map(|member| member.buffers.as_ref().try_map(shifts_of)).collect::<Result<_>>()?;
    if each.iter().all(|own| own.dst.len() == 1 && own.src.len() == 1) {
        for (Member { strand, .. }, own) in members.iter_mut().zip(each) {
            strand.dst.base = strand.dst.base.wrapping_add(own.dst[0].by);
            strand.src.base = strand.src.base.wrapping_add(own.src[0].by);
        }
        return Ok(Vec::new());
    }
    let mut shifts: Vec<_> = each.into_iter().flat_map(Sides::both).flatten().collect();
    shifts.sort_unstable();
    shifts.dedup_by_key(|shift| shift.by);
    // The lowest address is no seam.
    shifts[0].from = 0;
    Ok(shifts)
}
