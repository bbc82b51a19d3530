//! Typed, one-dimensional arrays.

use std::fmt;

use longshore_runtime::{Buffer, Device, Error, Event, Result, Stream};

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
pub trait Scalar: sealed::Sealed {
    /// What it is called there.
    const ELEMENT: Element;
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

macro_rules! scalars {
    ($($scalar:ty => $element:ident),*) => {
        $(impl Scalar for $scalar {
            const ELEMENT: Element = Element::$element;
        }
        impl sealed::Sealed for $scalar {})*
    };
}
scalars!(i32 => I32, i64 => I64, half::f16 => F16, half::bf16 => Bf16, f32 => F32, f64 => F64);

/// Entries of one type, which safe code cannot change. Clones share the memory.
///
/// The operators check an input once and read it several times, so a write in between could lead them
/// out of bounds. That is why the two ways to share an array's [`Buffer`] are unsafe, and why any stream
/// that is given an operator's result first waits for that operator.
///
/// ```compile_fail,E0133
/// # fn overwrite(stream: &longshore_runtime::Stream, array: &longshore_jagged::Array) {
/// stream.fill(array.buffer(), 0);
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Array {
    buffer: Buffer,
    element: Element,
    /// The end of the operator that made it.
    pub(crate) written: Option<Event>,
}

impl Array {
    /// `buffer`, which must hold whole, aligned entries of `element`.
    ///
    /// # Safety
    /// Nothing writes the buffer while an operator reads the array. Work before and after the operator on
    /// its own stream may.
    pub unsafe fn from_buffer(buffer: Buffer, element: Element) -> Result<Self> {
        let bytes = element.bytes();
        if !buffer.len().is_multiple_of(bytes) || !buffer.address().is_multiple_of(bytes as u64) {
            return Err(Error::invalid("buffer", format!("{buffer:?} does not hold whole, aligned {element}")));
        }
        Ok(Self { buffer, element, written: None })
    }

    /// A copy of `values` on `stream`'s device. It waits for the stream.
    pub fn from_slice<T: Scalar>(stream: &Stream, values: &[T]) -> Result<Self> {
        let buffer = stream.device().allocate(size_of_val(values))?;
        stream.write(&buffer, values)?;
        // SAFETY: nobody else has the buffer.
        unsafe { Self::from_buffer(buffer, T::ELEMENT) }
    }

    /// Its entries after the work on `stream`, which this waits for.
    pub fn to_vec<T: Scalar>(&self, stream: &Stream) -> Result<Vec<T>> {
        if T::ELEMENT != self.element {
            return Err(Error::invalid("array", format!("it holds {}, not {}", self.element, T::ELEMENT)));
        }
        self.order_before(stream)?;
        stream.read(&self.buffer)
    }

    /// Its memory. An operator's result is there once that operator's stream has passed it.
    ///
    /// # Safety
    /// As [`Self::from_buffer`].
    pub unsafe fn buffer(&self) -> &Buffer {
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
        Ok(Self { buffer: self.buffer.slice(0, len * self.element.bytes())?, ..self.clone() })
    }

    /// Makes `stream` wait for the operator that made it. A capture cannot wait for work from before it,
    /// so whoever captures and replays a graph orders that.
    pub(crate) fn order_before(&self, stream: &Stream) -> Result<()> {
        match &self.written {
            Some(written) if !stream.is_capturing()? => stream.wait(written),
            _ => Ok(()),
        }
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
    /// It is host memory that stays valid, and that nothing writes, for `'a`.
    pub(crate) unsafe fn as_slice<'a, T: Scalar>(self) -> &'a [T] {
        assert_eq!(self.element, T::ELEMENT);
        // SAFETY: the caller vouches for the memory. An empty array's address may be anything.
        if self.len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.address as *const T, self.len) } }
    }

    /// # Safety
    /// It is host memory that stays valid, and that nothing else uses, for `'a`.
    pub(crate) unsafe fn as_mut_slice<'a, T: Scalar>(self) -> &'a mut [T] {
        assert_eq!(self.element, T::ELEMENT);
        if self.len == 0 {
            return &mut [];
        }
        // SAFETY: the caller vouches for the memory.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut T, self.len) }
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
