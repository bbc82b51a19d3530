//! Noticing that an array is no longer what it was when a pool took its description.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use super::Array;
use super::glance::{self, Dlpack, Glance};
use crate::once::name;

pub struct Watch {
    array: Py<PyAny>,
    dtype: Py<PyAny>,
    library: Library,
    seen: Vec<u64>,
}

enum Library {
    /// With the array that owns the memory, if this is a view: `resize` may free that under its views.
    Numpy { base: Option<Py<PyAny>> },
    /// With the `nbytes` method of the storage that the pool keeps. It can shrink, and yet keep its address.
    Torch { dlpack: Option<Dlpack>, storage_bytes: Py<PyAny>, is_complex: bool },
}

impl Watch {
    pub fn new(array: &Array<'_>) -> PyResult<Self> {
        let (py, object) = (array.object.py(), &array.object);
        let library = if array.is_tensor {
            // DLPack has no word for some types.
            // SAFETY: it is the tensor's own class's.
            let works = |dlpack: Dlpack| match unsafe { dlpack.at(object, |_| dlpack) } {
                Err(cause) if cause.is_instance_of::<PyException>(py) => Ok(None),
                other => other.map(Some),
            };
            let dlpack = Dlpack::of(&object.get_type())?.map_or(Ok(None), works)?;
            let is_complex = array.dtype_name()?.contains("complex");
            Library::Torch { dlpack, is_complex, storage_bytes: array.owner.getattr(name!(py, "nbytes"))?.unbind() }
        } else {
            Library::Numpy { base: super::numpy::owner(object)?.map(Bound::unbind) }
        };
        let (array, dtype) = (object.clone().unbind(), array.dtype.clone().unbind());
        let (mut watch, mut seen) = (Self { array, dtype, library, seen: Vec::new() }, Vec::new());
        watch.look(py, &mut seen)?;
        watch.seen = seen;
        Ok(watch)
    }

    /// `words` is any vector, to spare an allocation.
    pub fn has_changed(&self, py: Python<'_>, words: &mut Vec<u64>) -> PyResult<bool> {
        words.clear();
        self.look(py, words)?;
        Ok(*words != self.seen)
    }

    fn look(&self, py: Python<'_>, words: &mut Vec<u64>) -> PyResult<()> {
        let array = self.array.bind(py);
        let mut note = |Glance { address, traits, shape, strides }: Glance<'_>| {
            words.extend([address, traits[0], traits[1]]);
            words.extend(shape.iter().chain(strides).map(|&number| number as u64));
        };
        let has_its_dtype = || array.getattr(name!(py, "dtype"))?.eq(&self.dtype).map(u64::from);
        match &self.library {
            Library::Numpy { base } => {
                glance::at_numpy(array, note)?;
                words.push(has_its_dtype()?);
                if let Some(base) = base {
                    let memory = super::numpy::span(base.bind(py))?;
                    words.extend([memory.start, memory.end]);
                }
            }
            Library::Torch { dlpack, storage_bytes, is_complex } => {
                if let Some(dlpack) = dlpack {
                    // SAFETY: a tensor's class can only be changed for another kind of tensor, with the same table.
                    unsafe { dlpack.at(array, note) }?;
                } else {
                    let shape: Vec<_> = array.getattr(name!(py, "shape"))?.extract()?;
                    let strides: Vec<_> = array.call_method0(name!(py, "stride"))?.extract()?;
                    let address = array.call_method0(name!(py, "data_ptr"))?.extract()?;
                    note(Glance { address, traits: [has_its_dtype()?, 0], shape: &shape, strides: &strides });
                }
                words.push((*is_complex && array.call_method0(name!(py, "is_conj"))?.is_truthy()?).into());
                words.push(storage_bytes.call0(py)?.extract(py)?);
            }
        }
        Ok(())
    }
}
