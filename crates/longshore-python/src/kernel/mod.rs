//! `longshore.Kernel`: a source, and its machine code on each GPU that has run it.

mod fastcall;
mod fields;
mod launch;
mod sampler;
mod scalar;
mod tensor;

use std::collections::BTreeMap;
use std::sync::OnceLock;

use longshore::{Device, Source, Vendor};
use longshore_runtime::internal::{Field, Layout, UntypedKernel};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyString};

use self::launch::OPTIONS;
use self::sampler::Sampler;
use crate::detach::{DroppedDetached, detach};
use crate::error::{OrRaise, wrong_type};
use crate::number::text;
use crate::once::{name, once};
use crate::torch::Torch;

type Object<'py> = Bound<'py, PyAny>;

/// The kernel that `source` defines with `LS_KERNEL(name, Args, max_threads)`, for NVIDIA's and AMD's GPUs alike.
///
/// It is compiled for a GPU at its first launch there, or taken from the disk cache.
///
/// Args:
///     defines: Macros, each a number or a name.
///     options: Further options for each vendor's compiler: `{"cuda": [...], "hip": [...]}`.
#[pyclass(frozen, module = "longshore")]
struct Kernel {
    name: String,
    source: Source,
    /// A list that only grows, so that a launch takes no lock.
    loaded: OnceLock<Box<Loaded>>,
}

/// A kernel on one GPU.
struct Loaded {
    device: Device,
    kernel: DroppedDetached<UntypedKernel>,
    layout: Layout,
    next: OnceLock<Box<Self>>,
}

#[pymethods]
impl Kernel {
    #[new]
    #[pyo3(signature = (source, name, *, defines = None, options = None))]
    fn new(
        source: String,
        name: String,
        defines: Option<BTreeMap<String, Object<'_>>>,
        options: Option<BTreeMap<String, Vec<String>>>,
    ) -> PyResult<Self> {
        let mut source = Source::new(&name, source).with_samplers();
        for (name, value) in defines.unwrap_or_default() {
            let value = macro_value(&name, &value)?;
            source = source.define(name, value);
        }
        for (vendor, options) in options.unwrap_or_default() {
            let vendor = choose("options", &vendor, &[("cuda", Vendor::Nvidia), ("hip", Vendor::Amd)])?;
            source = options.into_iter().fold(source, |source, option| source.option(vendor, option));
        }
        source.check().or_raise()?;
        Ok(Self { name, source, loaded: OnceLock::new() })
    }

    /// Compiles it for a GPU that need not be present, such as "sm_90" or "gfx942", and returns the machine code.
    fn cross_compile(&self, py: Python<'_>, architecture: &str) -> PyResult<Vec<u8>> {
        let vendor = match architecture {
            _ if architecture.starts_with("sm_") => Vendor::Nvidia,
            _ if architecture.starts_with("gfx") => Vendor::Amd,
            _ => {
                let message =
                    format!("architecture: expected one like \"sm_90\" or \"gfx942\", found {architecture:?}");
                return Err(PyValueError::new_err(message));
            }
        };
        detach(py, || {
            let bytes = self.layout(vendor, architecture)?.bytes;
            UntypedKernel::cross_compile(vendor, architecture, &self.source, bytes)
        })
    }

    fn __repr__(&self) -> String {
        format!("<longshore.Kernel {}>", self.name)
    }
}

impl Kernel {
    fn on(&self, py: Python<'_>, device: Device) -> PyResult<&Loaded> {
        let mut slot = &self.loaded;
        loop {
            match once(slot, || self.load(py, device))? {
                loaded if loaded.device == device => return Ok(loaded),
                other => slot = &other.next,
            }
        }
    }

    #[cold]
    fn load(&self, py: Python<'_>, device: Device) -> PyResult<Box<Loaded>> {
        let (kernel, layout) = detach(py, || {
            let properties = device.properties();
            let layout = self.layout(properties.vendor.unwrap_or(Vendor::Nvidia), &properties.architecture)?;
            Ok((UntypedKernel::compile(device, &self.source, layout.bytes)?, layout))
        })?;
        Ok(Box::new(Loaded { device, kernel: DroppedDetached::new(kernel), layout, next: OnceLock::new() }))
    }

    fn layout(&self, vendor: Vendor, architecture: &str) -> longshore::Result<Layout> {
        let layout = Layout::of(&self.source, vendor, architecture)?;
        match layout.fields.iter().find(|field| OPTIONS.contains(&&*field.name)) {
            Some(Field { name, .. }) => {
                Err(longshore::Error::invalid(name, "launch has an option of this name; rename the field"))
            }
            None => Ok(layout),
        }
    }
}

fn macro_value(name: &str, value: &Object<'_>) -> PyResult<String> {
    if value.is_instance_of::<PyBool>() {
        return Ok(u8::from(value.is_truthy()?).to_string());
    }
    if value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyString>() {
        return text(value);
    }
    wrong_type(&name, "a number or a str", value)
}

fn choose<T: Copy>(argument: &str, found: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|(name, _)| *name == found).map(|&(_, choice)| choice).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|(name, _)| name));
        PyValueError::new_err(format!("{argument}: expected one of {names:?}, found {found:?}"))
    })
}

fn current_gpu(py: Python<'_>) -> PyResult<Device> {
    let torch = Torch::get(py)?.ok_or_else(|| PyRuntimeError::new_err("kernels run on torch's GPUs: import torch"))?;
    let cuda = torch.module.bind(py).getattr(name!(py, "cuda"))?;
    let ask = |question| cuda.call_method0(question);
    if !ask(name!(py, "is_initialized"))?.is_truthy()? && !ask(name!(py, "is_available"))?.is_truthy()? {
        return Err(PyRuntimeError::new_err("kernels run on GPUs, and torch finds none"));
    }
    torch.gpu(ask(name!(py, "current_device"))?.extract()?)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Kernel>()?;
    fastcall::add::<Kernel>(module.py())?;
    module.add_class::<Sampler>()
}
