//! The exact code: bf16 in 11.25 bits a value, without loss. `docs/codes.md` describes the format.
//!
//! A value's sign and mantissa are kept as they are, and its exponent as digits of 2 bits, fewer for those near its
//! tile's mean. Each value's first digit has a place of its own. The later ones of a *cell* of tiles make a *stream*,
//! which nearly always fits the cell's extras, and otherwise goes on in blocks of the pool's reserve.

mod bits;
mod cell;
mod cpu;
mod export;
mod gpu;
mod reserve;
mod stock;
mod turn;

use std::sync::{Arc, OnceLock};

use longshore_runtime::{Device, Result};
pub(crate) use reserve::{Annex, Reserve, ReserveSize};
pub(crate) use stock::Admission;

use super::parts::Parts;
use super::{Coder, Coders, Exporter, Launch, Variant};
use crate::describe::{Cell, Code, Rows, Sides, Strand, Strip};
use crate::error::TransferError;

pub(super) const TILE_BYTES: usize = 128;

/// A byte of sign and mantissa for each value, and its first digit.
const TILE_CODE_BYTES: usize = 80;
const TILE_EXTRA_BYTES: usize = 10;

const LEVELS: usize = 4;

/// What a wide tile has in the stream, and so the most that any has: the rest of each exponent.
const WIDE_BITS: usize = 64 * 2 * (LEVELS - 1);

const BLOCK_BYTES: usize = 64;
const NAME_BYTES: usize = size_of::<u32>();

/// A cell has a block for each of its headers with this bit.
const HAS_BLOCK: u8 = 128;

impl Cell {
    fn code_bytes(self) -> usize {
        self.tiles * TILE_CODE_BYTES
    }

    fn extra_bytes(self) -> usize {
        (self.tiles * TILE_EXTRA_BYTES).next_multiple_of(NAME_BYTES)
    }

    /// For a stream of `len` bytes. Each block's name takes some of the extras.
    fn blocks_for(self, len: usize) -> usize {
        len.saturating_sub(self.extra_bytes()).div_ceil(BLOCK_BYTES - NAME_BYTES)
    }

    fn most_blocks(self) -> usize {
        self.blocks_for(self.tiles * (1 + WIDE_BITS / 8))
    }

    fn marked_blocks(self, extras: &[u8]) -> usize {
        extras[..self.tiles].iter().filter(|&header| header & HAS_BLOCK != 0).count().min(self.most_blocks())
    }

    /// In the extras.
    fn name_at(self, nth_block: usize) -> usize {
        self.extra_bytes() - (nth_block + 1) * NAME_BYTES
    }

    /// How many stand for `bytes` of values.
    fn count_in(self, bytes: usize) -> usize {
        bytes / (self.tiles * TILE_BYTES)
    }

    /// The bytes of the codes and of the extras that stand for `bytes` of values.
    pub(crate) fn widths(self, bytes: usize) -> [usize; 2] {
        [self.code_bytes(), self.extra_bytes()].map(|part| self.count_in(bytes) * part)
    }

    /// The most that they can take of the reserve.
    pub(crate) fn most_reserve_bytes(self, bytes: usize) -> usize {
        self.count_in(bytes) * self.most_blocks() * BLOCK_BYTES
    }

    /// For a span whose extras start `to_extras` after its codes, in each page.
    pub(crate) fn coders(self, to_extras: isize, reserve: &ReserveCell) -> Coders {
        let coder = |role| -> Arc<dyn Coder> {
            let (raw_bytes, saves) = (self.tiles * TILE_BYTES, role != Role::Load);
            let parts = Parts { raw_bytes, bytes: self.widths(raw_bytes), to_extras, saves };
            Arc::new(Exact { cell: self, parts, role, reserve: reserve.clone() })
        };
        Coders { saver: coder(Role::Save), loader: coder(Role::Load), gauge: Some(coder(Role::Measure)) }
    }
}

/// Where a pool's coders find its reserve. They are made while the pool is sized, before it has any memory.
#[derive(Clone, Default)]
pub(crate) struct ReserveCell(Arc<OnceLock<Reserve>>);

impl ReserveCell {
    pub fn open(&self, reserve: Reserve) {
        self.0.get_or_init(|| reserve);
    }

    pub fn opened(&self) -> &Reserve {
        self.0.get().expect("a pool opens its reserve before it moves a row")
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Save,
    Load,
    /// A save that writes nothing.
    Measure,
}

struct Exact {
    cell: Cell,
    parts: Parts,
    role: Role,
    reserve: ReserveCell,
}

impl Coder for Exact {
    fn code(&self) -> Code {
        Code::Exact(self.cell)
    }

    fn strands(&self, rows: Sides<&Rows>, name: &str) -> Result<Vec<Strand>, TransferError> {
        self.parts.strands(rows, name)
    }

    fn unit(&self, _: u64) -> u64 {
        TILE_BYTES as u64
    }

    fn link_bytes(&self, bytes: u64) -> u64 {
        self.parts.link_bytes(bytes)
    }

    fn strips(&self, rows: &Rows, buffer: usize, _: u64) -> Option<Vec<Strip>> {
        self.parts.strips(rows, buffer).map(Vec::from)
    }

    fn exporter(&self, rows: &Rows, _: u64) -> Box<dyn Exporter> {
        let [codes, extras] = self.parts.strips(rows, 0).expect("a pool keeps a row's codes in one run");
        Box::new(export::Records { cell: self.cell, codes, extras, reserve: self.reserve.clone() })
    }

    unsafe fn move_row(&self, strand: &Strand, _: u64, slots: Sides<u64>) -> u64 {
        // SAFETY: the caller's conditions are the same, and a pool gives this coder only the spans that it chose.
        unsafe { cpu::move_row(self, strand, slots) * BLOCK_BYTES as u64 }
    }

    fn load_kernels(&self, device: Device, variant: Variant) -> Result<()> {
        gpu::program(self).load(device, variant).map(drop)
    }

    unsafe fn launch(&self, launch: Launch<'_>) -> Result<()> {
        // SAFETY: as above.
        unsafe { gpu::launch(self, launch) }
    }
}
