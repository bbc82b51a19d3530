//! Reading HIP's and HSA's answers about an address. Both changed between versions.

use super::sys::*;
use crate::{MemoryKind, RawPointer, Version};

/// `None` where HIP does not know the address. HIP 6 says so by succeeding with type 0.
pub fn interpret_hip(version: Version, answer: hipPointerAttribute_t) -> Option<RawPointer> {
    let types = if version.major < 6 { MEMORY_TYPES_OF_5 } else { MEMORY_TYPES_FROM_6 };
    let (kind, ordinal) = match answer.r#type {
        // The number of the managed type moved twice; the flag never did.
        _ if answer.isManaged != 0 => (MemoryKind::Managed, None),
        found if found == types.hipMemoryTypeDevice => (MemoryKind::Device, u32::try_from(answer.device).ok()),
        found if found == types.hipMemoryTypeHost => (MemoryKind::Pinned, None),
        _ => return None,
    };
    Some(RawPointer { kind, ordinal, device_address: Some(answer.devicePointer).filter(|&address| address != 0) })
}

/// Who owns an HSA allocation.
pub enum Owner {
    Host,
    /// With its ordinal, if HIP shows that GPU.
    Gpu(Option<u32>),
}

/// For memory that HIP did not allocate. `owner` is asked only about the types that have one:
/// managed memory is "unknown" before ROCm 7 and a "reserved address" since, and has none.
pub fn interpret_hsa(address: u64, info: hsa_amd_pointer_info_t, owner: impl FnOnce(u64) -> Owner) -> RawPointer {
    let owner = match info.r#type {
        HSA_EXT_POINTER_TYPE_LOCKED => Owner::Host,
        HSA_EXT_POINTER_TYPE_HSA
        | HSA_EXT_POINTER_TYPE_GRAPHICS
        | HSA_EXT_POINTER_TYPE_IPC
        | HSA_EXT_POINTER_TYPE_HSA_VMEM => owner(info.agentOwner),
        _ => return RawPointer::HOST,
    };
    match owner {
        Owner::Gpu(ordinal) => RawPointer { kind: MemoryKind::Device, ordinal, device_address: Some(address) },
        Owner::Host => {
            // HSA answers for either view of locked memory.
            let offset = address.wrapping_sub(info.hostBaseAddress);
            let on_device = if offset < info.sizeInBytes as u64 { info.agentBaseAddress + offset } else { address };
            RawPointer { kind: MemoryKind::Pinned, ordinal: None, device_address: Some(on_device) }
        }
    }
}

/// HIP is right about the memory that it allocated. But where the system has shared virtual memory,
/// it calls everything else that HSA knows device memory of its first GPU, pinned memory included.
pub fn reconcile(hip: Option<RawPointer>, ask_hsa: impl FnOnce() -> RawPointer) -> RawPointer {
    match hip {
        None => ask_hsa(),
        Some(hip) if hip.kind == MemoryKind::Device => {
            let hsa = ask_hsa();
            if hsa.kind == MemoryKind::Pinned || hsa.ordinal.is_some() { hsa } else { hip }
        }
        Some(hip) => hip,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use MemoryKind::{Device, Managed, Pinned};

    #[test]
    fn hip_types_are_read_by_version() {
        let kind = |major, r#type, is_managed| {
            let answer = hipPointerAttribute_t { r#type, isManaged: is_managed, ..Default::default() };
            interpret_hip(Version::new(major, 0), answer).map(|pointer| pointer.kind)
        };
        assert_eq!(
            [kind(5, 0, 0), kind(5, 1, 0), kind(5, 4, 1), kind(5, 0, 1)],
            [Pinned, Device, Managed, Managed].map(Some)
        );
        for major in [6, 7] {
            assert_eq!(kind(major, 0, 0), None);
            assert_eq!([kind(major, 1, 0), kind(major, 2, 0), kind(major, 3, 1)], [Pinned, Device, Managed].map(Some));
        }
    }

    fn info(r#type: i32) -> hsa_amd_pointer_info_t {
        hsa_amd_pointer_info_t {
            r#type,
            hostBaseAddress: 0x1000,
            agentBaseAddress: 0x9000,
            sizeInBytes: 0x100,
            ..Default::default()
        }
    }

    #[test]
    fn hsa_is_never_asked_who_owns_managed_memory() {
        for unknown_or_reserved in [0, 5] {
            let pointer = interpret_hsa(0x1010, info(unknown_or_reserved), |_| panic!("it has no owner"));
            assert_eq!(pointer, RawPointer::HOST);
        }
    }

    #[test]
    fn locked_memory_has_its_own_device_address() {
        for address in [0x1010, 0x9010] {
            let pointer = interpret_hsa(address, info(2), |_| panic!("it is the host's"));
            assert_eq!((pointer.kind, pointer.device_address), (Pinned, Some(0x9010)));
        }
    }

    #[test]
    fn hsa_corrects_hip_only_where_it_knows_the_owner() {
        let pointer = |kind, ordinal| RawPointer { kind, ordinal, device_address: Some(0x9010) };
        let hip = pointer(Device, Some(0));
        for known in [pointer(Pinned, None), pointer(Device, Some(1))] {
            assert_eq!(reconcile(Some(hip), || known), known);
        }
        for unknown in [RawPointer::HOST, pointer(Device, None)] {
            assert_eq!(reconcile(Some(hip), || unknown), hip);
        }
        assert_eq!(reconcile(Some(pointer(Managed, None)), || pointer(Pinned, None)).kind, Managed);
    }

    #[test]
    fn an_allocation_belongs_to_its_owner() {
        let pointer = interpret_hsa(0x9010, info(1), |_| Owner::Gpu(Some(1)));
        assert_eq!(pointer, RawPointer { kind: Device, ordinal: Some(1), device_address: Some(0x9010) });
        assert_eq!(interpret_hsa(0x1010, info(1), |_| Owner::Host).kind, Pinned);
    }
}
