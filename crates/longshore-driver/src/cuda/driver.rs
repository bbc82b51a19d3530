//! [`Driver`] over `libcuda`.

use std::ffi::{CStr, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use super::pointer::{Answer, interpret};
use super::sys::*;
use crate::library::{Library, call, file_of, text, text_in};
use crate::*;

const OLDEST: Version = Version::new(12, 0);
const INSTALL: &str = "install NVIDIA's driver, 525 or later (in a container, pass the GPU in with --gpus)";
const EXPOSE: &str = "check nvidia-smi and CUDA_VISIBLE_DEVICES";

/// Batches of some tens of thousands have crashed the driver.
const MAX_BATCH: usize = 1024;

pub struct Cuda {
    pub(super) sys: Functions,
    version: Version,
    library: PathBuf,
    device_count: u32,
}

impl Cuda {
    pub fn load() -> Result<Self> {
        let paths = Library::candidates("libcuda.so", &[1], Vec::new());
        let library = Library::find(paths, "no NVIDIA driver: libcuda.so.1 could not be loaded", INSTALL, Ok)?;
        let sys = Functions::bind(&library, INSTALL)?;
        let library = file_of(sys.cuInit as *const c_void);
        let mut this = Self { sys, version: OLDEST, library, device_count: 0 };

        let no_device = || Error::missing("NVIDIA's driver finds no GPU", EXPOSE);
        call!(this.cuInit(0)).map_err(|error| match error {
            Error::Call { code: CUDA_ERROR_NO_DEVICE, .. } => no_device(),
            Error::Call { code: CUDA_ERROR_STUB_LIBRARY, .. } => {
                Error::missing(format!("no NVIDIA driver: {} is a stub", this.library.display()), INSTALL)
            }
            Error::Call { code: CUDA_ERROR_NOT_INITIALIZED, .. } => Error::missing(
                "NVIDIA's driver did not start, as in a process that was forked after its parent had used a GPU",
                "start such a process with spawn or forkserver; otherwise check nvidia-smi",
            ),
            other => other,
        })?;
        let version: c_int = call!(this.cuDriverGetVersion(out))?;
        this.version = Version::new(version as u32 / 1000, version as u32 % 1000 / 10);
        if this.version < OLDEST {
            let problem = format!("NVIDIA's driver is too old: it has CUDA {}, not {OLDEST}", this.version);
            return Err(Error::missing(problem, INSTALL));
        }
        let count: c_int = call!(this.cuDeviceGetCount(out))?;
        this.device_count = count as u32;
        if count == 0 { Err(no_device()) } else { Ok(this) }
    }

    pub fn is_running() -> bool {
        let mut loaded = Library::loaded("libcuda.so").filter_map(|library| Functions::bind(&library, INSTALL).ok());
        // SAFETY: the call writes to a local, and before `cuInit` it only fails.
        loaded.any(|sys| unsafe { (sys.cuDeviceGetCount)(&mut 0) } == 0)
    }

    #[inline]
    pub(super) fn check(&self, call: &'static str, code: c_int) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(call, code)) }
    }

    #[cold]
    fn error(&self, call: &'static str, code: c_int) -> Error {
        if code == CUDA_ERROR_OUT_OF_MEMORY {
            return Error::OutOfMemory { call };
        }
        let mut message = null();
        // SAFETY: the driver leaves the pointer null, or points it at a static string.
        let message = unsafe {
            (self.sys.cuGetErrorString)(code, &mut message);
            text(message)
        };
        Error::Call { call, code, message }
    }

    fn ready(&self, call: &'static str, code: c_int) -> Result<bool> {
        if code == CUDA_ERROR_NOT_READY { Ok(false) } else { self.check(call, code).map(|()| true) }
    }

    pub(super) fn device(&self, ordinal: u32) -> Result<c_int> {
        call!(self.cuDeviceGet(out, ordinal as c_int))
    }
}

impl Driver for Cuda {
    fn version(&self) -> Version {
        self.version
    }

    fn library(&self) -> &Path {
        &self.library
    }

    fn device_count(&self) -> u32 {
        self.device_count
    }

    fn device_info(&self, ordinal: u32) -> Result<DeviceInfo> {
        let device = self.device(ordinal)?;
        let attribute = |which| call!(self.cuDeviceGetAttribute(out, which, device)).map(|value: c_int| value as u32);
        let (mut name, mut pci_address) = ([0u8; 256], [0u8; 32]);
        call!(self.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device))?;
        call!(self.cuDeviceGetPCIBusId(pci_address.as_mut_ptr().cast(), pci_address.len() as c_int, device))?;
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(DeviceInfo {
            name: text_in(&name),
            architecture: format!("sm_{major}{minor}"),
            pci_address: text_in(&pci_address),
            memory_bytes: call!(self.cuDeviceTotalMem_v2(out, device)).map(|bytes: usize| bytes as u64)?,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            wave_size: attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE)?,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        })
    }

    fn context(&self, ordinal: u32) -> Result<RawContext> {
        let device = self.device(ordinal)?;
        call!(self.cuDevicePrimaryCtxRetain(out, device))
    }

    fn has_context(&self, ordinal: u32) -> Result<bool> {
        let (device, mut active) = (self.device(ordinal)?, 0);
        call!(self.cuDevicePrimaryCtxGetState(device, &mut 0, &mut active)).map(|()| active != 0)
    }

    fn current_context(&self) -> Result<Option<RawContext>> {
        let context: RawContext = call!(self.cuCtxGetCurrent(out))?;
        Ok((context.0 != 0).then_some(context))
    }

    unsafe fn set_context(&self, context: Option<RawContext>) -> Result<()> {
        call!(self.cuCtxSetCurrent(context.unwrap_or_default()))
    }

    unsafe fn synchronize_device(&self) -> Result<()> {
        call!(self.cuCtxSynchronize())
    }

    unsafe fn allocate(&self, bytes: usize) -> Result<u64> {
        call!(self.cuMemAlloc_v2(out, bytes))
    }

    unsafe fn allocate_managed(&self, bytes: usize) -> Result<u64> {
        call!(self.cuMemAllocManaged(out, bytes, CU_MEM_ATTACH_GLOBAL))
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        call!(self.cuMemFree_v2(address))
    }

    unsafe fn allocate_pinned(&self, bytes: usize, _: Coherence) -> Result<u64> {
        call!(self.cuMemHostAlloc(out, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP))
    }

    unsafe fn free_pinned(&self, address: u64) -> Result<()> {
        call!(self.cuMemFreeHost(address))
    }

    unsafe fn register(&self, address: u64, bytes: usize) -> Result<()> {
        call!(self.cuMemHostRegister_v2(address, bytes, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP))
    }

    unsafe fn unregister(&self, address: u64) -> Result<()> {
        call!(self.cuMemHostUnregister(address))
    }

    unsafe fn device_address(&self, address: u64) -> Result<u64> {
        call!(self.cuMemHostGetDevicePointer_v2(out, address, 0))
    }

    fn pinned_end(&self, address: u64) -> Option<u64> {
        let (mut start, mut bytes) = (0u64, 0usize);
        let mut attributes = [CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE];
        let mut values = [(&raw mut start).cast(), (&raw mut bytes).cast()];
        call!(self.cuPointerGetAttributes(2, attributes.as_mut_ptr(), values.as_mut_ptr(), address)).ok()?;
        let range = start..start + bytes as u64;
        range.contains(&address).then_some(range.end)
    }

    fn pointer(&self, address: u64) -> Result<RawPointer> {
        let mut answer = Answer::default();
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        ];
        let mut values = [
            (&raw mut answer.memory_type).cast(),
            (&raw mut answer.is_managed).cast(),
            (&raw mut answer.ordinal).cast(),
            (&raw mut answer.device_address).cast(),
        ];
        let mut ask =
            |count| call!(self.cuPointerGetAttributes(count, attributes.as_mut_ptr(), values.as_mut_ptr(), address));
        match ask(4) {
            // The last attribute alone needs a current context that can reach the memory.
            Err(Error::Call { code: CUDA_ERROR_INVALID_CONTEXT | CUDA_ERROR_INVALID_VALUE, .. }) => ask(3),
            other => other,
        }?;
        Ok(interpret(answer))
    }

    unsafe fn create_stream(&self) -> Result<RawStream> {
        call!(self.cuStreamCreate(out, CU_STREAM_NON_BLOCKING))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        call!(self.cuStreamDestroy_v2(stream))
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        call!(self.cuStreamSynchronize(stream))
    }

    unsafe fn is_idle(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the caller vouches for the stream.
        self.ready("cuStreamQuery", unsafe { (self.sys.cuStreamQuery)(stream) })
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let mut status = 0;
        call!(self.cuStreamIsCapturing(stream, &mut status)).map(|()| status != 0)
    }

    unsafe fn swap_capture_mode(&self, mut mode: CaptureMode) -> Result<CaptureMode> {
        call!(self.cuThreadExchangeStreamCaptureMode(&mut mode)).map(|()| mode)
    }

    unsafe fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        call!(self.cuStreamWaitEvent(stream, event, 0))
    }

    unsafe fn create_event(&self, timed: bool, _: Scope) -> Result<RawEvent> {
        call!(self.cuEventCreate(out, if timed { 0 } else { CU_EVENT_DISABLE_TIMING }))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        call!(self.cuEventDestroy_v2(event))
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        call!(self.cuEventRecord(event, stream))
    }

    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the caller vouches for the event.
        self.ready("cuEventQuery", unsafe { (self.sys.cuEventQuery)(event) })
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        call!(self.cuEventSynchronize(event))
    }

    unsafe fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Result<f32> {
        call!(self.cuEventElapsedTime(out, start, end))
    }

    unsafe fn copy(&self, copy: RawCopy, stream: RawStream) -> Result<()> {
        call!(self.cuMemcpyAsync(copy.dst, copy.src, copy.bytes, stream))
    }

    unsafe fn copy_to_device(&self, copy: RawCopy, stream: RawStream) -> Result<()> {
        call!(self.cuMemcpyHtoDAsync_v2(copy.dst, copy.src, copy.bytes, stream))
    }

    unsafe fn copy_batch(&self, copies: &[RawCopy], stream: RawStream) -> Result<()> {
        // The batched call refuses the legacy default stream, whose handles are 0 and 1.
        if stream.0 <= 1 || !self.batches_copies() {
            // SAFETY: the caller's conditions are the same.
            return copies.iter().try_for_each(|&copy| unsafe { self.copy(copy, stream) });
        }
        for batch in copies.chunks(MAX_BATCH) {
            let (mut dsts, mut srcs, mut sizes): (Vec<_>, Vec<_>, Vec<_>) =
                batch.iter().map(|copy| (copy.dst, copy.src, copy.bytes)).collect();
            let (dsts, srcs, sizes) = (dsts.as_mut_ptr(), srcs.as_mut_ptr(), sizes.as_mut_ptr());
            let mut order =
                CUmemcpyAttributes { srcAccessOrder: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, ..Default::default() };
            // SAFETY: the three lists have `batch.len()` entries, and one set of attributes covers them from 0.
            let code = unsafe {
                match (self.sys.cuMemcpyBatchAsync_v2, self.sys.cuMemcpyBatchAsync) {
                    (Some(v2), _) => v2(dsts, srcs, sizes, batch.len(), &mut order, &mut 0, 1, stream),
                    (None, Some(v1)) => v1(dsts, srcs, sizes, batch.len(), &mut order, &mut 0, 1, &mut 0, stream),
                    (None, None) => unreachable!("handled above"),
                }
            };
            self.check("cuMemcpyBatchAsync", code)?;
        }
        Ok(())
    }

    fn batches_copies(&self) -> bool {
        self.sys.cuMemcpyBatchAsync.is_some() || self.sys.cuMemcpyBatchAsync_v2.is_some()
    }

    unsafe fn copy_strided(&self, copy: RawStridedCopy, stream: RawStream) -> Result<()> {
        let copy = CUDA_MEMCPY2D {
            srcMemoryType: CU_MEMORYTYPE_UNIFIED,
            srcDevice: copy.first.src,
            srcPitch: copy.src_pitch,
            dstMemoryType: CU_MEMORYTYPE_UNIFIED,
            dstDevice: copy.first.dst,
            dstPitch: copy.dst_pitch,
            WidthInBytes: copy.first.bytes,
            Height: copy.rows,
            ..Default::default()
        };
        call!(self.cuMemcpy2DAsync_v2(&copy, stream))
    }

    unsafe fn fill(&self, address: u64, byte: u8, bytes: usize, stream: RawStream) -> Result<()> {
        call!(self.cuMemsetD8Async(address, byte, bytes, stream))
    }

    unsafe fn load_module(&self, code: &[u8]) -> Result<RawModule> {
        call!(self.cuModuleLoadData(out, code.as_ptr().cast()))
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        call!(self.cuModuleUnload(module))
    }

    unsafe fn function(&self, module: RawModule, name: &CStr) -> Result<RawFunction> {
        call!(self.cuModuleGetFunction(out, module, name.as_ptr()))
    }

    unsafe fn variable(&self, module: RawModule, name: &CStr) -> Result<u64> {
        call!(self.cuModuleGetGlobal_v2(out, &mut 0, module, name.as_ptr()))
    }

    unsafe fn max_threads(&self, function: RawFunction) -> Result<u32> {
        call!(self.cuFuncGetAttribute(out, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function))
            .map(|threads: c_int| threads as u32)
    }

    unsafe fn static_shared_bytes(&self, function: RawFunction) -> Result<u32> {
        call!(self.cuFuncGetAttribute(out, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
            .map(|bytes: c_int| bytes as u32)
    }

    unsafe fn allow_shared_bytes(&self, function: RawFunction, bytes: u32) -> Result<()> {
        call!(self.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes as c_int))
    }

    unsafe fn launch(
        &self,
        function: RawFunction,
        RawGrid { blocks, threads, shared_bytes: shared }: RawGrid,
        parameter: *const c_void,
        stream: RawStream,
    ) -> Result<()> {
        let mut parameters = parameter.cast_mut();
        call!(self.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, stream, &mut parameters, null_mut()))
    }
}
