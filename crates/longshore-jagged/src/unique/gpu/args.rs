//! Twins of the kernels' argument structs, whose headers explain the fields.

use bytemuck::{Pod, Zeroable};

/// `Args` in `unique.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Args {
    pub bases: u64,
    pub group_starts: u64,
    pub offsets: u64,
    pub ids: u64,
    pub first_samples: u64,

    pub out_lengths: u64,
    pub out_offsets: u64,
    pub out_unique: u64,
    pub out_reverse: u64,
    pub out_counts: u64,
    pub out_features: u64,
    pub status: u64,

    pub state: u64,
    pub tables: u64,
    pub groups: u64,
    pub first_ids: u64,
    pub first_cells: u64,
    pub first_hashed: u64,
    pub cells: u64,
    pub cell_scan: u64,
    pub codes: u64,
    pub slots: u64,
    pub numbers: u64,
    pub owners: u64,
    pub samples: u64,
    pub ranks: u64,

    pub seed: u64,
    pub id_count: u32,
    pub feature_count: u32,
    pub sample_count: u32,
    pub batch_size: u32,
    pub cell_capacity: u32,
    pub sweepers: u32,
    pub padded: u32,
    pub unused: u32,
}

/// `SortArgs` in `sort.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct SortArgs {
    pub batch: Args,
    pub splitters: u64,
    pub sorted: u64,
    pub starts: u64,
    pub scan: u64,
    pub buckets: u64,
    pub places: u64,
    pub bucketed_keys: u64,
    pub counters: u64,
    pub counter_count: u32,
    pub level: u32,
}
