//! `longshore.Sampler`.

use longshore::{Addressing, Device, Filter, SamplerHandle, SamplerOptions};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::{Object, choose, current_gpu};
use crate::array::Array;
use crate::detach::{DroppedDetached, detach};
use crate::torch;

/// A copy of a 1-D or 2-D image of float32, for a kernel's field of type `ls::Sampler`. Making it waits for the copy.
///
/// It is on the GPU of `pixels`, or else on torch's current one.
///
/// Args:
///     filter: Between the centres of pixels: "nearest" or "linear".
///     addressing: Outside the image: "clamp", "wrap", "mirror" or "border".
///     computed: Leaves the texture hardware unused: it blends in steps of 1/256, and arithmetic does not.
#[pyclass(frozen, module = "longshore")]
pub struct Sampler {
    pub device: Device,
    sampler: DroppedDetached<longshore::Sampler>,
}

impl Sampler {
    pub fn handle(&self) -> SamplerHandle {
        self.sampler.handle()
    }
}

#[pymethods]
impl Sampler {
    #[new]
    #[pyo3(signature = (pixels, *, filter = "nearest", addressing = "clamp", computed = false))]
    fn new(pixels: &Object<'_>, filter: &str, addressing: &str, computed: bool) -> PyResult<Self> {
        use Addressing::{Border, Clamp, Mirror, Wrap};
        let modes = [("clamp", Clamp), ("wrap", Wrap), ("mirror", Mirror), ("border", Border)];
        let options = SamplerOptions::default()
            .filter(choose("filter", filter, &[("nearest", Filter::Nearest), ("linear", Filter::Linear)])?)
            .addressing(choose("addressing", addressing, &modes)?);
        let options = if computed { options.computed() } else { options };

        let (py, array) = (pixels.py(), Array::new(&"pixels", pixels)?);
        let dtype = array.dtype_name()?;
        if dtype != "float32" {
            return Err(PyTypeError::new_err(format!("pixels: expected an array of float32, found one of {dtype}")));
        }
        let (&[width] | &[_, width]) = &array.shape[..] else {
            let message = format!("pixels: expected one or two dimensions, found shape {:?}", array.shape);
            return Err(PyValueError::new_err(message));
        };
        if !array.is_contiguous() {
            return Err(PyValueError::new_err("pixels: it is not contiguous"));
        }
        let device = array.gpu.map_or_else(|| current_gpu(py), Ok)?;
        let (stream, (buffer, _)) = (torch::stream(py, device, None)?, array.buffer(&"pixels", device)?);
        let sampler = detach(py, || longshore::Sampler::new(&stream, &stream.read(&buffer)?, width, options))?;
        Ok(Self { device, sampler: DroppedDetached::new(sampler) })
    }
}
