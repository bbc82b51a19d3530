//! The lossy codes: values in 8, 5 or 4 bits. `docs/codes.md` describes the format.
//!
//! A tile of values is mixed by a Hadamard matrix, which spreads its few large values over all of them. The mixed
//! values are then nearly Gaussian whatever the model, so one scale and one fixed set of levels serve every tile.

mod cpu;
mod gpu;
mod hadamard;
mod spans;
mod tile;

use std::sync::Arc;

use longshore_runtime::{Device, Result};
pub(super) use spans::spans;

use super::exporter::Strips;
use super::{Coder, Coders, Exporter, Launch, Variant};
use crate::describe::{Code, Place, Rows, Sides, Strand, Strip, Tiling, strands};
use crate::error::TransferError;

/// A tile is kept in two parts, so that its codes stay aligned. Its *extras* are the rest: the fifth bit of each code,
/// if they have one, and the scale.
impl Tiling {
    fn raw_bytes(self) -> usize {
        self.values * self.float.bytes
    }

    fn code_bytes(self) -> usize {
        if self.bits == 8 { self.values } else { self.values / 2 }
    }

    fn extra_bytes(self) -> usize {
        self.values * (self.bits % 4) / 8 + size_of::<u16>()
    }

    /// The bytes of the codes and of the extras that stand for `bytes` of values.
    pub(crate) fn widths(self, bytes: usize) -> [usize; 2] {
        [self.code_bytes(), self.extra_bytes()].map(|part| bytes / self.raw_bytes() * part)
    }

    /// For a span whose extras start `to_extras` after its codes, in each page.
    pub(crate) fn coders(self, to_extras: isize) -> Coders {
        let coder = |encodes| Arc::new(Lossy { tiling: self, to_extras, encodes });
        Coders { saver: coder(true), loader: coder(false) }
    }
}

/// Encodes or decodes. The pool's rows are the codes, and its strands take the extras for a second segment.
struct Lossy {
    tiling: Tiling,
    to_extras: isize,
    encodes: bool,
}

impl Lossy {
    /// What `sides` has for the pool, and for the cache.
    fn pool_and_cache<T>(&self, sides: Sides<T>) -> (T, T) {
        if self.encodes { (sides.dst, sides.src) } else { (sides.src, sides.dst) }
    }

    /// Where the extras of rows of `tiles` lie, given where their codes do.
    fn extras(&self, codes: Place, tiles: u64) -> Place {
        let in_page = tiles * self.tiling.extra_bytes() as u64;
        let slot_stride = if codes.page_slots > 0 { in_page } else { codes.slot_stride };
        Place { base: codes.base.wrapping_add(codes.segment_stride), slot_stride, segment_stride: 0, ..codes }
    }
}

impl Coder for Lossy {
    fn code(&self) -> Code {
        Code::Lossy(self.tiling)
    }

    fn strands(&self, rows: Sides<&Rows>, name: &str) -> Result<Vec<Strand>, TransferError> {
        let (pool, cache) = self.pool_and_cache(rows);
        let (own, pool) = (strands(Sides { dst: cache, src: cache }, name)?[0], Place::new(pool, self.to_extras));
        Ok(vec![if self.encodes { Strand { dst: pool, ..own } } else { Strand { src: pool, ..own } }])
    }

    fn unit(&self, _: u64) -> u64 {
        self.tiling.raw_bytes() as u64
    }

    fn link_bytes(&self, bytes: u64) -> u64 {
        self.tiling.widths(bytes as usize).iter().sum::<usize>() as u64
    }

    fn strips(&self, rows: &Rows, buffer: usize, _: u64) -> Option<Vec<Strip>> {
        let (codes, tiles) = (Strip::of(rows, buffer)?, (rows.row_bytes() / self.tiling.code_bytes()) as u64);
        let place = self.extras(Place::new(rows, self.to_extras), tiles);
        Some(vec![codes, Strip { place, width: tiles * self.tiling.extra_bytes() as u64, ..codes }])
    }

    fn exporter(&self, rows: &Rows, before: u64) -> Box<dyn Exporter> {
        Box::new(Strips(self.strips(rows, 0, before).expect("a pool keeps a row's codes in one run")))
    }

    unsafe fn move_row(&self, strand: &Strand, _: u64, slots: Sides<u64>) -> u64 {
        // SAFETY: the caller's conditions are the same, and a pool gives this coder only the spans that it chose.
        unsafe { cpu::move_row(self, strand, slots) };
        0
    }

    fn load_kernels(&self, device: Device, variant: Variant) -> Result<()> {
        gpu::program(self).load(device, variant).map(drop)
    }

    unsafe fn launch(&self, launch: Launch<'_>) -> Result<()> {
        // SAFETY: as above.
        unsafe { gpu::launch(self, launch) }
    }
}
