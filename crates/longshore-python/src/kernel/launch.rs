//! `Kernel.launch`. It takes microseconds, so no Python code lies between the caller and this.

use std::ffi::CStr;

use longshore::{ArgumentHint, Device, GridPolicy, Launch};
use longshore_runtime::internal::{Field, release_finished};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use super::fastcall::{Call, Method};
use super::fields::{Filler, first_gpu};
use super::{Kernel, Object, choose, current_gpu};
use crate::detach::quietly;
use crate::error::OrRaise;
use crate::number::{count, text};
use crate::torch;

/// The keywords that are not fields.
pub const OPTIONS: [&str; 4] = ["shared_bytes", "stream", "arguments", "policy"];

impl Method for Kernel {
    const NAME: &'static CStr = c"launch";
    const DOC: &'static CStr =
        cr#"launch($self, blocks, threads, /, *, shared_bytes=0, stream=None, arguments=None, policy=None, **fields)
--

Queues up to `blocks` blocks of `threads` threads, and returns without waiting.

Each field of the argument struct is a keyword, and is checked against its type before anything runs. A pointer takes a
contiguous tensor on the GPU, a pinned array or None. An array's memory lasts until the kernel has ended.

Args:
    shared_bytes: Each block's memory for an `extern __shared__` array.
    stream: By default, torch's current one on the GPU of the first tensor.
    arguments: How the struct travels: "light", "heavy" or "global". By default its size decides.
    policy: When the grid is cut short: "always_cap" or "cap_on_overflow". By default the vendor decides."#;

    fn call<'py>(this: &Bound<'py, Self>, call: Call<'_, 'py>) -> PyResult<()> {
        let (py, keywords) = (this.py(), call.keywords()?);
        let [blocks, threads] = call.positional else {
            return Err(PyTypeError::new_err("launch takes blocks and threads by position, and all else by name"));
        };
        let mut launch = Launch::new(count("blocks", blocks, 0)?, count("threads", threads, 1)?);

        let given = keywords.iter().find(|(name, value)| *name == "stream" && !value.is_none()).map(|found| found.1);
        let (stream, first) = if given.is_some() {
            // It brings its own device.
            (torch::stream(py, Device::cpu(), given)?, None)
        } else if let Some((gpu, first)) = first_gpu(keywords.iter().map(|keyword| keyword.1))? {
            (torch::stream(py, gpu, None)?, first)
        } else {
            (torch::stream(py, current_gpu(py)?, None)?, None)
        };
        let loaded = this.get().on(py, stream.device())?;

        let (fields, len) = (&loaded.layout.fields, loaded.layout.bytes);
        let (mut small, mut large) = ([0; 256], Vec::new());
        let bytes = small.get_mut(..len).unwrap_or_else(|| {
            large.resize(len, 0);
            &mut large
        });
        let (mut filler, mut filled) = (Filler::new(&stream, given, first, bytes), 0);
        for &(name, value) in &keywords {
            if let Some(field) = fields.iter().find(|field| field.name == name) {
                filler.fill(field, value)?;
                filled += 1;
            } else {
                launch = with_option(launch, name, value)?.ok_or_else(|| misfit(this.get(), fields, &keywords))?;
            }
        }
        if filled < fields.len() {
            return Err(misfit(this.get(), fields, &keywords));
        }

        let Filler { bytes, buffers, samplers, .. } = filler;
        // The default stream cannot capture, which spares the question.
        if stream.as_raw() != 0 && stream.is_capturing().or_raise()? {
            // The graph may be replayed at any time.
            std::mem::forget((this.clone(), samplers));
        }
        let queue = || {
            // SAFETY: the bytes are the struct's, and the memory of its pointers lasts. What the kernel does with them
            // is its author's word, as the manual says.
            let queued = unsafe { loaded.kernel.launch(&stream, launch, bytes) };
            if buffers.is_empty() {
                release_finished(stream.device());
                return queued;
            }
            stream.hold(buffers).and(queued)
        };
        quietly(py, queue).or_raise()
    }
}

/// `None` if there is no such option.
fn with_option(launch: Launch, name: &str, value: &Object<'_>) -> PyResult<Option<Launch>> {
    const HINTS: [(&str, ArgumentHint); 3] =
        [("light", ArgumentHint::Light), ("heavy", ArgumentHint::Heavy), ("global", ArgumentHint::ForceGlobal)];
    const POLICIES: [(&str, GridPolicy); 2] =
        [("always_cap", GridPolicy::AlwaysCap), ("cap_on_overflow", GridPolicy::CapOnOverflow)];
    Ok(match name {
        "shared_bytes" => Some(launch.shared_bytes(count(name, value, 0)?)),
        "arguments" if !value.is_none() => Some(launch.arguments(choose(name, &text(value)?, &HINTS)?)),
        "policy" if !value.is_none() => Some(launch.policy(choose(name, &text(value)?, &POLICIES)?)),
        _ => OPTIONS.contains(&name).then_some(launch),
    })
}

/// The error for keywords that are not the struct's fields.
#[cold]
fn misfit(kernel: &Kernel, fields: &[Field], keywords: &[(&str, &Object<'_>)]) -> PyErr {
    let given = Vec::from_iter(keywords.iter().map(|keyword| keyword.0).filter(|name| !OPTIONS.contains(name)));
    let names = Vec::from_iter(fields.iter().map(|field| field.name.as_str()));
    let unknown = given.iter().filter(|name| !names.contains(name)).map(|name| format!("{name} is unknown"));
    let missing = names.iter().filter(|name| !given.contains(name)).map(|name| format!("{name} is missing"));
    let faults = Vec::from_iter(unknown.chain(missing)).join(", ");
    PyTypeError::new_err(format!("{} has the fields ({}): {faults}", kernel.name, names.join(", ")))
}
