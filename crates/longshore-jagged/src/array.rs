//! Typed, one-dimensional arrays.

use std::fmt;

use bytemuck::Pod;
use longshore_runtime::{Buffer, Device, Error, Result, Stream};

/// The type of an [`Array`]'s entries. Indices are integers, and weights are floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Element {
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

impl Element {
    /// The size of one entry.
    pub fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    pub(crate) fn is_index(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::F16 => "float16",
            Self::Bf16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
        })
    }
}

/// A Rust type that an [`Array`] can hold.
pub trait Scalar: Pod {
    /// What it is called there.
    const ELEMENT: Element;
}

macro_rules! scalars {
    ($($scalar:ty => $element:ident),*) => {
        $(impl Scalar for $scalar {
            const ELEMENT: Element = Element::$element;
        })*
    };
}
scalars!(i32 => I32, i64 => I64, half::f16 => F16, half::bf16 => Bf16, f32 => F32, f64 => F64);

/// A [`Buffer`] and the type of its entries. Clones share the memory.
#[derive(Clone, Debug)]
pub struct Array {
    buffer: Buffer,
    element: Element,
}

impl Array {
    /// `buffer`, which must hold whole, aligned entries of `element`.
    pub fn new(buffer: Buffer, element: Element) -> Result<Self> {
        let bytes = element.bytes();
        if !buffer.len().is_multiple_of(bytes) || !buffer.address().is_multiple_of(bytes as u64) {
            return Err(Error::invalid("buffer", format!("{buffer:?} does not hold whole, aligned {element}")));
        }
        Ok(Self { buffer, element })
    }

    /// A copy of `values` on `stream`'s device. It waits for the stream.
    pub fn from_slice<T: Scalar>(stream: &Stream, values: &[T]) -> Result<Self> {
        let buffer = stream.device().allocate(size_of_val(values))?;
        stream.write(&buffer, values)?;
        Self::new(buffer, T::ELEMENT)
    }

    /// Its entries after the work on `stream`, which this waits for.
    pub fn to_vec<T: Scalar>(&self, stream: &Stream) -> Result<Vec<T>> {
        if T::ELEMENT != self.element {
            return Err(Error::invalid("array", format!("it holds {}, not {}", self.element, T::ELEMENT)));
        }
        stream.read(&self.buffer)
    }

    /// Its memory.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The type of its entries.
    pub fn element(&self) -> Element {
        self.element
    }

    /// The number of its entries.
    pub fn len(&self) -> usize {
        self.buffer.len() / self.element.bytes()
    }

    /// Whether it has no entries.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    pub(crate) fn first(&self, len: usize) -> Result<Self> {
        Ok(Self { buffer: self.buffer.slice(0, len * self.element.bytes())?, element: self.element })
    }

    pub(crate) fn view(&self, name: &str, device: Device) -> Result<View> {
        let address = self.buffer.address_on(device).map_err(|cause| Error::invalid(name, cause))?;
        Ok(View { address, len: self.len(), element: self.element })
    }
}

/// Contiguous, aligned entries in someone else's memory, as the device that works on them sees it.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct View {
    pub address: u64,
    pub len: usize,
    pub element: Element,
}

impl View {
    /// # Safety
    /// It is host memory that stays valid for `'a`.
    pub(crate) unsafe fn as_slice<'a, T: Scalar>(self) -> &'a [T] {
        assert_eq!(self.element, T::ELEMENT);
        // SAFETY: the caller vouches for the memory. An empty array's address may be anything.
        if self.len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.address as *const T, self.len) } }
    }

    /// A copy on the host, after the work on `stream`.
    ///
    /// # Safety
    /// It is valid memory of the stream's device.
    pub(crate) unsafe fn download<T: Scalar>(self, stream: &Stream) -> Result<Vec<T>> {
        // SAFETY: the caller vouches for the memory, and `read` is done with it when it returns.
        stream.read(&unsafe { self.as_buffer(stream.device()) }?)
    }

    /// # Safety
    /// It is valid memory of `device` for as long as the buffer is used.
    pub(crate) unsafe fn as_buffer(self, device: Device) -> Result<Buffer> {
        // SAFETY: the caller vouches for the memory.
        unsafe { Buffer::from_raw(device, self.address, self.len * self.element.bytes(), ()) }
    }
}
