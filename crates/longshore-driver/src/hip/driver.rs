//! [`Driver`] over `libamdhip64`.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::pointer::{Owner, interpret_hip, interpret_hsa, reconcile};
use super::sys::*;
use super::{MAJORS, rocm_folders};
use crate::library::{Library, call, file_of, text, text_in};
use crate::*;

const OLDEST: Version = Version::new(5, 2);
const INSTALL: &str =
    "install ROCm's HIP runtime, 5.2 or later, and name its folder in ROCM_PATH if it is not /opt/rocm";
const EXPOSE: &str = "check rocminfo, HIP_VISIBLE_DEVICES and your access to /dev/kfd and /dev/dri";

/// `hipMemcpyBatchAsync` is older, but until this version it takes copies to and from the host one by one.
const FIRST_TO_BATCH: Version = Version::new(7, 14);
/// Batches of more than 8,192 have crashed the driver.
const MAX_BATCH: usize = 1024;
/// From 7.0 to 7.2.0, `hipEventQuery` and `hipEventSynchronize` may be refused during another thread's graph capture,
/// even in the relaxed mode. These are as `hipRuntimeGetVersion` has them; the second is 7.2.1.
const DEAF_TO_RELAXED_MODE: Range<c_int> = 70_000_000..70_253_211;

pub struct Hip {
    pub(super) sys: Functions,
    hsa: Option<HsaFunctions>,
    version: Version,
    library: PathBuf,
    device_count: u32,
    /// Whether events are timed, and asked for their time in place of their state. That call heeds no capture.
    polls_by_time: bool,
}

impl Hip {
    pub fn load() -> Result<Self> {
        let paths = Library::candidates("libamdhip64.so", MAJORS, rocm_folders());
        let library = Library::find(paths, "no AMD driver: libamdhip64.so could not be loaded", INSTALL, Ok)?;
        let sys = Functions::bind(&library, INSTALL)?;
        let library = file_of(sys.hipInit as *const c_void);
        let mut this = Self { sys, hsa: None, version: OLDEST, library, device_count: 0, polls_by_time: false };

        let no_device = || Error::missing("AMD's driver finds no GPU", EXPOSE);
        // HIP 5 may start, and admit only when asked that it has no GPU.
        let count = call!(this.hipInit(0)).and_then(|()| call!(this.hipGetDeviceCount(out)));
        #[allow(non_upper_case_globals)]
        let count: c_int = count.map_err(|error| match error {
            Error::Call { code: hipErrorNoDevice | hipErrorInvalidDevice, .. } => no_device(),
            other => other,
        })?;
        let version: c_int = call!(this.hipRuntimeGetVersion(out))?;
        this.version = Version::new(version as u32 / 10_000_000, version as u32 / 100_000 % 100);
        if this.version < OLDEST {
            let problem = format!("AMD's driver is too old: it has HIP {}, not {OLDEST}", this.version);
            return Err(Error::missing(problem, INSTALL));
        }
        this.polls_by_time = DEAF_TO_RELAXED_MODE.contains(&version);
        this.hsa = loaded_hsa();
        this.device_count = count as u32;
        if count == 0 { Err(no_device()) } else { Ok(this) }
    }

    /// HSA is asked, since any call to HIP would start it.
    pub fn is_running() -> bool {
        // Any address but null will do.
        loaded_hsa().is_some_and(|hsa| pointer_info(&hsa, 1).is_some())
    }

    #[inline]
    pub(super) fn check(&self, call: &'static str, code: c_int) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(call, code)) }
    }

    #[cold]
    fn error(&self, call: &'static str, code: c_int) -> Error {
        self.forget_error();
        if code == hipErrorOutOfMemory {
            return Error::OutOfMemory { call };
        }
        // SAFETY: HIP returns a static string for any code.
        Error::Call { call, code, message: unsafe { text((self.sys.hipGetErrorString)(code)) } }
    }

    /// HIP remembers a thread's last error, and torch would raise ours as its own.
    fn forget_error(&self) {
        // SAFETY: the call takes nothing.
        unsafe { (self.sys.hipGetLastError)() };
    }

    /// Whether a call succeeded, where the code `no` is an answer and not a failure.
    fn answer(&self, call: &'static str, code: c_int, no: c_int) -> Result<bool> {
        if code == no {
            self.forget_error();
            return Ok(false);
        }
        self.check(call, code).map(|()| true)
    }

    fn pci_address(&self, ordinal: u32) -> Result<String> {
        let mut address = [0u8; 32];
        call!(self.hipDeviceGetPCIBusId(address.as_mut_ptr().cast(), address.len() as c_int, ordinal as c_int))?;
        Ok(text_in(&address))
    }

    fn ask_hsa(&self, address: u64) -> Option<(&HsaFunctions, hsa_amd_pointer_info_t)> {
        let hsa = self.hsa.as_ref()?;
        Some((hsa, pointer_info(hsa, address)?))
    }

    /// `likely` is tried first, since the partitions of one card are all plugged in at one place.
    fn owner(&self, hsa: &HsaFunctions, agent: u64, likely: Option<u32>) -> Owner {
        let attribute = |which| {
            let mut value = 0u32;
            // SAFETY: HSA checks the agent, and each of these attributes has 32 bits.
            (unsafe { (hsa.hsa_agent_get_info)(agent, which, (&raw mut value).cast()) } == 0).then_some(value)
        };
        // An owner that HSA will not describe is a GPU that is hidden from this process.
        if attribute(HSA_AGENT_INFO_DEVICE).is_some_and(|kind| kind != HSA_DEVICE_TYPE_GPU) {
            return Owner::Host;
        }
        // HSA and HIP may number the GPUs differently, but agree on where each is plugged in.
        let Some((domain, place)) = attribute(HSA_AMD_AGENT_INFO_DOMAIN).zip(attribute(HSA_AMD_AGENT_INFO_BDFID))
        else {
            return Owner::Gpu(None);
        };
        let slot = format!("{domain:04x}:{:02x}:{:02x}.", place >> 8 & 0xff, place >> 3 & 0x1f);
        let is_there = |&ordinal: &u32| self.pci_address(ordinal).is_ok_and(|address| address.starts_with(&slot));
        Owner::Gpu(likely.into_iter().chain(0..self.device_count).find(is_there))
    }
}

/// The copy that HIP itself has loaded.
fn loaded_hsa() -> Option<HsaFunctions> {
    Library::loaded("libhsa-runtime64.so").find_map(|library| HsaFunctions::bind(&library, INSTALL).ok())
}

fn pointer_info(hsa: &HsaFunctions, address: u64) -> Option<hsa_amd_pointer_info_t> {
    let mut info = hsa_amd_pointer_info_t { size: size_of::<hsa_amd_pointer_info_t>() as u32, ..Default::default() };
    // SAFETY: HSA writes at most `info.size` bytes, and takes null for the list of agents. Before it
    // has started, it only fails.
    let code = unsafe { (hsa.hsa_amd_pointer_info)(address, &mut info, null(), null_mut(), null_mut()) };
    (code == 0).then_some(info)
}

impl Driver for Hip {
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
        let device = ordinal as c_int;
        let attribute = |which| call!(self.hipDeviceGetAttribute(out, which, device)).map(|value: c_int| value as u32);
        // SAFETY: the struct is integers, for which zero is valid.
        let mut properties: hipDeviceProp_t = unsafe { std::mem::zeroed() };
        call!(self.hipGetDeviceProperties(&mut properties, device))?;
        Ok(DeviceInfo {
            name: text_in(&properties.name),
            architecture: text_in(&properties.gcnArchName),
            pci_address: self.pci_address(ordinal)?,
            memory_bytes: properties.totalGlobalMem as u64,
            multiprocessors: attribute(hipDeviceAttributeMultiprocessorCount)?,
            wave_size: attribute(hipDeviceAttributeWarpSize)?,
            shared_bytes: attribute(hipDeviceAttributeMaxSharedMemoryPerBlock)?,
        })
    }

    fn context(&self, ordinal: u32) -> Result<RawContext> {
        Ok(RawContext(ordinal as usize))
    }

    fn has_context(&self, _: u32) -> Result<bool> {
        Ok(true)
    }

    fn current_context(&self) -> Result<Option<RawContext>> {
        call!(self.hipGetDevice(out)).map(|device: c_int| Some(RawContext(device as usize)))
    }

    unsafe fn set_context(&self, context: Option<RawContext>) -> Result<()> {
        call!(self.hipSetDevice(context.unwrap_or_default().0 as c_int))
    }

    unsafe fn synchronize_device(&self) -> Result<()> {
        call!(self.hipDeviceSynchronize())
    }

    unsafe fn allocate(&self, bytes: usize) -> Result<u64> {
        call!(self.hipMalloc(out, bytes))
    }

    unsafe fn allocate_managed(&self, bytes: usize) -> Result<u64> {
        // Out of memory, HIP 5.2 succeeds with its placeholder for an address.
        const PLACEHOLDER: u64 = 1;
        match call!(self.hipMallocManaged(out, bytes, hipMemAttachGlobal))? {
            PLACEHOLDER => Err(Error::OutOfMemory { call: "hipMallocManaged" }),
            address => Ok(address),
        }
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        call!(self.hipFree(address))
    }

    unsafe fn allocate_pinned(&self, bytes: usize, coherence: Coherence) -> Result<u64> {
        // Always named: left out, it would follow HIP_HOST_COHERENT.
        let coherence = match coherence {
            Coherence::Coherent => hipHostMallocCoherent,
            Coherence::NonCoherent => hipHostMallocNonCoherent,
        };
        call!(self.hipHostMalloc(out, bytes, hipHostMallocPortable | hipHostMallocMapped | coherence))
    }

    unsafe fn free_pinned(&self, address: u64) -> Result<()> {
        call!(self.hipHostFree(address))
    }

    unsafe fn register(&self, address: u64, bytes: usize) -> Result<()> {
        // The range is valid, so this is how HIP says that the system would not pin it.
        #[allow(non_upper_case_globals)]
        match call!(self.hipHostRegister(address, bytes, hipHostRegisterPortable | hipHostRegisterMapped)) {
            Err(Error::Call { call, code: hipErrorInvalidValue, .. }) => Err(Error::OutOfMemory { call }),
            other => other,
        }
    }

    unsafe fn unregister(&self, address: u64) -> Result<()> {
        call!(self.hipHostUnregister(address))
    }

    unsafe fn device_address(&self, address: u64) -> Result<u64> {
        call!(self.hipHostGetDevicePointer(out, address, 0))
    }

    fn pinned_end(&self, address: u64) -> Option<u64> {
        let end_of =
            |start: u64, bytes: usize| Some(start + bytes as u64).filter(|&end| (start..end).contains(&address));
        let (_, info) = self.ask_hsa(address)?;
        // Where Linux registers memory itself, as shared virtual memory, only HIP has a record. Of its two
        // answers, one has no start for such memory, and the other only 32 bits of the length.
        end_of(info.hostBaseAddress, info.sizeInBytes).or_else(|| {
            let (mut start, mut bytes) = (0u64, 0);
            call!(self.hipMemGetAddressRange(&mut 0, &mut bytes, address)).ok()?;
            call!(self.hipPointerGetAttribute(
                (&raw mut start).cast(),
                HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                address
            ))
            .ok()?;
            end_of(start, bytes)
        })
    }

    fn pointer(&self, address: u64) -> Result<RawPointer> {
        let mut answer = hipPointerAttribute_t::default();
        // SAFETY: HIP only looks the address up, and writes to a local.
        let code = unsafe { (self.sys.hipPointerGetAttributes)(&mut answer, address) };
        // "Out of memory" means that HIP has no view of it for the current GPU.
        let unknown = if code == hipErrorOutOfMemory { code } else { hipErrorInvalidValue };
        let answered = self.answer("hipPointerGetAttributes", code, unknown)?;
        let known = answered.then(|| interpret_hip(self.version, answer)).flatten();
        Ok(reconcile(known, || {
            let Some((hsa, info)) = self.ask_hsa(address) else { return RawPointer::HOST };
            interpret_hsa(address, info, |agent| self.owner(hsa, agent, known.and_then(|known| known.ordinal)))
        }))
    }

    unsafe fn create_stream(&self) -> Result<RawStream> {
        call!(self.hipStreamCreateWithFlags(out, hipStreamNonBlocking))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        // Destroying waits for the work anyway, but meanwhile HIP 6 ignores waits for the stream's events.
        let waited = call!(self.hipStreamSynchronize(stream));
        call!(self.hipStreamDestroy(stream)).and(waited)
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        call!(self.hipStreamSynchronize(stream))
    }

    unsafe fn is_idle(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the caller vouches for the stream.
        self.answer("hipStreamQuery", unsafe { (self.sys.hipStreamQuery)(stream) }, hipErrorNotReady)
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        // The null stream cannot capture, and HIP 5 refuses the question.
        let mut status = 0;
        if stream.0 != 0 {
            call!(self.hipStreamIsCapturing(stream, &mut status))?;
        }
        Ok(status != 0)
    }

    unsafe fn swap_capture_mode(&self, mut mode: CaptureMode) -> Result<CaptureMode> {
        if let Some(exchange) = self.sys.hipThreadExchangeStreamCaptureMode {
            // SAFETY: the call reads and writes a local.
            self.check("hipThreadExchangeStreamCaptureMode", unsafe { exchange(&mut mode) })?;
        }
        Ok(mode)
    }

    unsafe fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        call!(self.hipStreamWaitEvent(stream, event, 0))
    }

    unsafe fn create_event(&self, timed: bool, scope: Scope) -> Result<RawEvent> {
        // `hipEventReleaseToDevice` is accepted and ignored: a record fences to the system unless
        // it is told not to. Versions that lack the flag keep the fence, which is always safe.
        let unfenced = scope == Scope::Device && self.version >= Version::new(5, 7);
        let fence = if unfenced { hipEventDisableSystemFence } else { 0 };
        call!(
            self.hipEventCreateWithFlags(
                out,
                fence | if timed || self.polls_by_time { 0 } else { hipEventDisableTiming }
            )
        )
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        call!(self.hipEventDestroy(event))
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        call!(self.hipEventRecord(event, stream))
    }

    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the caller vouches for the event.
        let (call, code) = unsafe {
            match self.polls_by_time {
                true => ("hipEventElapsedTime", (self.sys.hipEventElapsedTime)(&mut 0.0, event, event)),
                false => ("hipEventQuery", (self.sys.hipEventQuery)(event)),
            }
        };
        self.answer(call, code, hipErrorNotReady)
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        if !self.polls_by_time {
            return call!(self.hipEventSynchronize(event));
        }
        let start = Instant::now();
        // SAFETY: the caller's conditions are the same.
        while !unsafe { self.is_complete(event) }? {
            // It spins at first, as HIP's own wait does.
            if start.elapsed() > Duration::from_millis(1) {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
        Ok(())
    }

    unsafe fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Result<f32> {
        call!(self.hipEventElapsedTime(out, start, end))
    }

    unsafe fn copy(&self, copy: RawCopy, stream: RawStream) -> Result<()> {
        call!(self.hipMemcpyAsync(copy.dst, copy.src, copy.bytes, hipMemcpyDefault, stream))
    }

    unsafe fn copy_to_device(&self, copy: RawCopy, stream: RawStream) -> Result<()> {
        call!(self.hipMemcpyAsync(copy.dst, copy.src, copy.bytes, hipMemcpyHostToDevice, stream))
    }

    unsafe fn copy_batch(&self, copies: &[RawCopy], stream: RawStream) -> Result<()> {
        // SAFETY: the caller's conditions are the same. Each of a batch's three lists has an entry for each copy.
        unsafe {
            let copy_all = match self.sys.hipMemcpyBatchAsync {
                // A graph would not capture a batch.
                Some(copy_all) if self.batches_copies() && !self.is_capturing(stream)? => copy_all,
                _ => return copies.iter().try_for_each(|&copy| self.copy(copy, stream)),
            };
            copies.chunks(MAX_BATCH).try_for_each(|batch| {
                let (mut dsts, mut srcs, mut sizes): (Vec<_>, Vec<_>, Vec<_>) =
                    batch.iter().map(|copy| (copy.dst, copy.src, copy.bytes)).collect();
                let (dsts, srcs, sizes) = (dsts.as_mut_ptr(), srcs.as_mut_ptr(), sizes.as_mut_ptr());
                // Not every version takes attributes. With none, the sources are read in the stream's order.
                let code = copy_all(dsts, srcs, sizes, batch.len(), null_mut(), &mut 0, 0, &mut 0, stream);
                self.check("hipMemcpyBatchAsync", code)
            })
        }
    }

    fn batches_copies(&self) -> bool {
        self.version >= FIRST_TO_BATCH && self.sys.hipMemcpyBatchAsync.is_some()
    }

    unsafe fn copy_strided(&self, copy: RawStridedCopy, stream: RawStream) -> Result<()> {
        let RawStridedCopy { first: RawCopy { dst, src, bytes }, rows, dst_pitch, src_pitch } = copy;
        call!(self.hipMemcpy2DAsync(dst, dst_pitch, src, src_pitch, bytes, rows, hipMemcpyDefault, stream))
    }

    unsafe fn fill(&self, address: u64, byte: u8, bytes: usize, stream: RawStream) -> Result<()> {
        // HIP 5.2 fills far past the end of a range that stops short of its first 8-byte boundary.
        if self.version.major < 6 && (bytes as u64) < address.wrapping_neg() % 8 {
            static RUNS: LazyLock<[[u8; 8]; 256]> = LazyLock::new(|| std::array::from_fn(|byte| [byte as u8; 8]));
            let run = RUNS[usize::from(byte)].as_ptr() as u64;
            return call!(self.hipMemcpyAsync(address, run, bytes, hipMemcpyDefault, stream));
        }
        call!(self.hipMemsetAsync(address, byte.into(), bytes, stream))
    }

    unsafe fn load_module(&self, code: &[u8]) -> Result<RawModule> {
        call!(self.hipModuleLoadData(out, code.as_ptr().cast()))
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        call!(self.hipModuleUnload(module))
    }

    unsafe fn function(&self, module: RawModule, name: &CStr) -> Result<RawFunction> {
        call!(self.hipModuleGetFunction(out, module, name.as_ptr()))
    }

    unsafe fn variable(&self, module: RawModule, name: &CStr) -> Result<u64> {
        call!(self.hipModuleGetGlobal(out, &mut 0, module, name.as_ptr()))
    }

    unsafe fn max_threads(&self, function: RawFunction) -> Result<u32> {
        call!(self.hipFuncGetAttribute(out, HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function))
            .map(|threads: c_int| threads as u32)
    }

    unsafe fn static_shared_bytes(&self, function: RawFunction) -> Result<u32> {
        call!(self.hipFuncGetAttribute(out, HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
            .map(|bytes: c_int| bytes as u32)
    }

    unsafe fn allow_shared_bytes(&self, _: RawFunction, _: u32) -> Result<()> {
        // Any kernel may have all that there is.
        Ok(())
    }

    unsafe fn launch(
        &self,
        function: RawFunction,
        RawGrid { blocks, threads, shared_bytes: shared }: RawGrid,
        parameter: *const c_void,
        stream: RawStream,
    ) -> Result<()> {
        // HIP 5.2 would run the kernel at once, and leave it out of the graph.
        // SAFETY: the caller vouches for the stream.
        if self.version.major < 6 && unsafe { self.is_capturing(stream) }? {
            return Err(Error::missing("HIP 5 cannot capture this kernel in a graph", "install ROCm 6 or later"));
        }
        let mut parameters = parameter.cast_mut();
        let (parameters, extra) = (&raw mut parameters, null_mut());
        call!(self.hipModuleLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, stream, parameters, extra))
    }
}
