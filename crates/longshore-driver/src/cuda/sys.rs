//! What we use of `cuda.h` and `nvrtc.h`, under the headers' names.

#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::library::functions;
use crate::rtc::{RawProgram, Strings};
use crate::{CaptureMode, RawContext, RawEvent, RawFunction, RawModule, RawStream};

pub const CUDA_ERROR_INVALID_VALUE: c_int = 1;
pub const CUDA_ERROR_OUT_OF_MEMORY: c_int = 2;
pub const CUDA_ERROR_NOT_INITIALIZED: c_int = 3;
pub const CUDA_ERROR_STUB_LIBRARY: c_int = 34;
pub const CUDA_ERROR_NO_DEVICE: c_int = 100;
pub const CUDA_ERROR_INVALID_CONTEXT: c_int = 201;
pub const CUDA_ERROR_NOT_READY: c_int = 600;

pub const CU_DEVICE_ATTRIBUTE_WARP_SIZE: c_int = 10;
pub const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
pub const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_int = 76;
pub const CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_int = 97;
pub const CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: c_int = 0;
pub const CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: c_int = 1;
pub const CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;

pub const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
pub const CU_POINTER_ATTRIBUTE_DEVICE_POINTER: c_int = 3;
pub const CU_POINTER_ATTRIBUTE_IS_MANAGED: c_int = 8;
pub const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
pub const CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: c_int = 11;
pub const CU_POINTER_ATTRIBUTE_RANGE_SIZE: c_int = 12;
pub const CU_MEMORYTYPE_HOST: c_uint = 1;
pub const CU_MEMORYTYPE_DEVICE: c_uint = 2;
pub const CU_MEMORYTYPE_UNIFIED: c_uint = 4;

pub const CU_MEM_ATTACH_GLOBAL: c_uint = 1;
pub const CU_MEMHOSTALLOC_PORTABLE: c_uint = 1;
pub const CU_MEMHOSTALLOC_DEVICEMAP: c_uint = 2;
pub const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub const CU_MEMHOSTREGISTER_DEVICEMAP: c_uint = 2;
pub const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub const CU_EVENT_DISABLE_TIMING: c_uint = 2;
pub const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: c_int = 1;

#[derive(Default)]
#[repr(C)]
pub struct CUmemcpyAttributes {
    pub srcAccessOrder: c_int,
    pub srcLocHint: [c_int; 2],
    pub dstLocHint: [c_int; 2],
    pub flags: c_uint,
}

pub const CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_WIDTH: c_int = 22;
pub const CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_HEIGHT: c_int = 23;
pub const CU_MEMORYTYPE_ARRAY: c_uint = 3;
pub const CU_AD_FORMAT_FLOAT: c_int = 0x20;
pub const CU_RESOURCE_TYPE_ARRAY: c_int = 0;
pub const CU_TRSF_NORMALIZED_COORDINATES: c_uint = 2;
pub const CU_TR_FILTER_MODE_POINT: c_int = 0;
pub const CU_TR_FILTER_MODE_LINEAR: c_int = 1;
pub const CU_TR_ADDRESS_MODE_WRAP: c_int = 0;
pub const CU_TR_ADDRESS_MODE_CLAMP: c_int = 1;
pub const CU_TR_ADDRESS_MODE_MIRROR: c_int = 2;
pub const CU_TR_ADDRESS_MODE_BORDER: c_int = 3;

#[repr(C)]
pub struct CUDA_ARRAY_DESCRIPTOR {
    pub Width: usize,
    pub Height: usize,
    pub Format: c_int,
    pub NumChannels: c_uint,
}

#[derive(Default)]
#[repr(C)]
pub struct CUDA_RESOURCE_DESC {
    pub resType: c_int,
    #[doc(alias = "res.array.hArray")]
    pub hArray: u64,
    pub _rest: [u64; 16],
}

#[derive(Default)]
#[repr(C)]
pub struct CUDA_TEXTURE_DESC {
    pub addressMode: [c_int; 3],
    pub filterMode: c_int,
    pub flags: c_uint,
    pub _rest: [c_int; 21],
}

#[derive(Default)]
#[repr(C)]
pub struct CUDA_MEMCPY2D {
    pub _srcOrigin: [usize; 2],
    pub srcMemoryType: c_uint,
    pub srcHost: u64,
    pub srcDevice: u64,
    pub _srcArray: u64,
    pub srcPitch: usize,
    pub _dstOrigin: [usize; 2],
    pub dstMemoryType: c_uint,
    pub _dstHost: u64,
    pub dstDevice: u64,
    pub dstArray: u64,
    pub dstPitch: usize,
    pub WidthInBytes: usize,
    pub Height: usize,
}

functions! {
    Functions {
        fn cuInit(flags: c_uint) -> c_int;
        fn cuDriverGetVersion(version: *mut c_int) -> c_int;
        fn cuGetErrorString(code: c_int, text: *mut *const c_char) -> c_int;

        fn cuDeviceGetCount(count: *mut c_int) -> c_int;
        fn cuDeviceGet(device: *mut c_int, ordinal: c_int) -> c_int;
        fn cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int) -> c_int;
        fn cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: c_int) -> c_int;
        fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int) -> c_int;
        fn cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int) -> c_int;
        fn cuDevicePrimaryCtxRetain(context: *mut RawContext, device: c_int) -> c_int;
        fn cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, active: *mut c_int) -> c_int;
        fn cuCtxGetCurrent(context: *mut RawContext) -> c_int;
        fn cuCtxSetCurrent(context: RawContext) -> c_int;
        fn cuCtxSynchronize() -> c_int;

        fn cuMemAlloc_v2(address: *mut u64, bytes: usize) -> c_int;
        fn cuMemAllocManaged(address: *mut u64, bytes: usize, flags: c_uint) -> c_int;
        fn cuMemFree_v2(address: u64) -> c_int;
        fn cuMemHostAlloc(address: *mut u64, bytes: usize, flags: c_uint) -> c_int;
        fn cuMemFreeHost(address: u64) -> c_int;
        fn cuMemHostRegister_v2(address: u64, bytes: usize, flags: c_uint) -> c_int;
        fn cuMemHostUnregister(address: u64) -> c_int;
        fn cuMemHostGetDevicePointer_v2(device_address: *mut u64, address: u64, flags: c_uint) -> c_int;
        fn cuPointerGetAttributes(count: c_uint, attributes: *mut c_int, values: *mut *mut c_void, address: u64) -> c_int;

        fn cuStreamCreate(stream: *mut RawStream, flags: c_uint) -> c_int;
        fn cuStreamDestroy_v2(stream: RawStream) -> c_int;
        fn cuStreamSynchronize(stream: RawStream) -> c_int;
        fn cuStreamQuery(stream: RawStream) -> c_int;
        fn cuStreamIsCapturing(stream: RawStream, status: *mut c_int) -> c_int;
        fn cuThreadExchangeStreamCaptureMode(mode: *mut CaptureMode) -> c_int;
        fn cuStreamWaitEvent(stream: RawStream, event: RawEvent, flags: c_uint) -> c_int;

        fn cuEventCreate(event: *mut RawEvent, flags: c_uint) -> c_int;
        fn cuEventDestroy_v2(event: RawEvent) -> c_int;
        fn cuEventRecord(event: RawEvent, stream: RawStream) -> c_int;
        fn cuEventQuery(event: RawEvent) -> c_int;
        fn cuEventSynchronize(event: RawEvent) -> c_int;
        fn cuEventElapsedTime(ms: *mut f32, start: RawEvent, end: RawEvent) -> c_int;

        fn cuMemcpyAsync(dst: u64, src: u64, bytes: usize, stream: RawStream) -> c_int;
        fn cuMemcpyHtoDAsync_v2(dst: u64, src: u64, bytes: usize, stream: RawStream) -> c_int;
        fn cuMemsetD8Async(address: u64, byte: u8, bytes: usize, stream: RawStream) -> c_int;

        fn cuArrayCreate_v2(array: *mut u64, description: *const CUDA_ARRAY_DESCRIPTOR) -> c_int;
        fn cuArrayDestroy(array: u64) -> c_int;
        fn cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: RawStream) -> c_int;
        fn cuTexObjectCreate(
            texture: *mut u64, resource: *const CUDA_RESOURCE_DESC, description: *const CUDA_TEXTURE_DESC,
            view: *const c_void
        ) -> c_int;
        fn cuTexObjectDestroy(texture: u64) -> c_int;

        fn cuModuleLoadData(module: *mut RawModule, code: *const c_void) -> c_int;
        fn cuModuleUnload(module: RawModule) -> c_int;
        fn cuModuleGetFunction(function: *mut RawFunction, module: RawModule, name: *const c_char) -> c_int;
        fn cuModuleGetGlobal_v2(address: *mut u64, bytes: *mut usize, module: RawModule, name: *const c_char) -> c_int;
        fn cuFuncGetAttribute(value: *mut c_int, attribute: c_int, function: RawFunction) -> c_int;
        fn cuFuncSetAttribute(function: RawFunction, attribute: c_int, value: c_int) -> c_int;
        fn cuLaunchKernel(
            function: RawFunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
            stream: RawStream, parameters: *mut *mut c_void, extra: *mut *mut c_void
        ) -> c_int;
    }
    optional {
        // From 12.8.
        fn cuMemcpyBatchAsync(
            dsts: *mut u64, srcs: *mut u64, sizes: *mut usize, count: usize,
            attributes: *mut CUmemcpyAttributes, attribute_starts: *mut usize, attribute_count: usize,
            failed: *mut usize, stream: RawStream
        ) -> c_int;
        // From 13.0.
        fn cuMemcpyBatchAsync_v2(
            dsts: *mut u64, srcs: *mut u64, sizes: *mut usize, count: usize,
            attributes: *mut CUmemcpyAttributes, attribute_starts: *mut usize, attribute_count: usize,
            stream: RawStream
        ) -> c_int;
    }
}

functions! {
    CompilerFunctions {
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> c_int;
        fn nvrtcGetNumSupportedArchs(count: *mut c_int) -> c_int;
        fn nvrtcGetSupportedArchs(architectures: *mut c_int) -> c_int;
        fn nvrtcCreateProgram(
            program: *mut RawProgram, source: *const c_char, name: *const c_char,
            header_count: c_int, headers: Strings, header_names: Strings
        ) -> c_int;
        fn nvrtcCompileProgram(program: RawProgram, option_count: c_int, options: Strings) -> c_int;
        fn nvrtcGetProgramLogSize(program: RawProgram, bytes: *mut usize) -> c_int;
        fn nvrtcGetProgramLog(program: RawProgram, log: *mut c_char) -> c_int;
        fn nvrtcGetCUBINSize(program: RawProgram, bytes: *mut usize) -> c_int;
        fn nvrtcGetCUBIN(program: RawProgram, code: *mut c_char) -> c_int;
        fn nvrtcDestroyProgram(program: *mut RawProgram) -> c_int;
    }
}
