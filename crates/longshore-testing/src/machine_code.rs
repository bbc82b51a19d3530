//! Whether AMD's compiler made of a kernel what its source meant. Right results would not show it.
//!
//! A *row's access* is one made by `ls::load_once` or `ls::store_once`, which the machine code marks as non-temporal.

use std::collections::BTreeSet;

use crate::disassembly::instructions;

/// What a transfer kernel means to do with rows, in the bytes of each access.
pub struct Accesses {
    /// The loads that are in flight together, for each place in the source that loads.
    pub batches: Vec<Vec<usize>>,
    /// Each width that it stores.
    pub stores: Vec<usize>,
}

/// One kernel, compiled for one AMD architecture.
pub struct MachineCode {
    architecture: String,
    spilled_registers: u64,
    scratch_bytes: u64,
    steps: Vec<Step>,
}

/// An instruction that bears on memory.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    LoadRow(usize),
    StoreRow(usize),
    FlatRow,
    OtherLoad,
    Wait,
}

impl MachineCode {
    /// Reads the code object of one kernel.
    pub fn new(code_object: &[u8], architecture: &str) -> Self {
        Self {
            architecture: architecture.into(),
            spilled_registers: metadata(code_object, ".vgpr_spill_count"),
            scratch_bytes: metadata(code_object, ".private_segment_fixed_size"),
            steps: instructions(code_object, architecture).iter().filter_map(|text| Step::of(text)).collect(),
        }
    }

    /// Its first fault: one that no kernel may have, or a departure from what is `meant`.
    pub fn fault(&self, meant: Option<&Accesses>) -> Option<String> {
        let fault = if self.spilled_registers > 0 {
            format!("it spills {} vector registers", self.spilled_registers)
        } else if self.scratch_bytes > 0 {
            format!("it uses {} bytes of scratch", self.scratch_bytes)
        } else if self.steps.contains(&Step::FlatRow) {
            "a row's access is flat".into()
        } else {
            self.departure(meant?)?
        };
        Some(format!("on {} {fault}", self.architecture))
    }

    fn departure(&self, meant: &Accesses) -> Option<String> {
        let runs = self.steps.split(|step| matches!(step, Step::Wait | Step::StoreRow(_)));
        let batches = as_set(runs.map(|run| run.iter().filter_map(Step::loaded).collect()));
        let meant_batches = as_set(meant.batches.iter().cloned());
        let widths = |batches: &BTreeSet<Vec<usize>>| BTreeSet::from_iter(batches.iter().flatten().copied());
        let found = (widths(&batches), BTreeSet::from_iter(self.steps.iter().filter_map(Step::stored)));
        let wanted = (widths(&meant_batches), BTreeSet::from_iter(meant.stores.iter().copied()));
        if found != wanted {
            Some(format!("its loads and stores have the widths {found:?}, not {wanted:?}"))
        } else if batches != meant_batches {
            Some(format!("it waits between loads: those in flight together are {batches:?}, not {meant_batches:?}"))
        } else {
            self.stores_wait_for_stores().then(|| "it waits between stores".into())
        }
    }

    /// Only CDNA's waits count stores too.
    fn stores_wait_for_stores(&self) -> bool {
        let mut steps = self.steps.clone();
        steps.dedup();
        let is_stalled = |three: &[Step]| matches!(three, [Step::StoreRow(_), Step::Wait, Step::StoreRow(_)]);
        self.architecture.starts_with("gfx9") && steps.windows(3).any(is_stalled)
    }
}

fn as_set(batches: impl Iterator<Item = Vec<usize>>) -> BTreeSet<Vec<usize>> {
    let sorted = |mut batch: Vec<usize>| {
        batch.sort();
        batch
    };
    batches.filter(|batch| !batch.is_empty()).map(sorted).collect()
}

impl Step {
    fn of(instruction: &str) -> Option<Self> {
        if instruction.contains("vmcnt(") || instruction.starts_with("s_wait_loadcnt") {
            return Some(Self::Wait);
        }
        let is_row = instruction.split(' ').any(|word| matches!(word, "nt" | "slc") || word.ends_with("_NT"));
        match instruction.split(' ').next()?.split('_').collect::<Vec<_>>()[..] {
            ["flat", "load" | "store", ..] if is_row => Some(Self::FlatRow),
            ["global", "load", ref kind @ ..] if is_row => Some(Self::LoadRow(width(kind))),
            ["global", "store", ref kind @ ..] if is_row => Some(Self::StoreRow(width(kind))),
            ["global" | "flat", "load", ..] => Some(Self::OtherLoad),
            _ => None,
        }
    }

    fn loaded(&self) -> Option<usize> {
        if let Self::LoadRow(bytes) = *self { Some(bytes) } else { None }
    }

    fn stored(&self) -> Option<usize> {
        if let Self::StoreRow(bytes) = *self { Some(bytes) } else { None }
    }
}

/// Of `dwordx4`, `ubyte` and the like; or from gfx11 on, of `b128` and `u8`. `d16` and `hi` name half of a register.
fn width(kind: &[&str]) -> usize {
    let name = kind.iter().find(|word| !matches!(**word, "d16" | "hi")).unwrap();
    match name.strip_prefix("dword") {
        Some(times) => 4 * times.trim_start_matches('x').parse().unwrap_or(1),
        None if name.ends_with("byte") => 1,
        None if name.ends_with("short") => 2,
        None => name[1..].parse::<usize>().unwrap() / 8,
    }
}

/// The number that follows `key` in the code object's notes, which are MessagePack.
fn metadata(code_object: &[u8], key: &str) -> u64 {
    let start = code_object.windows(key.len()).position(|bytes| bytes == key.as_bytes()).expect(key) + key.len();
    match code_object[start..] {
        [small @ ..0x80, ..] => small.into(),
        [tag @ 0xcc..=0xcf, ref rest @ ..] => rest[..1 << (tag - 0xcc)].iter().fold(0, |n, &byte| n << 8 | byte as u64),
        _ => panic!("{key} is not a number"),
    }
}
