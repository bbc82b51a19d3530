//! Doing what another library in the process might.

use std::ffi::c_int;

use longshore_runtime::{Device, Platform, Stream, Vendor};

/// A function of `gpu`'s driver, to do what another library in the process might.
///
/// # Safety
/// `F` is its type.
pub unsafe fn driver_function<F: Copy>(gpu: Device, on_cuda: &str, on_hip: &str) -> F {
    let vendor = gpu.properties().vendor.unwrap();
    let name = if vendor == Vendor::Nvidia { on_cuda } else { on_hip };
    // SAFETY: the runtime keeps the library loaded, and the caller vouches for the type.
    unsafe { *libloading::Library::new(Platform::get(vendor).unwrap().library()).unwrap().get(name).unwrap() }
}

/// A captured graph, ready to replay.
pub struct Graph(usize);

impl Graph {
    /// Captures what `work` queues, in the mode that forbids the most.
    pub fn capture(stream: &Stream, work: impl FnOnce()) -> Self {
        type Begin = extern "C" fn(usize, c_int) -> c_int;
        type End = extern "C" fn(usize, &mut usize) -> c_int;
        type Instantiate = extern "C" fn(&mut usize, usize, u64) -> c_int;
        let (gpu, mut graph, mut ready) = (stream.device(), 0, 0);
        // SAFETY: these are the types in the vendors' headers.
        let (begin, end, instantiate): (Begin, End, Instantiate) = unsafe {
            (
                driver_function(gpu, "cuStreamBeginCapture_v2", "hipStreamBeginCapture"),
                driver_function(gpu, "cuStreamEndCapture", "hipStreamEndCapture"),
                driver_function(gpu, "cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"),
            )
        };
        assert_eq!(begin(stream.as_raw(), 0), 0);
        work();
        assert_eq!(end(stream.as_raw(), &mut graph), 0, "the capture was spoiled");
        assert_eq!(instantiate(&mut ready, graph, 0), 0);
        Self(ready)
    }

    /// Queues it.
    pub fn replay(&self, stream: &Stream) {
        // SAFETY: this is the type in the vendors' headers.
        let launch: extern "C" fn(usize, usize) -> c_int =
            unsafe { driver_function(stream.device(), "cuGraphLaunch", "hipGraphLaunch") };
        assert_eq!(launch(self.0, stream.as_raw()), 0);
    }
}
