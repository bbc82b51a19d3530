//! The kernels of `unique_indices`.

use longshore_runtime::Device;

use super::args::{Args, SortArgs};
use crate::Element;
use crate::gpu::{Step, step, variant};

/// The kernels for one index type.
pub struct Kernels {
    pub plan: Step<Args>,
    pub mark: Step<Args>,
    pub count: Step<Args>,
    pub write_outputs: Step<Args>,
    pub follow: Step<Args>,
    pub tally: Step<Args>,
    pub sort_top: Step<SortArgs>,
    pub sort_bucket: Step<SortArgs>,
    pub sort_scan: Step<SortArgs>,
    pub sort_scatter: Step<SortArgs>,
    pub sort_place: Step<SortArgs>,
}

impl Kernels {
    pub fn of(device: Device, index: Element) -> &'static Self {
        variant(device, index, Self::new)
    }

    fn new(index: Element) -> Self {
        macro_rules! shaped {
            ($name:literal, $threads:expr, $each:expr) => {
                step!($name, ["cache.cuh", "offsets.cuh", "scan.cuh", "sort.cuh", "unique.cuh"], index, $threads, $each)
            };
        }
        Self {
            plan: shaped!("plan", 1024, 1),
            mark: shaped!("mark", 256, 4),
            count: shaped!("count", 1024, 4),
            write_outputs: shaped!("write_outputs", 128, 4),
            follow: shaped!("follow", 256, 4),
            tally: shaped!("tally", 256, 4),
            sort_top: shaped!("sort_top", 512, 8),
            sort_bucket: shaped!("sort_bucket", 1024, 1),
            sort_scan: shaped!("sort_scan", 512, 4),
            sort_scatter: shaped!("sort_scatter", 256, 1),
            sort_place: shaped!("sort_place", 256, 1),
        }
    }

    pub fn unique_steps(&self) -> [&Step<Args>; 6] {
        [&self.plan, &self.mark, &self.count, &self.write_outputs, &self.follow, &self.tally]
    }

    pub fn sort_steps(&self) -> [&Step<SortArgs>; 5] {
        [&self.sort_top, &self.sort_bucket, &self.sort_scan, &self.sort_scatter, &self.sort_place]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_compiles_for_every_architecture() {
        for kernels in [Element::I32, Element::I64].map(Kernels::new) {
            kernels.unique_steps().into_iter().for_each(Step::compile_everywhere);
            kernels.sort_steps().into_iter().for_each(Step::compile_everywhere);
        }
    }
}
