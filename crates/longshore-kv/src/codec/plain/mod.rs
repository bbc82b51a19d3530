//! The plain code: a row's bytes as they are.

mod export;

use longshore_runtime::internal::racy;
use longshore_runtime::{Device, Result, Source};

use super::launch::{Program, StagedTask};
use super::{Coder, Exporter, Launch, Task, Variant};
use crate::describe::{Code, LINE_BYTES, Rows, Sides, Strand, Strip};

/// The rows that a thread has in flight: as many as its registers hold.
const DEPTH: u64 = 4;

static COPY_ROWS: Program<Task> = Program::new("copy_rows", include_str!("copy_rows.cu"), specialise);
static STAGE_ROWS: Program<StagedTask> = Program::new("stage_rows", include_str!("stage_rows.cu"), specialise);

pub(super) struct Plain;

impl Coder for Plain {
    fn code(&self) -> Code {
        Code::Plain
    }

    fn unit(&self, alignment_bits: u64) -> u64 {
        1 << (alignment_bits | 16).trailing_zeros()
    }

    fn link_bytes(&self, bytes: u64) -> u64 {
        bytes
    }

    fn strips(&self, rows: &Rows, buffer: usize, _: u64) -> Option<Vec<Strip>> {
        Strip::of(rows, buffer).map(|strip| vec![strip])
    }

    fn exporter(&self, rows: &Rows, _: u64) -> Box<dyn Exporter> {
        export::exporter(rows)
    }

    unsafe fn move_row(&self, strand: &Strand, unit: u64, slots: Sides<u64>) -> u64 {
        let (mut dst, mut src) = (strand.dst.row(slots.dst), strand.src.row(slots.src));
        let mut left = strand.columns;
        while left > 0 {
            // SAFETY: each segment of a valid slot lies in its buffer. The two may overlap.
            unsafe { racy::copy(dst, src, (strand.segment_columns * unit) as usize) };
            (dst, src) = (dst.wrapping_add(strand.dst.segment_stride), src.wrapping_add(strand.src.segment_stride));
            left -= strand.segment_columns;
        }
        0
    }

    fn load_kernels(&self, device: Device, variant: Variant) -> Result<()> {
        match variant.staged {
            Some(_) => STAGE_ROWS.load(device, variant).map(drop),
            None => COPY_ROWS.load(device, variant).map(drop),
        }
    }

    unsafe fn launch(&self, launch: Launch<'_>) -> Result<()> {
        let Launch { stream, mut task, variant, grid, .. } = launch;
        let columns = task.end_column - task.first_column;
        if let Some(staged) = launch.staged {
            task.step = task.count.div_ceil(DEPTH as u32);
            task.items = columns * u64::from(task.step);
            let arguments = StagedTask::new(task, launch.staged);
            // SAFETY: the kernel checks each index of the cache, and the caller vouches for the rest.
            return unsafe { STAGE_ROWS.launch(stream, variant, staged.grid, task.items, &arguments) };
        }

        // Either way, a wave's host bytes are whole lines.
        let line = LINE_BYTES / variant.unit;
        let (columns, step) = if launch.interleaved && columns >= line {
            task.go_across(line);
            (task.columns_across, grid.index_step(task.count.into(), task.columns_across, DEPTH))
        } else {
            let step = grid.index_step(task.count.into(), columns, DEPTH);
            (columns, if step > line { step.next_multiple_of(line) } else { step })
        };
        (task.step, task.items) = (step as u32, columns * step);
        // SAFETY: the kernel checks each index before it uses it, and the caller vouches for the rest.
        unsafe { COPY_ROWS.launch(stream, variant, grid, task.items, &task) }
    }
}

fn specialise(source: Source, variant: Variant) -> Source {
    let unit = if variant.unit == 16 { "Bytes16".into() } else { format!("u{}", variant.unit * 8) };
    source.define("UNIT", unit).define("DEPTH", DEPTH)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::describe::Direction;

    #[test]
    fn every_variant_compiles_for_every_architecture() {
        for unit in [1, 2, 4, 8, 16] {
            COPY_ROWS.check(Code::Plain, unit, None, &[]);
            STAGE_ROWS.check(Code::Plain, unit, Some(Direction::Inward), &[]);
            STAGE_ROWS.check(Code::Plain, unit, Some(Direction::Outward), &[]);
        }
    }
}
