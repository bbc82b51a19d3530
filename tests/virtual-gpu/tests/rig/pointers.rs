//! What a pointer is, for memory that only HSA knows or that has no owner.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use libloading::os::unix::Library;
use longshore_runtime::{Device, MemoryKind};
use longshore_virtual_gpu::VirtualGpu;

use crate::{amd, assert_caught};

/// Calls HSA as another library in the process would, and expects success.
macro_rules! hsa {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        // SAFETY: the types are those of HSA's headers, and the pointers are to live locals.
        let function = *unsafe { Library::this().get::<extern "C" fn($($type),*) -> i32>(stringify!($name)) }.unwrap();
        assert_eq!(function($($argument),*), 0);
    }};
}

type Collect = extern "C" fn(u64, &mut Vec<u64>) -> i32;

extern "C" fn collect(handle: u64, handles: &mut Vec<u64>) -> i32 {
    handles.push(handle);
    0
}

/// The first memory pool of the CPU (agent 0) or of a GPU.
fn pool(agent: usize) -> u64 {
    let (mut agents, mut pools) = (Vec::new(), Vec::new());
    hsa!(hsa_iterate_agents(collect => Collect, &mut agents => &mut Vec<u64>));
    hsa!(hsa_amd_agent_iterate_memory_pools(agents[agent] => u64, collect => Collect, &mut pools => &mut Vec<u64>));
    pools[0]
}

/// The type and the owner in `hsa_amd_pointer_info_t`.
fn type_and_owner(address: u64) -> (u64, u64) {
    let mut info = [48, 0, 0, 0, 0, 0];
    hsa!(hsa_amd_pointer_info(address => u64, &mut info => &mut [u64; 6], 0 => usize, 0 => usize, 0 => usize));
    (info[0] >> 32, info[5])
}

fn seen_by(gpu: Device, address: u64) -> (MemoryKind, Option<Device>, Option<u64>) {
    let pointer = gpu.pointer(address).unwrap();
    (pointer.kind, pointer.device, pointer.device_address)
}

#[test]
fn memory_that_hip_did_not_allocate_is_recognised() {
    let Some(_) = VirtualGpu::find() else { return };
    let owners = [(MemoryKind::Pinned, None), (MemoryKind::Device, Some(amd(0))), (MemoryKind::Device, Some(amd(1)))];
    for (agent, (kind, device)) in owners.into_iter().enumerate() {
        let mut base = 0;
        hsa!(hsa_amd_memory_pool_allocate(pool(agent) => u64, 100 => usize, 0 => u32, &mut base => &mut u64));
        for asker in [amd(0), amd(1)] {
            assert_eq!(seen_by(asker, base + 99), (kind, device, Some(base + 99)));
        }
        hsa!(hsa_amd_memory_pool_free(base => u64));
        assert_eq!(seen_by(amd(0), base), (MemoryKind::Host, None, None));
    }
}

#[test]
fn memory_that_hip_did_not_register_has_its_device_address() {
    let Some(_) = VirtualGpu::find() else { return };
    let (gpu, bytes, mut on_device) = (amd(0), Box::new([0u8; 100]), 0);
    let host = bytes.as_ptr() as u64;
    hsa!(hsa_amd_memory_lock_to_pool(
        host => u64, 100 => usize, null() => *const c_void, 0 => i32, pool(0) => u64, 0 => u32, &mut on_device => &mut u64
    ));
    assert_ne!(on_device, host);
    assert_eq!(seen_by(gpu, host + 10), (MemoryKind::Pinned, None, Some(on_device + 10)));
    hsa!(hsa_amd_memory_unlock(host => u64));
    assert_eq!(seen_by(gpu, host + 10), (MemoryKind::Host, None, None));
}

#[test]
fn either_gpu_knows_whose_memory_it_is() {
    let Some(_) = VirtualGpu::find() else { return };
    for (owner, other) in [(amd(0), amd(1)), (amd(1), amd(0))] {
        let buffer = owner.allocate(100).unwrap();
        let address = buffer.address() + 10;
        assert_eq!(seen_by(owner, address), (MemoryKind::Device, Some(owner), Some(address)));
        let (kind, device, _) = seen_by(other, address);
        assert_eq!((kind, device), (MemoryKind::Device, Some(owner)));
    }
}

#[test]
fn managed_memory_is_managed_whatever_hsa_calls_it() {
    let Some(rig) = VirtualGpu::find() else { return };
    let buffer = amd(0).allocate_managed(100).unwrap();
    for (reserved, hsa_type) in [(false, 0), (true, 5)] {
        rig.set_managed_is_reserved(reserved);
        assert_eq!(type_and_owner(buffer.address()).0, hsa_type);
        assert_eq!(seen_by(amd(0), buffer.address() + 10), (MemoryKind::Managed, None, Some(buffer.address() + 10)));
    }
}

#[test]
fn managed_memory_that_hip_does_not_know_is_not_asked_for_its_owner() {
    let Some(rig) = VirtualGpu::find() else { return };
    let (gpu, address) = (amd(0), Box::leak(Box::new([0u8; 100])).as_ptr() as u64);
    hsa!(hsa_amd_svm_attributes_set(address => u64, 100 => usize, null_mut() => *mut c_void, 0 => usize));
    for reserved in [false, true] {
        rig.set_managed_is_reserved(reserved);
        assert_ne!(seen_by(gpu, address).0, MemoryKind::Pinned);
    }
    assert_caught("the owner of memory that has none", || {
        const DEVICE_TYPE: i32 = 17;
        hsa!(hsa_agent_get_info(type_and_owner(address).1 => u64, DEVICE_TYPE => i32, &mut 0 => &mut u32));
    });
}
