//! A method that takes any keywords, with no dict made of them. PyO3 always makes one, at a fifth of a launch's cost.

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use pyo3::{PyTypeInfo, ffi};

use super::Object;

/// A call's arguments.
pub struct Call<'a, 'py> {
    pub positional: &'a [Object<'py>],
    names: Option<Borrowed<'a, 'py, PyTuple>>,
    values: &'a [Object<'py>],
}

impl<'a, 'py> Call<'a, 'py> {
    /// In the caller's order. No name comes twice.
    pub fn keywords(&self) -> PyResult<Vec<(&str, &'a Object<'py>)>> {
        let mut keywords = Vec::with_capacity(self.values.len());
        for (name, value) in self.names.iter().flat_map(|names| names.iter_borrowed()).zip(self.values) {
            keywords.push((name.cast::<PyString>()?.extract()?, value));
        }
        Ok(keywords)
    }
}

pub trait Method: PyTypeInfo {
    const NAME: &'static CStr;
    /// It starts with the signature, as CPython's own do.
    const DOC: &'static CStr;

    fn call<'py>(this: &Bound<'py, Self>, call: Call<'_, 'py>) -> PyResult<()>;
}

/// Adds the method to its class.
pub fn add<T: Method>(py: Python<'_>) -> PyResult<()> {
    let class = py.get_type::<T>();
    let definition = Box::leak(Box::new(ffi::PyMethodDef {
        ml_name: <T as Method>::NAME.as_ptr(),
        ml_meth: ffi::PyMethodDefPointer { PyCFunctionFastWithKeywords: enter::<T> },
        ml_flags: ffi::METH_FASTCALL | ffi::METH_KEYWORDS,
        ml_doc: T::DOC.as_ptr(),
    }));
    // SAFETY: the definition lasts for good, and its function is of the kind that its flags name.
    let method = unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyDescr_NewMethod(class.as_type_ptr(), definition)) }?;
    class.setattr(<T as Method>::NAME.to_string_lossy(), method)
}

/// # Safety
/// Only Python calls it, as a method of `T`.
unsafe extern "C" fn enter<T: Method>(
    this: *mut ffi::PyObject,
    arguments: *const *mut ffi::PyObject,
    count: ffi::Py_ssize_t,
    names: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    let call = |py: Python<'_>| {
        // SAFETY: Python has checked `this`, and lends it for the call with `count` arguments, then a value for each
        // of `names`, which is a tuple or null. A `Bound` is a transparent pointer, and these are never dropped.
        let (this, names, all) = unsafe {
            let names = Borrowed::from_ptr_or_opt(py, names).map(|names| names.cast_unchecked::<PyTuple>());
            let len = count as usize + names.map_or(0, |names| names.len());
            let all = if len == 0 { &[] } else { std::slice::from_raw_parts(arguments.cast::<Object>(), len) };
            (Borrowed::from_ptr(py, this).cast_unchecked::<T>(), names, all)
        };
        let (positional, values) = all.split_at(count as usize);
        catch_unwind(AssertUnwindSafe(|| T::call(&this, Call { positional, names, values })))
            .unwrap_or_else(|_| Err(PyRuntimeError::new_err("Longshore has a bug, which standard error describes")))
            .map_or_else(|error| (error.restore(py), std::ptr::null_mut()).1, |()| py.None().into_ptr())
    };
    // SAFETY: this thread has the GIL, so the interpreter runs.
    unsafe { Python::attach_unchecked(call) }
}
