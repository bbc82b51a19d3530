//! Reading CUDA's answer about an address.

use std::ffi::{c_int, c_uint};

use super::sys::{CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST};
use crate::{MemoryKind, RawPointer};

/// What `cuPointerGetAttributes` wrote. It succeeds, with zeros, on memory that it does not know.
#[derive(Clone, Copy, Default)]
pub struct Answer {
    pub memory_type: c_uint,
    pub is_managed: c_uint,
    /// Asked for in place of the context, which expandable segments and stream-ordered memory lack.
    pub ordinal: c_int,
    pub device_address: u64,
}

pub fn interpret(answer: Answer) -> RawPointer {
    let (kind, ordinal) = match answer.memory_type {
        // Managed memory calls itself device memory.
        _ if answer.is_managed != 0 => (MemoryKind::Managed, None),
        CU_MEMORYTYPE_DEVICE => (MemoryKind::Device, u32::try_from(answer.ordinal).ok()),
        CU_MEMORYTYPE_HOST => (MemoryKind::Pinned, None),
        _ => return RawPointer::HOST,
    };
    RawPointer { kind, ordinal, device_address: Some(answer.device_address).filter(|&address| address != 0) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_answer_has_its_kind() {
        let read = |memory_type, is_managed| {
            let pointer = interpret(Answer { memory_type, is_managed, ordinal: 3, device_address: 64 });
            (pointer.kind, pointer.ordinal, pointer.device_address)
        };
        assert_eq!(read(0, 0), (MemoryKind::Host, None, None));
        assert_eq!(read(1, 0), (MemoryKind::Pinned, None, Some(64)));
        assert_eq!(read(2, 0), (MemoryKind::Device, Some(3), Some(64)));
        assert_eq!(read(2, 1), (MemoryKind::Managed, None, Some(64)));
    }
}
