//! Exported slots as `bytes`, which are written in place and without the GIL.

use std::mem::MaybeUninit;
use std::ptr::null;

use longshore::Stream;
use longshore::kv::{HostPool, Indices};
use pyo3::ffi;
use pyo3::prelude::*;

use super::Object;
use crate::detach::detach;

pub fn to_bytes<'py>(py: Python<'py>, pool: &HostPool, slots: Indices<'_>, stream: &Stream) -> PyResult<Object<'py>> {
    let export = detach(py, || pool.begin_export(slots, stream))?;
    // PyO3's own way would first fill them with zeros, which takes as long as the export.
    // SAFETY: the object is new and has this many bytes. Nothing else sees it until they have been written.
    let (bytes, data) = unsafe {
        let bytes = Bound::from_owned_ptr_or_err(py, ffi::PyBytes_FromStringAndSize(null(), export.bytes() as isize))?;
        let start = ffi::PyBytes_AsString(bytes.as_ptr()).cast::<MaybeUninit<u8>>();
        (bytes, std::slice::from_raw_parts_mut(start, export.bytes()))
    };
    detach(py, || export.write(data)).map(|()| bytes)
}
