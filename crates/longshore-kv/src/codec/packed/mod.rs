//! The packed code: bf16 in 12 bits a value, without loss. `docs/packing.md` describes the format.

mod cpu;
mod export;
mod gpu;
mod tile;

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use longshore_runtime::{Device, Result};

use super::{Coder, Coders, Exporter, Launch, Variant};
use crate::describe::{Code, Place, Rows, Sides, Strand, Strip, strands};

/// The raw bytes of the 64 values that share a floor.
const TILE_BYTES: u64 = 128;
/// A tile's bytes in each part. Only a wide tile uses its overflow.
const PART_BYTES: Parts<u64> = Parts { mantissas: 64, nibbles: 32, floors: 1, overflow: 32 };

/// Something that each part of a tile has.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Parts<T = Part> {
    mantissas: T,
    nibbles: T,
    floors: T,
    overflow: T,
}

// SAFETY: four fields of one type leave no padding.
unsafe impl<T: Pod> Pod for Parts<T> {}

/// Where one part of tile 0 lies in the first slot, and how much further it lies in each next one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Part {
    base: u64,
    pitch: u64,
}

impl<T: Copy> Parts<T> {
    /// In the order of a pair's strips.
    fn list(self) -> [T; 4] {
        [self.mantissas, self.nibbles, self.floors, self.overflow]
    }

    fn from_list([mantissas, nibbles, floors, overflow]: [T; 4]) -> Self {
        Self { mantissas, nibbles, floors, overflow }
    }
}

/// Packs or unpacks. The pool's side of its strands says only where the first record lies.
struct Packed {
    /// From the start of the first record.
    parts: Parts,
    packs: bool,
}

/// Why `rows` cannot be packed, if they cannot. They must be bf16 in whole, aligned tiles, and make one strand.
pub(super) fn objection(rows: &Rows) -> Option<String> {
    let bytes = rows.row_bytes() as u64;
    if !rows.is_bf16 {
        return Some(
            rows.dtype().map_or("is not said to hold bf16".into(), |dtype| format!("holds {dtype}, not bfloat16")),
        );
    }
    if bytes == 0 || !bytes.is_multiple_of(TILE_BYTES) {
        return Some(format!("has rows of {bytes} bytes, which is no multiple of {TILE_BYTES}"));
    }
    match strands(Sides { dst: rows, src: rows }, "").as_deref() {
        Ok([Strand { segment_columns: run, .. }]) if !run.is_multiple_of(TILE_BYTES) => {
            Some(format!("has rows in runs of {run} bytes, which is no multiple of {TILE_BYTES}"))
        }
        Ok([strand]) if strand.src.alignment_bits().is_multiple_of(16) => None,
        Ok([_]) => Some("has rows that are not aligned to 16 bytes".into()),
        _ => Some("has rows with more than one stride".into()),
    }
}

/// The part of a pool that holds all of its packed buffers: a record for each slot, and then an overflow for each.
pub(crate) struct Region {
    pub bytes: usize,
    pub record_bytes: usize,
    pub coders: Coders,
}

impl Region {
    /// For slots with `bytes` of rows. `None` if it would be larger than any memory.
    pub fn new(bytes: usize, slots: usize) -> Option<Self> {
        let (tiles, slots) = (bytes as u64 / TILE_BYTES, slots as u64);
        // Each part starts on a line of the link, unless the slot is too small to afford that.
        let aligned = |part: u64| (tiles * part).next_multiple_of(if bytes >= 4096 { 128 } else { 64 });
        let [mantissas, nibbles, floors, overflow] = PART_BYTES.list().map(aligned);
        let record = mantissas + nibbles + floors;
        let in_record = |base| Part { base, pitch: record };
        let parts = Parts {
            mantissas: in_record(0),
            nibbles: in_record(mantissas),
            floors: in_record(mantissas + nibbles),
            overflow: Part { base: record.checked_mul(slots)?, pitch: overflow },
        };
        let coder = |packs| Arc::new(Packed { parts, packs });
        Some(Self {
            bytes: record.checked_add(overflow)?.checked_mul(slots)? as usize,
            record_bytes: record as usize,
            coders: Coders { saver: coder(true), loader: coder(false), gauge: None },
        })
    }
}

impl Packed {
    /// What `sides` has for the pool, and for the cache.
    fn pool_and_cache<T>(&self, sides: Sides<T>) -> (T, T) {
        if self.packs { (sides.dst, sides.src) } else { (sides.src, sides.dst) }
    }

    fn parts_from(&self, first_record: u64) -> Parts {
        Parts::from_list(self.parts.list().map(|part| Part { base: first_record + part.base, ..part }))
    }
}

impl Coder for Packed {
    fn code(&self) -> Code {
        Code::Packed
    }

    fn unit(&self, _: u64) -> u64 {
        TILE_BYTES
    }

    fn link_bytes(&self, bytes: u64) -> u64 {
        bytes / TILE_BYTES * (PART_BYTES.mantissas + PART_BYTES.nibbles + PART_BYTES.floors)
    }

    fn strips(&self, rows: &Rows, buffer: usize, before: u64) -> Option<Vec<Strip>> {
        let (first_tile, tiles) = (before / TILE_BYTES, rows.row_bytes() as u64 / TILE_BYTES);
        let parts = self.parts_from(rows.buffer().address() + rows.offset() as u64);
        let is_copied = Parts { mantissas: true, nibbles: true, floors: true, overflow: false };
        let strip = |n: usize| {
            let (Part { base, pitch }, bytes) = (parts.list()[n], PART_BYTES.list()[n]);
            let place = Place { base: base + first_tile * bytes, slot_stride: pitch, ..Place::zeroed() };
            Strip { buffer, place, width: tiles * bytes, is_copied: is_copied.list()[n] }
        };
        Some((0..4).map(strip).collect())
    }

    fn exporter(&self, rows: &Rows, before: u64) -> Box<dyn Exporter> {
        let strips = self.strips(rows, 0, before).and_then(|strips| strips.try_into().ok());
        Box::new(Parts::<Strip>::from_list(strips.expect("each part is a strip")))
    }

    unsafe fn move_row(&self, strand: &Strand, _: u64, slots: Sides<u64>) -> u64 {
        // SAFETY: the caller's conditions are the same, and a pool gives this coder only rows that it takes.
        unsafe { cpu::move_row(self, strand, slots) * PART_BYTES.overflow }
    }

    fn load_kernels(&self, device: Device, variant: Variant) -> Result<()> {
        gpu::load_kernels(self, device, variant)
    }

    unsafe fn launch(&self, launch: Launch<'_>) -> Result<()> {
        // SAFETY: as above.
        unsafe { gpu::launch(self, launch) }
    }
}
