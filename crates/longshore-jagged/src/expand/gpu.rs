//! On a GPU.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::{Result, Stream};

use crate::array::{Element, View};
use crate::gpu::{Step, step, strays, variant};
use crate::rows::Rows;

/// As in `expand.cu`.
const APART: usize = 32;
const EACH: usize = 4;

/// `ExpandArgs` in `expand.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ExpandArgs {
    rows: u64,
    reverse: u64,
    out: u64,
    strays: u64,
    threads: u64,
    id_count: u32,
    row_count: u32,
    columns: u32,
    unused: u32,
}

fn kernel((index, column_bytes): (Element, usize)) -> Step<ExpandArgs> {
    step!("expand", ["rows.cuh"], index, 256, EACH).define("BYTES", column_bytes)
}

/// # Safety
/// As [`super::raw`].
pub unsafe fn expand(stream: &Stream, rows: Rows, reverse: View, out: Rows) -> Result<()> {
    let column_bytes = rows.column_bytes().min(out.column_bytes());
    let columns = rows.row_bytes() / column_bytes;
    let threads = reverse.len.div_ceil(APART * EACH) * APART * columns;
    let args = ExpandArgs {
        rows: rows.address,
        reverse: reverse.address,
        out: out.address,
        strays: strays(stream.device())?,
        threads: threads as u64,
        id_count: reverse.len as u32,
        row_count: rows.count as u32,
        columns: columns as u32,
        unused: 0,
    };
    let kernel = variant(stream.device(), (reverse.element, column_bytes), kernel);
    // SAFETY: the caller vouches for the memory.
    unsafe { kernel.launch(stream, kernel.blocks(threads), &args) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_compiles_for_every_architecture() {
        let twin = longshore_testing::twin!(ExpandArgs: rows, reverse, out, strays, threads, id_count, row_count, columns, unused);
        for key in [(Element::I64, 16), (Element::I32, 8), (Element::I64, 4), (Element::I32, 2)] {
            kernel(key).compile_with(&twin);
        }
    }
}
