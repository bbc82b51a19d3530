//! Lists of slots, wherever they live.

use longshore_runtime::internal::vectors::{self, Refused};
use longshore_runtime::internal::{before_host_reads, racy};
use longshore_runtime::{Buffer, Coherence, Error, MemoryKind, Result, Stream};

use crate::error::{ListName, TransferError};

/// The kernels count positions in 32 bits, and look a little past the end.
const MAX_INDICES: usize = 1 << 30;

/// `i32` or `i64`.
pub trait Index: sealed::Sealed {}

impl Index for i32 {}
impl Index for i64 {}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
    impl Sealed for i32 {}
    impl Sealed for i64 {}
}

/// The slots of a transfer: a slice, or a buffer on the host or the GPU.
///
/// Indices on the host are read and checked during the call. Those on the GPU are read in stream
/// order and checked there; so are pinned ones while the stream is busy, since it may yet write them,
/// or if their memory may be non-coherent.
#[derive(Clone, Debug)]
pub struct Indices<'a> {
    memory: Memory<'a>,
    spacing: Spacing,
}

#[derive(Clone, Debug)]
enum Memory<'a> {
    Slice(&'a [u8]),
    Buffer(Buffer),
}

/// `len` indices of `width` bytes, `stride` bytes apart from `offset`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spacing {
    pub offset: usize,
    pub stride: isize,
    pub width: usize,
    pub len: usize,
}

impl Spacing {
    pub fn dense<T>(len: usize) -> Self {
        Self { offset: 0, stride: size_of::<T>() as isize, width: size_of::<T>(), len }
    }

    /// # Safety
    /// Every index is a `T` in memory that can be read from `start`.
    unsafe fn read<T: Index>(&self, start: u64) -> Result<Vec<T>, Refused> {
        let (first, mut indices) = (start + self.offset as u64, vectors::zeros::<T>(self.len)?);
        if self.stride == self.width as isize && self.len > 0 {
            // SAFETY: the caller vouches for the source, and the vector is as long.
            unsafe { racy::copy(indices.as_mut_ptr() as u64, first, self.len * self.width) };
            return Ok(indices);
        }
        for (n, index) in indices.iter_mut().enumerate() {
            // SAFETY: the caller vouches for each address.
            *index = unsafe { racy::read(first.wrapping_add_signed(n as i64 * self.stride as i64)) };
        }
        Ok(indices)
    }
}

impl<'a, T: Index> From<&'a [T]> for Indices<'a> {
    fn from(slots: &'a [T]) -> Self {
        Self { memory: Memory::Slice(bytemuck::cast_slice(slots)), spacing: Spacing::dense::<T>(slots.len()) }
    }
}

impl<'a, T: Index> From<&'a Vec<T>> for Indices<'a> {
    fn from(slots: &'a Vec<T>) -> Self {
        slots.as_slice().into()
    }
}

impl<'a, T: Index, const N: usize> From<&'a [T; N]> for Indices<'a> {
    fn from(slots: &'a [T; N]) -> Self {
        slots.as_slice().into()
    }
}

impl<'a> From<&Indices<'a>> for Indices<'a> {
    fn from(indices: &Self) -> Self {
        indices.clone()
    }
}

/// Indices as a transfer uses them.
pub(crate) enum Resolved {
    /// A checked copy, which the caller can no longer change.
    Host(Vec<i64>),
    /// To be read in stream order.
    Queued(Buffer, Spacing),
}

impl Resolved {
    pub fn on_host(&self) -> Option<&[i64]> {
        if let Self::Host(slots) = self { Some(slots) } else { None }
    }

    /// A list that the GPU reads is left for it to reorder.
    pub fn reorder_on_host(&mut self, order: &[u32]) -> Result<()> {
        if let Self::Host(slots) = self {
            *slots = vectors::collect(order.iter().map(|&position| slots[position as usize]))?;
        }
        Ok(())
    }
}

impl Indices<'_> {
    /// All of `buffer`, as `T`s.
    pub fn in_buffer<T: Index>(buffer: Buffer) -> Result<Self> {
        let (len, width) = (buffer.len(), size_of::<T>());
        if !len.is_multiple_of(width) {
            return Err(Error::invalid(
                "buffer",
                format!("its {len} bytes are no whole number of {width}-byte indices"),
            ));
        }
        Self::strided::<T>(buffer, 0, width as isize, len / width)
    }

    /// `len` `T`s in `buffer`, `stride` bytes apart from `offset`.
    pub fn strided<T: Index>(buffer: Buffer, offset: usize, stride: isize, len: usize) -> Result<Self> {
        let spacing = Spacing { offset, stride, width: size_of::<T>(), len };
        let last = offset as i128 + len.saturating_sub(1) as i128 * stride as i128;
        if len > 0 && (last < 0 || last.max(offset as i128) + spacing.width as i128 > buffer.len() as i128) {
            return Err(Error::invalid(
                "indices",
                format!("they do not all lie in their buffer of {} bytes", buffer.len()),
            ));
        }
        Ok(Self { memory: Memory::Buffer(buffer), spacing })
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.spacing.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Lets a binding refuse a list before it has converted it.
    #[doc(hidden)]
    pub fn check_len(list: &'static str, count: usize) -> Result<()> {
        if count > MAX_INDICES {
            Err(TransferError::ListTooLong { list, count, most: MAX_INDICES }.into())
        } else {
            Ok(())
        }
    }

    /// Whether a GPU's work may be writing them.
    pub(crate) fn is_reachable_by_gpu(&self) -> bool {
        matches!(&self.memory, Memory::Buffer(buffer) if buffer.kind() != MemoryKind::Host)
    }

    /// For a transfer that runs on `stream`'s GPU. It does not wait.
    pub(crate) fn resolve(&self, name: ListName, slots: u64, stream: &Stream) -> Result<Resolved> {
        let buffer = match &self.memory {
            Memory::Buffer(buffer) => match buffer.kind() {
                MemoryKind::Host => None,
                // Reading memory that may be non-coherent would mean waiting for every GPU.
                MemoryKind::Pinned if buffer.coherence() == Coherence::Coherent && stream.is_idle()? => None,
                _ => Some(buffer),
            },
            Memory::Slice(_) => None,
        };
        let Some(buffer) = buffer else { return self.read(name, slots, stream).map(Resolved::Host) };
        let start = match buffer.kind() {
            MemoryKind::Pinned => buffer.address(),
            _ => buffer.address_on(stream.device()).map_err(|cause| Error::invalid(name, cause))?,
        };
        if !(start | self.spacing.offset as u64 | self.spacing.stride as u64).is_multiple_of(4) {
            return Err(Error::invalid(name, "indices that a GPU reads must be aligned to 4 bytes"));
        }
        Ok(Resolved::Queued(buffer.clone(), self.spacing))
    }

    /// A checked copy on the host. Indices on a GPU are fetched through `stream`, which waits.
    pub(crate) fn read(&self, name: ListName, slots: u64, stream: &Stream) -> Result<Vec<i64>> {
        let fetched: Vec<u8>;
        let start = match &self.memory {
            Memory::Slice(bytes) => bytes.as_ptr(),
            Memory::Buffer(buffer) => match buffer.host_pointer() {
                Some(start) => before_host_reads(stream, buffer).map(|()| start.cast_const())?,
                None => {
                    fetched = stream.read(buffer).map_err(|cause| match cause {
                        Error::Invalid(_) => Error::invalid(name, cause),
                        other => other,
                    })?;
                    fetched.as_ptr()
                }
            },
        };
        // SAFETY: the spacing was checked against this memory when `self` was made.
        let indices = unsafe {
            let widen = |narrow: Vec<i32>| vectors::collect(narrow.into_iter().map(i64::from));
            if self.spacing.width == 8 {
                self.spacing.read(start as u64)
            } else {
                self.spacing.read(start as u64).and_then(widen)
            }
        };
        let indices = indices.map_err(|cause| Error::OutOfMemory(format!("{name}: {}", Error::from(cause))))?;
        match indices.iter().position(|&index| index as u64 >= slots) {
            Some(position) => {
                Err(TransferError::BadIndex { list: name, position, index: indices[position], slots }.into())
            }
            None => Ok(indices),
        }
    }
}
