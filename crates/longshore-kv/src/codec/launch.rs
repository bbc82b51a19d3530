//! What every code's kernels are given. `strands.cuh` has the twin of each `repr(C)` struct, and explains it.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use longshore_runtime::internal::state;
use longshore_runtime::{Device, Kernel, Result, Source, Stream};
use parking_lot::Mutex;

use super::Tallies;
use crate::describe::{Code, Direction, Strand};
use crate::plan::{Grid, StagingLayout};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Shift {
    pub from: u64,
    pub by: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct IndexList {
    pub first: u64,
    pub stride: i64,
    pub is_64_bit: u64,
    pub slots: u64,
    pub fault: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Task {
    pub strands: u64,
    pub shifts: u64,
    pub dst: IndexList,
    pub src: IndexList,
    pub first_column: u64,
    pub end_column: u64,
    pub first_across: u64,
    pub columns_across: u64,
    pub items: u64,
    pub strand_count: u32,
    pub shift_count: u32,
    pub count: u32,
    pub step: u32,
    pub unreported: u64,
}

impl Task {
    /// Has neighbouring threads take neighbouring columns, in whole lines of `line` columns.
    pub(super) fn go_across(&mut self, line: u64) {
        self.first_across = self.first_column / line * line;
        self.columns_across = self.end_column.next_multiple_of(line) - self.first_across;
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Staging {
    memory: u64,
    places: u64,
    first_strip: u32,
    unit_slots: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct StagedTask {
    task: Task,
    staging: Staging,
}

impl StagedTask {
    pub fn new(task: Task, staged: Option<Staged<'_>>) -> Self {
        let staging = staged.map_or_else(Staging::zeroed, |Staged { layout, memory, places, .. }| Staging {
            memory,
            places,
            first_strip: layout.first_strip as u32,
            unit_slots: layout.unit_slots as u32,
        });
        Self { task, staging }
    }
}

/// What a kernel is specialised for. Sizes and strides are not, so a new shape compiles nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub code: Code,
    /// The bytes of a column.
    pub unit: u64,
    /// Whether there are pages, or host memory that the GPU sees in pieces.
    pub general: bool,
    /// If the rows pass through staging memory, which way.
    pub staged: Option<Direction>,
}

/// One chunk of one class of strands, for its coder to launch.
pub(crate) struct Launch<'a> {
    pub stream: &'a Stream,
    /// The coder fills in how the threads share the work.
    pub task: Task,
    /// The first of the task's strands.
    pub first: &'a Strand,
    pub variant: Variant,
    /// Whether a host slot holds many of the strands side by side.
    pub interleaved: bool,
    /// For a kernel that may cross the link.
    pub grid: Grid,
    /// For a kernel that is held back by its arithmetic, not by the link.
    pub coding_grid: Grid,
    pub staged: Option<Staged<'a>>,
    pub tallies: &'a mut Tallies,
}

/// Staging memory, where it stands in for the host. The host's indices are then all valid.
#[derive(Clone, Copy)]
pub(crate) struct Staged<'a> {
    pub layout: &'a StagingLayout,
    /// The GPU's addresses of the chunk's staging memory, and of the layout's places.
    pub memory: u64,
    pub places: u64,
    /// For a kernel that does not cross the link.
    pub grid: Grid,
}

/// A kernel over `strands.cuh`, which takes an `A`.
pub(crate) struct Program<A> {
    name: &'static str,
    text: &'static str,
    /// Adds the code's own headers and macros.
    specialise: fn(Source, Variant) -> Source,
    arguments: PhantomData<A>,
}

type Key = (&'static str, Variant);
struct Loaded<A>(Mutex<HashMap<Key, Arc<Kernel<A>>>>);

impl<A> Default for Loaded<A> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<A: Pod> Program<A> {
    pub const fn new(name: &'static str, text: &'static str, specialise: fn(Source, Variant) -> Source) -> Self {
        Self { name, text, specialise, arguments: PhantomData }
    }

    pub fn load(&self, device: Device, variant: Variant) -> Result<Arc<Kernel<A>>> {
        let (loaded, key) = (&state::<Loaded<A>>(device).0, (self.name, variant));
        if let Some(kernel) = loaded.lock().get(&key) {
            return Ok(kernel.clone());
        }
        // Not under the lock: other threads' transfers go on meanwhile.
        let kernel = Arc::new(Kernel::compile(device, &self.source(self.text, variant))?);
        Ok(loaded.lock().entry(key).or_insert_with(|| kernel.clone()).clone())
    }

    /// # Safety
    /// As [`Kernel::launch`].
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        variant: Variant,
        grid: Grid,
        items: u64,
        arguments: &A,
    ) -> Result<()> {
        let shape = longshore_runtime::Launch::new(grid.blocks_for(items), grid.threads);
        // SAFETY: the caller's conditions are the same.
        unsafe { self.load(stream.device(), variant)?.launch(stream, shape, arguments) }
    }

    fn source(&self, text: &str, variant: Variant) -> Source {
        let source = Source::new(self.name, text)
            .header("strands.cuh", include_str!("strands.cuh"))
            .define("GENERAL", u8::from(variant.general))
            .define("STAGED", u8::from(variant.staged.is_some()))
            .define("OUTWARD", u8::from(variant.staged == Some(Direction::Outward)));
        (self.specialise)(source, variant)
    }

    /// Compiles it for every architecture, with `twins` and with the checks of the structs that all codes share.
    #[cfg(test)]
    pub fn check(&self, code: Code, unit: u64, staged: Option<Direction>, twins: &[String]) {
        use longshore_testing::{compile_as_meant, twin};

        use crate::describe::Place;
        use crate::plan::StagedPlace;
        let shared = [
            twin!(Place: base, slot_stride, segment_stride, page_slots, page_stride),
            twin!(Strand: first_column, columns, segment_columns, dst, src, strip, strip_offset),
            twin!(Shift: from, by),
            twin!(IndexList: first, stride, is_64_bit, slots, fault),
            twin!(Task: strands, shifts, dst, src, first_column, end_column, first_across, columns_across, items,
                strand_count, shift_count, count, step, unreported),
            twin!(StagedPlace: offset, pitch),
            twin!(Staging: memory, places, first_strip, unit_slots),
        ];
        let text = [self.text, &shared.concat(), &twins.concat()].concat();
        for general in [false, true] {
            let variant = Variant { code, unit, general, staged };
            compile_as_meant::<A>(&self.source(&text, variant), super::accesses::meant(self.name, variant).as_ref());
        }
    }
}
