//! What we use of `hip_runtime_api.h`, `hiprtc.h`, `amd_comgr.h` and `hsa_ext_amd.h`, under the headers' names.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::library::functions;
use crate::rtc::{RawProgram, Strings};
use crate::{CaptureMode, RawEvent, RawFunction, RawModule, RawStream};

pub const hipErrorInvalidValue: c_int = 1;
pub const hipErrorOutOfMemory: c_int = 2;
pub const hipErrorNoDevice: c_int = 100;
pub const hipErrorInvalidDevice: c_int = 101;
pub const hipErrorNotReady: c_int = 600;

pub const hipDeviceAttributeMultiprocessorCount: c_int = 63;
pub const hipDeviceAttributeMaxSharedMemoryPerBlock: c_int = 74;
pub const hipDeviceAttributeWarpSize: c_int = 87;
pub const HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR: c_int = 11;
pub const HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: c_int = 0;
pub const HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: c_int = 1;

pub const hipMemAttachGlobal: c_uint = 1;
pub const hipHostMallocPortable: c_uint = 1;
pub const hipHostMallocMapped: c_uint = 2;
pub const hipHostMallocCoherent: c_uint = 0x4000_0000;
pub const hipHostMallocNonCoherent: c_uint = 0x8000_0000;
pub const hipHostRegisterPortable: c_uint = 1;
pub const hipHostRegisterMapped: c_uint = 2;
pub const hipMemcpyDefault: c_int = 4;
pub const hipStreamNonBlocking: c_uint = 1;
pub const hipEventDisableTiming: c_uint = 2;
pub const hipEventDisableSystemFence: c_uint = 0x2000_0000;

/// `hipMemoryType`, which HIP 6 renumbered.
pub struct MemoryTypes {
    pub hipMemoryTypeHost: c_int,
    pub hipMemoryTypeDevice: c_int,
}

pub const MEMORY_TYPES_OF_5: MemoryTypes = MemoryTypes { hipMemoryTypeHost: 0, hipMemoryTypeDevice: 1 };
pub const MEMORY_TYPES_FROM_6: MemoryTypes = MemoryTypes { hipMemoryTypeHost: 1, hipMemoryTypeDevice: 2 };

pub const HSA_EXT_POINTER_TYPE_HSA: c_int = 1;
pub const HSA_EXT_POINTER_TYPE_LOCKED: c_int = 2;
pub const HSA_EXT_POINTER_TYPE_GRAPHICS: c_int = 3;
pub const HSA_EXT_POINTER_TYPE_IPC: c_int = 4;
pub const HSA_EXT_POINTER_TYPE_HSA_VMEM: c_int = 6;
pub const HSA_AGENT_INFO_DEVICE: c_int = 17;
pub const HSA_AMD_AGENT_INFO_BDFID: c_int = 0xA006;
pub const HSA_AMD_AGENT_INFO_DOMAIN: c_int = 0xA00F;
pub const HSA_DEVICE_TYPE_GPU: u32 = 1;

/// The layout that the plain `hipGetDeviceProperties` symbol fills in every version: that of HIP 5.
#[repr(C, align(8))]
pub struct hipDeviceProp_t {
    pub name: [u8; 256],
    pub totalGlobalMem: usize,
    pub _before: [u8; 132],
    pub gcnArchName: [u8; 256],
    pub _after: [u8; 140],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct hipPointerAttribute_t {
    pub r#type: c_int,
    pub device: c_int,
    pub devicePointer: u64,
    pub hostPointer: u64,
    pub isManaged: c_int,
    pub allocationFlags: c_uint,
}

/// The fields that every version has; `size` tells HSA where ours ends.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct hsa_amd_pointer_info_t {
    pub size: u32,
    pub r#type: c_int,
    pub agentBaseAddress: u64,
    pub hostBaseAddress: u64,
    pub sizeInBytes: usize,
    pub userData: u64,
    pub agentOwner: u64,
}

pub const hipErrorNotSupported: c_int = 801;
pub const hipDeviceAttributeMaxTexture2DWidth: c_int = 43;
pub const hipDeviceAttributeMaxTexture2DHeight: c_int = 44;
pub const hipDeviceAttributeImageSupport: c_int = 10014;
pub const hipMemcpyHostToDevice: c_int = 1;
pub const HIP_AD_FORMAT_FLOAT: c_int = 0x20;
pub const HIP_RESOURCE_TYPE_ARRAY: c_int = 0;
pub const HIP_TRSF_NORMALIZED_COORDINATES: c_uint = 2;
pub const HIP_TR_FILTER_MODE_POINT: c_int = 0;
pub const HIP_TR_FILTER_MODE_LINEAR: c_int = 1;
pub const HIP_TR_ADDRESS_MODE_WRAP: c_int = 0;
pub const HIP_TR_ADDRESS_MODE_CLAMP: c_int = 1;
pub const HIP_TR_ADDRESS_MODE_MIRROR: c_int = 2;
pub const HIP_TR_ADDRESS_MODE_BORDER: c_int = 3;

#[repr(C)]
pub struct HIP_ARRAY_DESCRIPTOR {
    pub Width: usize,
    pub Height: usize,
    pub Format: c_int,
    pub NumChannels: c_uint,
}

#[derive(Default)]
#[repr(C)]
pub struct HIP_RESOURCE_DESC {
    pub resType: c_int,
    #[doc(alias = "res.array.hArray")]
    pub hArray: u64,
    pub _rest: [u64; 16],
}

#[derive(Default)]
#[repr(C)]
pub struct HIP_TEXTURE_DESC {
    pub addressMode: [c_int; 3],
    pub filterMode: c_int,
    pub flags: c_uint,
    pub _rest: [c_int; 21],
}

functions! {
    Functions {
        fn hipInit(flags: c_uint) -> c_int;
        fn hipRuntimeGetVersion(version: *mut c_int) -> c_int;
        fn hipGetErrorString(code: c_int) -> *const c_char;
        fn hipGetLastError() -> c_int;

        fn hipGetDeviceCount(count: *mut c_int) -> c_int;
        fn hipGetDeviceProperties(properties: *mut hipDeviceProp_t, device: c_int) -> c_int;
        fn hipDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: c_int) -> c_int;
        fn hipDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int) -> c_int;
        fn hipGetDevice(device: *mut c_int) -> c_int;
        fn hipSetDevice(device: c_int) -> c_int;
        fn hipDeviceSynchronize() -> c_int;

        fn hipMalloc(address: *mut u64, bytes: usize) -> c_int;
        fn hipMallocManaged(address: *mut u64, bytes: usize, flags: c_uint) -> c_int;
        fn hipFree(address: u64) -> c_int;
        fn hipHostMalloc(address: *mut u64, bytes: usize, flags: c_uint) -> c_int;
        fn hipHostFree(address: u64) -> c_int;
        fn hipHostRegister(address: u64, bytes: usize, flags: c_uint) -> c_int;
        fn hipHostUnregister(address: u64) -> c_int;
        fn hipHostGetDevicePointer(device_address: *mut u64, address: u64, flags: c_uint) -> c_int;
        fn hipPointerGetAttributes(attributes: *mut hipPointerAttribute_t, address: u64) -> c_int;
        fn hipPointerGetAttribute(value: *mut c_void, attribute: c_int, address: u64) -> c_int;
        fn hipMemGetAddressRange(start: *mut u64, bytes: *mut usize, address: u64) -> c_int;

        fn hipStreamCreateWithFlags(stream: *mut RawStream, flags: c_uint) -> c_int;
        fn hipStreamDestroy(stream: RawStream) -> c_int;
        fn hipStreamSynchronize(stream: RawStream) -> c_int;
        fn hipStreamQuery(stream: RawStream) -> c_int;
        fn hipStreamIsCapturing(stream: RawStream, status: *mut c_int) -> c_int;
        fn hipStreamWaitEvent(stream: RawStream, event: RawEvent, flags: c_uint) -> c_int;

        fn hipEventCreateWithFlags(event: *mut RawEvent, flags: c_uint) -> c_int;
        fn hipEventDestroy(event: RawEvent) -> c_int;
        fn hipEventRecord(event: RawEvent, stream: RawStream) -> c_int;
        fn hipEventQuery(event: RawEvent) -> c_int;
        fn hipEventSynchronize(event: RawEvent) -> c_int;
        fn hipEventElapsedTime(ms: *mut f32, start: RawEvent, end: RawEvent) -> c_int;

        fn hipMemcpyAsync(dst: u64, src: u64, bytes: usize, kind: c_int, stream: RawStream) -> c_int;
        fn hipMemcpy2DAsync(
            dst: u64, dst_pitch: usize, src: u64, src_pitch: usize, width_bytes: usize, height: usize, kind: c_int,
            stream: RawStream
        ) -> c_int;
        fn hipMemsetAsync(address: u64, byte: c_int, bytes: usize, stream: RawStream) -> c_int;

        fn hipArrayCreate(array: *mut u64, description: *const HIP_ARRAY_DESCRIPTOR) -> c_int;
        fn hipArrayDestroy(array: u64) -> c_int;
        fn hipMemcpy2DToArrayAsync(
            array: u64, x_bytes: usize, y: usize, src: u64, src_pitch: usize, width_bytes: usize, height: usize,
            kind: c_int, stream: RawStream
        ) -> c_int;
        fn hipTexObjectCreate(
            texture: *mut u64, resource: *const HIP_RESOURCE_DESC, description: *const HIP_TEXTURE_DESC,
            view: *const c_void
        ) -> c_int;
        fn hipTexObjectDestroy(texture: u64) -> c_int;

        fn hipModuleLoadData(module: *mut RawModule, code: *const c_void) -> c_int;
        fn hipModuleUnload(module: RawModule) -> c_int;
        fn hipModuleGetFunction(function: *mut RawFunction, module: RawModule, name: *const c_char) -> c_int;
        fn hipModuleGetGlobal(address: *mut u64, bytes: *mut usize, module: RawModule, name: *const c_char) -> c_int;
        fn hipFuncGetAttribute(value: *mut c_int, attribute: c_int, function: RawFunction) -> c_int;
        fn hipModuleLaunchKernel(
            function: RawFunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
            stream: RawStream, parameters: *mut *mut c_void, extra: *mut *mut c_void
        ) -> c_int;
    }
    optional {
        fn hipThreadExchangeStreamCaptureMode(mode: *mut CaptureMode) -> c_int;
        fn hipMemcpyBatchAsync(
            dsts: *mut u64, srcs: *mut u64, sizes: *mut usize, count: usize, attributes: *mut c_void,
            attribute_starts: *mut usize, attribute_count: usize, failed: *mut usize, stream: RawStream
        ) -> c_int;
    }
}

functions! {
    HsaFunctions {
        fn hsa_amd_pointer_info(
            address: u64, info: *mut hsa_amd_pointer_info_t,
            allocate: *const c_void, agent_count: *mut u32, agents: *mut *mut u64
        ) -> c_int;
        fn hsa_agent_get_info(agent: u64, attribute: c_int, value: *mut c_void) -> c_int;
    }
}

functions! {
    CompilerFunctions {
        fn hiprtcCreateProgram(
            program: *mut RawProgram, source: *const c_char, name: *const c_char,
            header_count: c_int, headers: Strings, header_names: Strings
        ) -> c_int;
        fn hiprtcCompileProgram(program: RawProgram, option_count: c_int, options: Strings) -> c_int;
        fn hiprtcGetProgramLogSize(program: RawProgram, bytes: *mut usize) -> c_int;
        fn hiprtcGetProgramLog(program: RawProgram, log: *mut c_char) -> c_int;
        fn hiprtcGetCodeSize(program: RawProgram, bytes: *mut usize) -> c_int;
        fn hiprtcGetCode(program: RawProgram, code: *mut c_char) -> c_int;
        fn hiprtcDestroyProgram(program: *mut RawProgram) -> c_int;
    }
}

functions! {
    ComgrFunctions {
        fn amd_comgr_get_isa_metadata(isa: *const c_char, metadata: *mut u64) -> c_int;
        fn amd_comgr_destroy_metadata(metadata: u64) -> c_int;
    }
}
