//! What an address is, whoever allocated it.

mod common;

use std::ffi::{c_int, c_void};

use common::{Checksum, checksums};
use libloading::os::unix::Library;
use longshore_runtime::MemoryKind::{self, Host, Managed, Pinned};
use longshore_runtime::{ArgumentHint, Buffer, Device, Stream, Vendor};
use longshore_testing::{all_gpus, alone, driver_function, gpu, skip};
use longshore_virtual_gpu::VirtualGpu;

fn ask(gpu: Device, address: u64) -> (MemoryKind, Option<Device>, Option<u64>) {
    gpu.pointer(address).map(|pointer| (pointer.kind, pointer.device, pointer.device_address)).unwrap()
}

fn nvidia() -> Option<Device> {
    let found = all_gpus().into_iter().find(|gpu| gpu.properties().vendor == Some(Vendor::Nvidia));
    found.or_else(|| {
        skip("it needs an NVIDIA GPU");
        None
    })
}

#[test]
fn ordinary_null_and_wild_addresses_are_host_memory() {
    let (on_heap, on_stack) = (vec![0u8; 4096], 0u8);
    for gpu in all_gpus().into_iter().chain([Device::cpu()]) {
        for address in [on_heap.as_ptr() as u64, &raw const on_stack as u64, 0, 1, 1 << 60, u64::MAX] {
            assert_eq!(ask(gpu, address), (Host, None, None), "{address:#x} on {gpu}");
        }
    }
}

#[test]
fn every_gpu_knows_every_byte_of_every_kind() {
    let Some(first) = gpu() else { return };
    let gpus: Vec<_> =
        all_gpus().into_iter().filter(|gpu| gpu.properties().vendor == first.properties().vendor).collect();
    let kinds = [Device::allocate, Device::allocate_managed, Device::allocate_pinned, Device::allocate_registered];
    let buffers: Vec<_> = gpus.iter().flat_map(|&owner| kinds.map(|allocate| allocate(owner, 8192).unwrap())).collect();
    for (buffer, &asked) in buffers.iter().flat_map(|buffer| gpus.iter().map(move |gpu| (buffer, gpu))) {
        let owner = (buffer.kind() == MemoryKind::Device).then_some(buffer.device());
        for offset in [0, 4100, 8191] {
            let in_kernel = buffer.address_on(owner.unwrap_or(asked)).unwrap() + offset;
            assert_eq!(ask(asked, buffer.address() + offset), (buffer.kind(), owner, Some(in_kernel)), "{buffer:?}");
        }
    }
}

#[test]
fn a_kernel_reaches_host_memory_at_the_address_that_is_reported() {
    let Some(gpu) = gpu() else { return };
    let (stream, kernel) = (Stream::new(gpu).unwrap(), Checksum::<511>::new(gpu).unwrap());
    for allocate in [Device::allocate_managed, Device::allocate_pinned, Device::allocate_registered] {
        let ours = allocate(gpu, 8192).unwrap();
        // SAFETY: the clone keeps the memory.
        let foreign = unsafe { Buffer::from_raw(gpu, ours.address() + 4104, 8, ours.clone()) }.unwrap();
        assert_eq!(foreign.kind(), ours.kind());
        stream.write(&foreign, &[0u64]).unwrap();
        let expected = kernel.launch(&stream, ArgumentHint::None, &foreign, 0).unwrap();
        assert_eq!(checksums(&stream, &ours.slice(4104, 8).unwrap()), [expected], "{ours:?}");
    }
}

/// # Safety
/// `F` is the type of HSA's function `name`.
unsafe fn hsa<F: Copy>(name: &str) -> F {
    // SAFETY: the virtual GPU's library is never unloaded.
    unsafe { *Library::new("libhsa-runtime64.so.1").unwrap().get(name).unwrap() }
}

/// The first memory pool of each HSA agent: the CPU's, and then each GPU's.
fn hsa_pools() -> Vec<u64> {
    type Visit = extern "C" fn(u64, &mut Vec<u64>) -> c_int;
    extern "C" fn collect(handle: u64, handles: &mut Vec<u64>) -> c_int {
        handles.push(handle);
        0
    }
    let mut agents = Vec::new();
    // SAFETY: these are the types in HSA's headers.
    unsafe {
        hsa::<extern "C" fn(Visit, &mut Vec<u64>) -> c_int>("hsa_iterate_agents")(collect, &mut agents);
        let pools_of = hsa::<extern "C" fn(u64, Visit, &mut Vec<u64>) -> c_int>("hsa_amd_agent_iterate_memory_pools");
        let first_pool = |agent| {
            let mut pools = Vec::new();
            pools_of(agent, collect, &mut pools);
            pools[0]
        };
        agents.into_iter().map(first_pool).collect()
    }
}

#[test]
fn hsa_knows_memory_that_hip_did_not_allocate() {
    let (Some(_), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    type Allocate = extern "C" fn(u64, usize, u32, &mut u64) -> c_int;
    type Lock = extern "C" fn(u64, usize, *const c_void, c_int, u64, u32, &mut u64) -> c_int;
    // SAFETY: these are the types in HSA's headers.
    let (allocate, lock): (Allocate, Lock) =
        unsafe { (hsa("hsa_amd_memory_pool_allocate"), hsa("hsa_amd_memory_lock_to_pool")) };
    let (pools, mut address) = (hsa_pools(), 0);
    for (&pool, owner) in pools.iter().zip([None].into_iter().chain(all_gpus().into_iter().map(Some))) {
        assert_eq!(allocate(pool, 4096, 0, &mut address), 0);
        let kind = if owner.is_some() { MemoryKind::Device } else { Pinned };
        assert_eq!(ask(gpu, address + 9), (kind, owner, Some(address + 9)));
    }
    let host = vec![0u8; 4096].leak().as_ptr() as u64;
    assert_eq!(lock(host, 4096, std::ptr::null(), 0, pools[0], 0, &mut address), 0);
    // HSA keeps no record of what it locks through SVM. Such memory counts as ordinary, which is safe.
    let has_svm = std::env::var("VGPU_SVM").is_ok_and(|value| value == "1");
    assert_eq!(ask(gpu, host + 9), if has_svm { (Host, None, None) } else { (Pinned, None, Some(address + 9)) });
}

#[test]
fn managed_memory_is_right_under_both_of_hsas_answers() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    let (ours, foreign) = (gpu.allocate_managed(4096).unwrap(), Device::cpu().allocate(4096).unwrap());
    // SAFETY: this is the type in HSA's header.
    let open_to_gpus: extern "C" fn(u64, usize, *const c_void, usize) -> c_int =
        unsafe { hsa("hsa_amd_svm_attributes_set") };
    assert_eq!(open_to_gpus(foreign.address(), 4096, std::ptr::null(), 0), 0);
    for reserved in [false, true] {
        rig.set_managed_is_reserved(reserved);
        assert_eq!(ask(gpu, ours.address() + 9), (Managed, None, Some(ours.address() + 9)));
        // HSA is asked about this one, and the virtual GPU aborts if it is then asked for the owner.
        // HIP 6 calls any reserved address device memory, and that word is not overruled.
        let kind = ask(gpu, foreign.address() + 9).0;
        assert!(kind == Host || reserved && kind == MemoryKind::Device, "{kind}");
    }
    // The virtual GPU would miss its unmapping, which is a raw system call, and mistake the address's next user.
    std::mem::forget(foreign);
}

#[test]
fn cuda_memory_with_no_context_has_its_gpu() {
    let Some(gpu) = nvidia() else { return };
    const CHUNK: usize = 2 << 20;
    let (stream, mut pooled, mut range) = (Stream::new(gpu).unwrap(), 0, 0);
    // SAFETY: these are the types in cuda.h. A `CUmemAllocationProp` starts with its type, its
    // handle types, and its location's type and ordinal; a `CUmemAccessDesc` is a location and flags.
    unsafe {
        let from_pool: extern "C" fn(&mut u64, usize, usize) -> c_int = driver_function(gpu, "cuMemAllocAsync", "");
        let reserve: extern "C" fn(&mut u64, usize, usize, u64, u64) -> c_int =
            driver_function(gpu, "cuMemAddressReserve", "");
        let create: extern "C" fn(&mut u64, usize, &[u64; 4], u64) -> c_int = driver_function(gpu, "cuMemCreate", "");
        let map: extern "C" fn(u64, usize, usize, u64, u64) -> c_int = driver_function(gpu, "cuMemMap", "");
        let allow: extern "C" fn(u64, usize, &[u32; 3], usize) -> c_int = driver_function(gpu, "cuMemSetAccess", "");

        assert_eq!([from_pool(&mut pooled, 4096, stream.as_raw()), reserve(&mut range, 3 * CHUNK, 0, 0, 0)], [0, 0]);
        // As torch's expandable segments: chunks side by side in one reserved range.
        for address in [range, range + CHUNK as u64] {
            let mut chunk = 0;
            assert_eq!(create(&mut chunk, CHUNK, &bytemuck::cast([1, 0, 1, gpu.ordinal(), 0, 0, 0, 0]), 0), 0);
            assert_eq!([map(address, CHUNK, 0, chunk, 0), allow(address, CHUNK, &[1, gpu.ordinal(), 3], 1)], [0, 0]);
        }
    }
    stream.synchronize().unwrap();
    for address in [pooled + 9, range, range + CHUNK as u64 + 9] {
        assert_eq!(ask(gpu, address), (MemoryKind::Device, Some(gpu), Some(address)));
    }
    // SAFETY: both chunks stay mapped.
    let across = unsafe { Buffer::from_raw(gpu, range + CHUNK as u64 - 4, 8, ()) }.unwrap();
    stream.write(&across, &[u64::MAX - 1]).unwrap();
    assert_eq!(stream.read::<u64>(&across).unwrap(), [u64::MAX - 1]);
}

#[test]
fn asking_starts_no_cuda_context() {
    let Some(gpu) = nvidia() else { return };
    alone(&[], || {
        let device = gpu.ordinal() as c_int;
        // SAFETY: these are the types in cuda.h.
        let (state, create, allocate, pin) = unsafe {
            (
                driver_function::<extern "C" fn(c_int, &mut u32, &mut c_int) -> c_int>(
                    gpu,
                    "cuDevicePrimaryCtxGetState",
                    "",
                ),
                driver_function::<extern "C" fn(&mut usize, u32, c_int) -> c_int>(gpu, "cuCtxCreate_v2", ""),
                driver_function::<extern "C" fn(&mut u64, usize) -> c_int>(gpu, "cuMemAlloc_v2", ""),
                driver_function::<extern "C" fn(&mut u64, usize, u32) -> c_int>(gpu, "cuMemHostAlloc", ""),
            )
        };
        assert_eq!(ask(gpu, 4096), (Host, None, None));
        // Another thread's own context stands for another GPU's.
        let allocate_elsewhere = move || {
            let (mut own, mut pinned) = (0, 0);
            assert_eq!([create(&mut 0, 0, device), allocate(&mut own, 64), pin(&mut pinned, 64, 1)], [0; 3]);
            (own, pinned)
        };
        let (own, pinned) = std::thread::spawn(allocate_elsewhere).join().unwrap();
        assert_eq!(ask(gpu, own), (MemoryKind::Device, Some(gpu), Some(own)));
        assert_eq!(ask(gpu, pinned), (Pinned, None, None));
        let mut active = 1;
        assert_eq!((state(device, &mut 0, &mut active), active), (0, 0));
    });
}
