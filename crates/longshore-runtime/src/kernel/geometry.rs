//! How many blocks a launch gets.

use crate::Vendor;

/// The cap of [`GridPolicy::AlwaysCap`]: enough to fill a GPU many times over.
const BLOCKS_PER_MULTIPROCESSOR: u64 = 64;

/// When a launch gets fewer blocks than it asked for. Kernels stride over the grid, so the result
/// is the same either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GridPolicy {
    /// At most 64 blocks a multiprocessor. The default on AMD.
    AlwaysCap,
    /// As many as asked for, unless the driver would refuse them. The default on NVIDIA.
    CapOnOverflow,
}

pub(super) fn grid_blocks(
    vendor: Vendor,
    multiprocessors: u32,
    policy: Option<GridPolicy>,
    blocks: u64,
    threads: u32,
) -> u32 {
    let (default, limit) = match vendor {
        // HIP counts a grid in threads, in 32 bits.
        Vendor::Amd => (GridPolicy::AlwaysCap, u32::MAX / threads),
        _ => (GridPolicy::CapOnOverflow, i32::MAX as u32),
    };
    let cap = (BLOCKS_PER_MULTIPROCESSOR * u64::from(multiprocessors)).min(limit.into());
    match policy.unwrap_or(default) {
        GridPolicy::CapOnOverflow if blocks <= limit.into() => blocks as u32,
        _ => blocks.min(cap) as u32,
    }
}

#[cfg(test)]
mod tests {
    use super::GridPolicy::*;
    use super::*;
    use Vendor::*;

    #[test]
    fn amd_is_always_capped() {
        let blocks = |asked| grid_blocks(Amd, 304, None, asked, 256);
        assert_eq!([0, 1, 19_456, 19_457, u64::MAX].map(blocks), [0, 1, 19_456, 19_456, 19_456]);
    }

    #[test]
    fn nvidia_is_capped_only_where_it_would_overflow() {
        let blocks = |asked| grid_blocks(Nvidia, 132, None, asked, 1024);
        assert_eq!([0, 100_000, (1 << 31) - 1, 1 << 31].map(blocks), [0, 100_000, (1 << 31) - 1, 8448]);
    }

    #[test]
    fn either_policy_can_be_asked_for() {
        assert_eq!(grid_blocks(Nvidia, 132, Some(AlwaysCap), 100_000, 256), 8448);
        assert_eq!(grid_blocks(Amd, 304, Some(CapOnOverflow), 100_000, 256), 100_000);
    }

    #[test]
    fn hip_takes_exactly_2_pow_32_minus_1_threads() {
        // 255 divides 2^32 - 1.
        let exact = u64::from(u32::MAX) / 255;
        assert_eq!(grid_blocks(Amd, 304, Some(CapOnOverflow), exact, 255), exact as u32);
        assert_eq!(grid_blocks(Amd, 304, Some(CapOnOverflow), exact + 1, 255), 19_456);
        assert_eq!(grid_blocks(Amd, 304, Some(CapOnOverflow), 1 << 24, 256), 19_456);
        assert_eq!(grid_blocks(Amd, 1 << 20, None, u64::MAX, 1024), (1 << 22) - 1);
    }
}
