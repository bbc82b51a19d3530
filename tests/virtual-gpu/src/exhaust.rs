//! Running out of memory at every point of a call.

use longshore_runtime::{Device, Error, Platform, Result, Vendor};

use crate::VirtualGpu;

impl VirtualGpu {
    /// Fails each of `call`'s allocations in turn, and returns how many it makes. Each failure must
    /// be reported as one, leave nothing alive, and let the next call work. Only a registration may be done without.
    pub fn fail_each_allocation<T>(self, gpu: Device, call: impl Fn() -> Result<T>) -> u64 {
        // HIP and the operators keep some things from a first call for good.
        drop(call().unwrap());
        let mut nth = 1;
        loop {
            // Running out frees the scratch memory, so that the call has to allocate its own.
            gpu.synchronize().unwrap();
            assert!(matches!(gpu.allocate(1 << 50), Err(Error::OutOfMemory(_))));
            let before = self.live();

            self.fail_allocation(nth);
            let result = call();
            if !self.disarm() {
                assert!(result.is_ok());
                return nth - 1;
            }
            let did_without = result.is_ok() && self.get::<bool>("vgpu_registration_failed_last");
            assert!(
                did_without || matches!(result, Err(Error::OutOfMemory(_))),
                "allocation {nth}: {:?}",
                result.err()
            );
            drop(result);
            // Work that the call had already queued keeps its memory until it ends.
            gpu.synchronize().unwrap();
            let mut after = self.live();
            if Platform::get(Vendor::Amd).unwrap().version().major == 5 {
                // HIP 5.2 keeps a signal of each stream that has copied, whether or not a call fails.
                after.signals = before.signals;
            }
            if did_without {
                // The GPU may see the driver's memory otherwise, which takes another variant of a kernel.
                after.modules = before.modules;
            }
            assert_eq!(after, before, "allocation {nth}");
            drop(call().unwrap());
            nth += 1;
        }
    }
}
