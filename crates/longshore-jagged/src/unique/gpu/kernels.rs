//! The kernels of `unique_indices`.

use longshore_runtime::Device;

use super::args::{Args, SortArgs};
use crate::Element;
use crate::gpu::{Step, step, type_name, variant};

/// The key of a batch's arrays, and whether its features differ in batch size.
#[derive(Clone, Copy, PartialEq)]
pub struct Variant {
    pub index: Element,
    pub offset: Element,
    pub base: Element,
    pub uneven: bool,
}

/// The kernels of one variant.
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
    pub fn of(device: Device, key: Variant) -> &'static Self {
        variant(device, key, Self::new)
    }

    fn new(Variant { index, offset, base, uneven }: Variant) -> Self {
        macro_rules! shaped {
            ($name:literal, $threads:expr, $each:expr) => {
                step!($name, ["cache.cuh", "offsets.cuh", "scan.cuh", "sort.cuh", "unique.cuh"], index, $threads, $each)
                    .define("OFFSET", type_name(offset))
                    .define("BASE", type_name(base))
                    // The others are the same either way, and so are not compiled again.
                    .define("UNEVEN", uneven && matches!($name, "plan" | "mark" | "write_outputs"))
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
        let (short, long) = (Element::I32, Element::I64);
        let mixed = Variant { index: short, offset: short, base: long, uneven: true };
        for kernels in [mixed, Variant { index: long, offset: long, base: long, uneven: false }].map(Kernels::new) {
            kernels.unique_steps().into_iter().for_each(Step::compile_everywhere);
            kernels.sort_steps().into_iter().for_each(Step::compile_everywhere);
        }
    }
}
