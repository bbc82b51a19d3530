//! The lossy codes: values in 8, 5 or 4 bits. `docs/codes.md` describes the format.
//!
//! A tile of values is mixed by a Hadamard matrix, which spreads its few large values over all of them. The mixed
//! values are then nearly Gaussian whatever the model, so one scale and one fixed set of levels serve every tile.

mod cpu;
mod gpu;
mod hadamard;
mod tile;

use std::sync::Arc;

use longshore_runtime::{Device, Result};

use super::exporter::Strips;
use super::parts::Parts;
use super::{Coder, Coders, Exporter, Launch, Variant};
use crate::describe::{Code, Rows, Sides, Strand, Strip, Tiling};
use crate::error::TransferError;

/// A tile's extras are the fifth bit of each code, if they have one, and the scale.
impl Tiling {
    pub(super) fn raw_bytes(self) -> usize {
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
        let (raw_bytes, bytes) = (self.raw_bytes(), self.widths(self.raw_bytes()));
        let coder = |saves| Arc::new(Lossy { tiling: self, parts: Parts { raw_bytes, bytes, to_extras, saves } });
        Coders { saver: coder(true), loader: coder(false), gauge: None }
    }
}

/// Encodes or decodes.
struct Lossy {
    tiling: Tiling,
    parts: Parts,
}

impl Coder for Lossy {
    fn code(&self) -> Code {
        Code::Lossy(self.tiling)
    }

    fn strands(&self, rows: Sides<&Rows>, name: &str) -> Result<Vec<Strand>, TransferError> {
        self.parts.strands(rows, name)
    }

    fn unit(&self, _: u64) -> u64 {
        self.tiling.raw_bytes() as u64
    }

    fn link_bytes(&self, bytes: u64) -> u64 {
        self.parts.link_bytes(bytes)
    }

    fn strips(&self, rows: &Rows, buffer: usize, _: u64) -> Option<Vec<Strip>> {
        self.parts.strips(rows, buffer).map(Vec::from)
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
