//! The kernels in `kernels/`, and their arguments.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use longshore_runtime::internal::state;
use longshore_runtime::{Device, Kernel, Result, Source};
use parking_lot::Mutex;

use crate::packing::TILE_BYTES;

/// What a kernel does to the rows that it moves.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Work {
    /// Nothing; it moves them in units of so many bytes.
    Copy(u64),
    Pack,
    Unpack,
}

impl Work {
    /// The bytes of a column.
    pub fn unit(self) -> u64 {
        if let Self::Copy(unit) = self { unit } else { TILE_BYTES as u64 }
    }

    /// The rows that a thread has in flight: as many as its registers hold.
    pub fn depth(self) -> u64 {
        match self {
            Self::Copy(_) => 4,
            Self::Pack | Self::Unpack => 1,
        }
    }
}

/// What a kernel is specialised for. Sizes and strides are not, so a new shape compiles nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub work: Work,
    pub general: bool,
    pub staged: bool,
}

impl Variant {
    fn source(self) -> Source {
        let source = match self.work {
            Work::Copy(_) => Source::new("copy_rows", include_str!("../../kernels/copy_rows.cu")),
            Work::Pack => Source::new("pack_rows", include_str!("../../kernels/pack_rows.cu")),
            Work::Unpack => Source::new("unpack_rows", include_str!("../../kernels/unpack_rows.cu")),
        };
        let unit = match self.work {
            Work::Copy(16) => "Bytes16".into(),
            Work::Copy(bytes) => format!("u{}", bytes * 8),
            Work::Pack | Work::Unpack => "Tile".into(),
        };
        source
            .header("strands.cuh", include_str!("../../kernels/strands.cuh"))
            .header("packing.cuh", include_str!("../../kernels/packing.cuh"))
            .define("UNIT", unit)
            .define("DEPTH", self.work.depth())
            .define("GENERAL", u8::from(self.general))
            .define("STAGED", u8::from(self.staged))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct IndexList {
    pub first: u64,
    pub stride: i64,
    pub is_64_bit: u64,
    pub slots: u64,
    pub fault: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PackingArgs {
    pub records: u64,
    pub record_bytes: u64,
    pub nibbles: u64,
    pub floors: u64,
    pub overflow: u64,
    pub overflow_stride: u64,
    pub tallies: u64,
}

/// `strands.cuh` explains each field.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Args {
    pub strands: u64,
    pub pieces: u64,
    pub staging: u64,
    pub lists: [IndexList; 2],
    pub packing: PackingArgs,
    pub first_column: u64,
    pub end_column: u64,
    pub first_across: u64,
    pub columns_across: u64,
    pub items: u64,
    pub strand_count: u32,
    pub piece_count: u32,
    pub count: u32,
    pub step: u32,
    pub unreported: u32,
    pub padding: u32,
}

#[derive(Default)]
struct Kernels(Mutex<HashMap<Variant, Arc<Kernel<Args>>>>);

pub(super) fn load(device: Device, variant: Variant) -> Result<Arc<Kernel<Args>>> {
    let kernels = &state::<Kernels>(device).0;
    if let Some(kernel) = kernels.lock().get(&variant) {
        return Ok(kernel.clone());
    }
    // Not under the lock: other threads' transfers go on meanwhile.
    let kernel = Arc::new(Kernel::compile(device, &variant.source())?);
    Ok(kernels.lock().entry(variant).or_insert_with(|| kernel.clone()).clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_variant_compiles_for_every_architecture() {
        for work in [1, 2, 4, 8, 16].map(Work::Copy).into_iter().chain([Work::Pack, Work::Unpack]) {
            let all = [(false, false), (true, false), (false, true), (true, true)];
            for (general, staged) in all.into_iter().filter(|&(_, staged)| !staged || work != Work::Unpack) {
                longshore_testing::compile_everywhere::<Args>(&Variant { work, general, staged }.source());
            }
        }
    }
}
