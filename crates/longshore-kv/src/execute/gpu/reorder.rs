//! Reordering a list of slots on the GPU.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::internal::scratch;
use longshore_runtime::{Buffer, Device, Result, Stream};

use crate::codec::{IndexList, Program, Variant};
use crate::describe::Code;
use crate::plan::Grid;

static REORDER: Program<Args> =
    Program::new("reorder", include_str!("reorder.cu"), |source, _| source.define("UNIT", "u64"));
const VARIANT: Variant = Variant { code: Code::Plain, unit: 8, general: false, staged: None };

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    list: IndexList,
    order: u64,
    reordered: u64,
    count: u64,
}

pub(super) fn load_kernel(device: Device) -> Result<()> {
    REORDER.load(device, VARIANT).map(drop)
}

/// # Safety
/// The list has `count` indices, and `order` is the address of as many positions in it. Both, and what this adds
/// to `held`, stay alive until the stream has passed the transfer.
pub(super) unsafe fn reorder(
    list: IndexList,
    order: u64,
    count: usize,
    grid: Grid,
    stream: &Stream,
    held: &mut Vec<Buffer>,
) -> Result<IndexList> {
    let memory = scratch(stream.device(), count * size_of::<u64>())?;
    let arguments = Args { list, order, reordered: memory.address(), count: count as u64 };
    held.push(memory);
    // SAFETY: the new list has room, and the caller vouches for the rest.
    unsafe { REORDER.launch(stream, VARIANT, grid, arguments.count, &arguments) }?;
    Ok(IndexList { first: arguments.reordered, stride: 8, is_64_bit: 1, ..list })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_compiles_for_every_architecture() {
        REORDER.check(
            VARIANT.code,
            VARIANT.unit,
            None,
            &[longshore_testing::twin!(Args: list, order, reordered, count)],
        );
    }
}
