//! Controls of the virtual GPU, for tests that `scripts/virtual-gpu` runs.
//!
//! Failing, counting and pausing act on the whole process, and another thread's free can queue the
//! release that a test is watching for. A test that uses any of them must be [`longshore_testing::alone`].

mod exhaust;

use libloading::os::unix::Library;

/// Shows that this process runs on the virtual GPU.
#[derive(Clone, Copy)]
pub struct VirtualGpu(());

/// What is alive in the process. HIP keeps some of each for itself, and pools signals, so compare
/// counts only after the same work has run once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Live {
    /// Allocations of device memory.
    pub device: u64,
    /// Allocations of pinned host memory.
    pub pinned: u64,
    /// Allocations of managed memory.
    pub managed: u64,
    /// Ranges of registered host memory.
    pub registrations: u64,
    /// HSA signals, of which events are made.
    pub signals: u64,
    /// Loaded code objects.
    pub modules: u64,
}

/// Who is sure to see earlier writes once a packet has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FenceScope {
    /// Nobody.
    None,
    /// The same GPU.
    Device,
    /// The host and other GPUs too.
    System,
}

/// While this lives, the GPUs start no work.
#[must_use]
pub struct Paused(VirtualGpu);

impl VirtualGpu {
    /// The virtual GPU, if the process runs on it. If not, says that the calling test is skipped.
    pub fn find() -> Option<Self> {
        if !Self::is_present() {
            longshore_testing::skip("it needs scripts/virtual-gpu");
        }
        Self::is_present().then_some(Self(()))
    }

    /// Whether the process runs on the virtual GPU.
    pub fn is_present() -> bool {
        // SAFETY: the symbol is not used.
        unsafe { Library::this().get::<*const ()>(b"vgpu_pause") }.is_ok()
    }

    /// Makes the `nth` allocation or registration from now fail, counting from 1.
    pub fn fail_allocation(self, nth: u64) {
        self.set("vgpu_fail_allocation", nth);
    }

    /// Makes every allocation or registration of `bytes` or more fail.
    pub fn refuse_sizes_from(self, bytes: u64) {
        self.set("vgpu_refuse_sizes_from", bytes);
    }

    /// How many have failed so far for their size.
    pub fn refusals(self) -> u64 {
        self.get("vgpu_refusals")
    }

    /// Cancels [`Self::fail_allocation`], and returns whether that failure had come.
    pub fn disarm(self) -> bool {
        self.get("vgpu_disarm")
    }

    /// Has HSA tell this thread that managed memory is a "reserved address", as from ROCm 7 on, or "unknown".
    pub fn set_managed_is_reserved(self, reserved: bool) {
        self.set("vgpu_set_managed_is_reserved", reserved);
    }

    /// The release scope of the last packet that `work` queues on this thread, if it queues any.
    pub fn release_scope_of(self, work: impl FnOnce()) -> Option<FenceScope> {
        let packets = || self.get::<u64>("vgpu_packets_submitted");
        let before = packets();
        work();
        let scope = self.get::<u64>("vgpu_last_release_scope") as usize;
        (packets() > before).then(|| [FenceScope::None, FenceScope::Device, FenceScope::System][scope])
    }

    /// Counts what is alive.
    pub fn live(self) -> Live {
        // A finished command keeps its memory until HIP's own thread has heard of its end.
        self.get::<()>("vgpu_wait_for_handlers");
        Live {
            device: self.get("vgpu_live_device_allocations"),
            pinned: self.get("vgpu_live_host_allocations"),
            managed: self.get("vgpu_live_managed_allocations"),
            registrations: self.get("vgpu_live_registrations"),
            signals: self.get("vgpu_live_signals"),
            modules: self.get("vgpu_live_modules"),
        }
    }

    /// Holds back all kernels and copies, so that a call which waits for one never returns.
    pub fn pause(self) -> Paused {
        self.get::<()>("vgpu_pause");
        Paused(self)
    }

    fn get<T>(self, name: &str) -> T {
        // SAFETY: each caller names a function of rig/control.h that has this type.
        unsafe { Library::this().get::<extern "C" fn() -> T>(name.as_bytes()) }.expect(name)()
    }

    fn set<T>(self, name: &str, value: T) {
        // SAFETY: each caller names a function of rig/control.h that has this type.
        unsafe { Library::this().get::<extern "C" fn(T)>(name.as_bytes()) }.expect(name)(value);
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        self.0.get::<()>("vgpu_resume");
    }
}
