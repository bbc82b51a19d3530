//! The copies that carry a chunk over the link.

use super::StagingLayout;

/// Where a copy starts on one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spot {
    /// The pair whose buffer it lies in, or `None` for staging memory, whose addresses start at 0.
    pub buffer: Option<usize>,
    pub address: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Copy {
    pub host: Spot,
    pub gpu: Spot,
    pub len: u64,
}

impl StagingLayout {
    /// For a chunk whose host slots are `slots`.
    pub fn copies(&self, slots: &[i64]) -> Vec<Copy> {
        let mut copies = Vec::new();
        for (strip, staged) in self.copied() {
            let mut address = staged.offset.into();
            let is_one_run = strip.is_gapless() && strip.place.page_slots == 0;
            for run in slots.chunk_by(|slot, next| is_one_run && slot + 1 == *next) {
                let host = Spot { buffer: Some(strip.buffer), address: strip.place.row(run[0] as u64) };
                copies.push(Copy { host, gpu: Spot { buffer: None, address }, len: run.len() as u64 * strip.width });
                address += run.len() as u64 * u64::from(staged.pitch);
            }
        }
        copies
    }
}
