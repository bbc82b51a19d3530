//! An array's address, type, shape and strides, from the C struct that its library fills. Asking for them one
//! by one costs five times as much, and a pool asks of every buffer at every transfer.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use crate::once::name;

/// It borrows from an array, and lasts until any Python code runs.
pub struct Glance<'a> {
    pub address: u64,
    /// The element's type and whatever else the library says, in a form that can only be compared.
    pub traits: [u64; 2],
    pub shape: &'a [isize],
    /// In the library's own unit.
    pub strides: &'a [isize],
}

/// numpy's `PyArrayInterface`, as far as we read it.
#[repr(C)]
struct ArrayInterface {
    two: c_int,
    axes: c_int,
    kind: u8,
    item_bytes: c_int,
    flags: c_int,
    shape: *const isize,
    strides: *const isize,
    data: u64,
}

pub fn at_numpy<T>(array: &Bound<'_, PyAny>, read: impl FnOnce(Glance<'_>) -> T) -> PyResult<T> {
    const IN_NATIVE_ORDER_AND_WRITABLE: c_int = 0x600;
    let capsule = array.getattr(name!(array.py(), "__array_struct__"))?.cast_into::<PyCapsule>()?;
    // SAFETY: the array interface promises this struct, which lives as long as the capsule.
    Ok(read(unsafe {
        let found = capsule.pointer_checked(None)?.cast::<ArrayInterface>().as_ref();
        let flags = found.flags & IN_NATIVE_ORDER_AND_WRITABLE;
        Glance {
            address: found.data,
            traits: [found.item_bytes as u64, u64::from(found.kind) | flags as u64],
            shape: list(found.shape, found.axes),
            strides: list(found.strides, found.axes),
        }
    }))
}

/// DLPack's `DLTensor`.
#[repr(C)]
struct Tensor {
    data: u64,
    device: u64,
    axes: i32,
    dtype: u32,
    shape: *const isize,
    strides: *const isize,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut Tensor) -> c_int;

/// `DLPackExchangeAPI` of major version 1, as far as we read it.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    _others: [*const c_void; 4],
    describe: Option<Describe>,
}

/// DLPack's way to look at the tensors of one class.
#[derive(Clone, Copy)]
pub struct Dlpack(Describe);

impl Dlpack {
    /// `None` if the class has none, as torch's has not before 2.10.
    pub fn of(class: &Bound<'_, PyType>) -> PyResult<Option<Self>> {
        let capsule = class.getattr_opt(name!(class.py(), "__dlpack_c_exchange_api__"))?;
        let Some(capsule) = capsule.and_then(|capsule| capsule.cast_into::<PyCapsule>().ok()) else { return Ok(None) };
        let exchange = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<Exchange>().as_ptr();
        // SAFETY: DLPack promises a table that lasts for good. Every version of it starts with its number.
        Ok(unsafe { if (*exchange).version[0] == 1 { (*exchange).describe.map(Self) } else { None } })
    }

    /// # Safety
    /// `tensor` is of the class that this is for.
    pub unsafe fn at<T>(self, tensor: &Bound<'_, PyAny>, read: impl FnOnce(Glance<'_>) -> T) -> PyResult<T> {
        // SAFETY: zeros are a `Tensor`. The function fills it in, with lists of `axes` entries that the tensor owns.
        unsafe {
            let mut found: Tensor = std::mem::zeroed();
            if self.0(tensor.as_ptr(), &mut found) != 0 {
                return Err(PyErr::fetch(tensor.py()));
            }
            Ok(read(Glance {
                address: found.data.wrapping_add(found.byte_offset),
                traits: [found.dtype.into(), found.device],
                shape: list(found.shape, found.axes),
                strides: list(found.strides, found.axes),
            }))
        }
    }
}

/// # Safety
/// `first` is null, or leads to `len` entries that last for `'a`.
unsafe fn list<'a>(first: *const isize, len: i32) -> &'a [isize] {
    // SAFETY: the caller vouches for them.
    if first.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(first, len as usize) } }
}
