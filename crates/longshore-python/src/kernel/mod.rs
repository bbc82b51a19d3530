//! `longshore.Kernel`. A launch takes microseconds, so no Python code lies between the caller and this.

mod fields;
mod sampler;
mod scalar;
mod tensor;

use std::collections::BTreeMap;
use std::sync::Arc;

use longshore::{ArgumentHint, Device, GridPolicy, Launch, Source, Vendor};
use longshore_runtime::internal::{Field, Layout, UntypedKernel, release_finished};
use parking_lot::Mutex;
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyString, PyTuple};

use self::fields::Filler;
use self::sampler::Sampler;
use crate::detach::{detach, quietly};
use crate::error::OrRaise;
use crate::number::{count, text};
use crate::once::name;
use crate::torch::{self, Torch};

type Object<'py> = Bound<'py, PyAny>;

/// The keywords of `launch` that are not fields.
const OPTIONS: [&str; 4] = ["shared_bytes", "stream", "arguments", "policy"];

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
    /// Locked only with the GIL, and never while Python code runs.
    loaded: Mutex<Vec<Arc<Loaded>>>,
}

/// A kernel on one GPU.
struct Loaded {
    device: Device,
    kernel: WaitsWhenDropped<UntypedKernel>,
    layout: Layout,
    /// The fields' names.
    keys: Vec<Py<PyString>>,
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
        Ok(Self { name, source, loaded: Mutex::default() })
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

    /// Queues up to `blocks` blocks of `threads` threads, and returns without waiting.
    ///
    /// Each field of the argument struct is a keyword, and is checked against its type before anything runs. A pointer
    /// takes a contiguous tensor on the GPU, a pinned array or None, whose memory lasts until the kernel has ended.
    ///
    /// Args:
    ///     shared_bytes: Each block's memory for an `extern __shared__` array.
    ///     stream: By default, torch's current one on the GPU of the first tensor.
    ///     arguments: How the struct travels: "light", "heavy" or "global". By default its size decides.
    ///     policy: When the grid is cut short: "always_cap" or "cap_on_overflow". By default the vendor decides.
    // With any other signature, PyO3 would copy the keywords.
    #[pyo3(
        signature = (*args, **kwargs),
        text_signature = "($self, blocks, threads, /, *, shared_bytes=0, stream=None, arguments=None, policy=None, **fields)"
    )]
    fn launch(this: &Bound<'_, Self>, args: &Bound<'_, PyTuple>, kwargs: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
        let py = this.py();
        let keywords = kwargs.cloned().unwrap_or_else(|| PyDict::new(py));
        if args.len() != 2 {
            return Err(PyTypeError::new_err("launch takes blocks and threads by position, and all else by name"));
        }
        let (blocks, threads) = (args.get_borrowed_item(0)?, args.get_borrowed_item(1)?);
        let mut launch = Launch::new(count("blocks", &blocks, 0)?, count("threads", &threads, 1)?);

        let given = keywords.get_item(name!(py, "stream"))?.filter(|stream| !stream.is_none());
        let device = if given.is_some() { Device::cpu() } else { gpu_for(&keywords)? };
        let stream = torch::stream(py, device, given.as_ref())?;
        let loaded = this.get().on(py, stream.device())?;

        let mut filler = Filler::new(&stream, given.as_ref(), loaded.layout.bytes);
        for (field, key) in loaded.layout.fields.iter().zip(&loaded.keys) {
            match keywords.get_item(key)? {
                Some(value) => filler.fill(field, &value)?,
                None => return Err(this.get().misfit(&loaded.layout.fields, &keywords)?),
            }
        }
        if keywords.len() > loaded.keys.len() {
            launch = this.get().with_options(launch, &loaded, &keywords)?;
        }

        let Filler { bytes, buffers, samplers, .. } = filler;
        // The default stream cannot capture, which spares the question.
        if stream.as_raw() != 0 && stream.is_capturing().or_raise()? {
            std::mem::forget((this.clone(), samplers));
        }
        let queue = || {
            // SAFETY: the bytes are the struct's, and the memory of its pointers lasts. What the kernel does with them
            // is its author's word, as the manual says.
            let queued = unsafe { loaded.kernel.get().launch(&stream, launch, &bytes) };
            if buffers.is_empty() {
                release_finished(stream.device());
                return queued;
            }
            stream.hold(buffers).and(queued)
        };
        quietly(py, queue).or_raise()
    }

    fn __repr__(&self) -> String {
        format!("<longshore.Kernel {}>", self.name)
    }
}

impl Kernel {
    fn on(&self, py: Python<'_>, device: Device) -> PyResult<Arc<Loaded>> {
        if let Some(loaded) = self.loaded.lock().iter().find(|loaded| loaded.device == device) {
            return Ok(loaded.clone());
        }
        let (kernel, layout) = detach(py, || {
            let properties = device.properties();
            let layout = self.layout(properties.vendor.unwrap_or(Vendor::Nvidia), &properties.architecture)?;
            Ok((UntypedKernel::compile(device, &self.source, layout.bytes)?, layout))
        })?;
        let keys = layout.fields.iter().map(|field| PyString::intern(py, &field.name).unbind()).collect();
        let loaded = Arc::new(Loaded { device, kernel: WaitsWhenDropped(Some(kernel)), layout, keys });
        // If another thread was first, this copy serves one launch, and lives on for a graph's sake.
        self.loaded.lock().push(loaded.clone());
        Ok(loaded)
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

    fn with_options(&self, mut launch: Launch, loaded: &Loaded, keywords: &Bound<'_, PyDict>) -> PyResult<Launch> {
        const HINTS: [(&str, ArgumentHint); 3] =
            [("light", ArgumentHint::Light), ("heavy", ArgumentHint::Heavy), ("global", ArgumentHint::ForceGlobal)];
        const POLICIES: [(&str, GridPolicy); 2] =
            [("always_cap", GridPolicy::AlwaysCap), ("cap_on_overflow", GridPolicy::CapOnOverflow)];
        for (key, value) in keywords.iter().filter(|(key, _)| !loaded.keys.iter().any(|field| field.is(key))) {
            launch = match key.cast::<PyString>()?.to_str()? {
                "shared_bytes" => launch.shared_bytes(count("shared_bytes", &value, 0)?),
                "arguments" if !value.is_none() => launch.arguments(choose("arguments", &text(&value)?, &HINTS)?),
                "policy" if !value.is_none() => launch.policy(choose("policy", &text(&value)?, &POLICIES)?),
                key if is_keyword(&loaded.layout.fields, key) => launch,
                _ => return Err(self.misfit(&loaded.layout.fields, keywords)?),
            };
        }
        Ok(launch)
    }

    /// The error for keywords that are not the struct's fields.
    #[cold]
    fn misfit(&self, fields: &[Field], keywords: &Bound<'_, PyDict>) -> PyResult<PyErr> {
        let given: Vec<String> = keywords.keys().extract()?;
        let names = Vec::from_iter(fields.iter().map(|field| field.name.clone()));
        let unknown = given.iter().filter(|key| !is_keyword(fields, key)).map(|key| format!("{key} is unknown"));
        let missing = names.iter().filter(|name| !given.contains(name)).map(|name| format!("{name} is missing"));
        let faults = Vec::from_iter(unknown.chain(missing)).join(", ");
        Ok(PyTypeError::new_err(format!("{} has the fields ({}): {faults}", self.name, names.join(", "))))
    }
}

fn is_keyword(fields: &[Field], key: &str) -> bool {
    OPTIONS.contains(&key) || fields.iter().any(|field| field.name == key)
}

fn macro_value(name: &str, value: &Object<'_>) -> PyResult<String> {
    if value.is_instance_of::<PyBool>() {
        return Ok(u8::from(value.is_truthy()?).to_string());
    }
    if value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyString>() {
        return text(value);
    }
    Err(PyTypeError::new_err(format!("{name}: expected a number or a str, found {}", text(&value.get_type())?)))
}

fn choose<T: Copy>(argument: &str, found: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|(name, _)| *name == found).map(|&(_, choice)| choice).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|(name, _)| name));
        PyValueError::new_err(format!("{argument}: expected one of {names:?}, found {found:?}"))
    })
}

/// The GPU of the first value that has one.
fn gpu_for(keywords: &Bound<'_, PyDict>) -> PyResult<Device> {
    let found = keywords.iter().find_map(|(_, value)| fields::gpu_of(&value).transpose());
    found.unwrap_or_else(|| current_gpu(keywords.py()))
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

/// Something whose drop waits for the GPU, and so lets go of the GIL.
struct WaitsWhenDropped<T: Send>(Option<T>);

impl<T: Send> WaitsWhenDropped<T> {
    fn get(&self) -> &T {
        self.0.as_ref().expect("it is taken only by the drop")
    }
}

impl<T: Send> Drop for WaitsWhenDropped<T> {
    fn drop(&mut self) {
        Python::try_attach(|py| quietly(py, || drop(self.0.take())));
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Kernel>()?;
    module.add_class::<Sampler>()
}
