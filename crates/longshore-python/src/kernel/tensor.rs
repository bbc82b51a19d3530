//! The quick way for a launch to take a usual tensor: contiguous, on a GPU, and from torch's own allocator.
//!
//! Holding one would cost an event, and keep its memory from torch for as long as the GPU lags behind the host.
//! `record_stream` has the allocator wait instead, only once the tensor is freed, and only if it was made on another
//! stream. That call is slow, but once is enough for a storage and a stream.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use longshore::{Device, Stream};
use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyType, PyWeakrefReference};

use super::Object;
use crate::array::{Dlpack, Glance, is_contiguous};
use crate::once::{name, once};
use crate::torch::Torch;

/// Past this many, the notes start afresh. Most are then of tensors that are gone.
const MOST_NOTES: usize = 4096;

/// By the address of the tensor's object. These are locked only with the GIL, and never while Python code runs.
static NOTES: Mutex<BTreeMap<usize, Note>> = Mutex::new(BTreeMap::new());
static LAST_STREAM: Mutex<Option<(StreamId, Py<PyAny>)>> = Mutex::new(None);

type StreamId = (Device, usize);

/// A note that a tensor's memory is recorded on a stream. It has no reference to the tensor: `torch.utils.swap_tensors`
/// refuses one that has even a weak one.
struct Note {
    /// torch keeps a storage's object for as long as the storage.
    storage: Py<PyWeakrefReference>,
    span: (u64, usize),
    stream: StreamId,
}

#[derive(Clone, Copy)]
pub struct Seen {
    pub gpu: Device,
    pub address: u64,
    pub dlpack_type: u32,
    bytes: usize,
}

/// The classes whose methods are torch's own, and how to look at them.
struct Plain {
    classes: [Py<PyAny>; 2],
    dlpack: Option<Dlpack>,
}

/// `None` unless `value` is a contiguous tensor on a GPU, of a plain class, in torch 2.10 or later.
pub fn look(value: &Object<'_>) -> PyResult<Option<Seen>> {
    static PLAIN: OnceLock<Plain> = OnceLock::new();
    let py = value.py();
    let Some(torch) = Torch::get(py)? else { return Ok(None) };
    let plain = once(&PLAIN, || {
        let parameter = torch.module.bind(py).getattr("nn")?.getattr("Parameter")?.unbind();
        let dlpack = Dlpack::of(torch.tensor.bind(py).cast::<PyType>()?)?;
        Ok(Plain { classes: [torch.tensor.clone_ref(py), parameter], dlpack })
    })?;
    let is_plain = plain.classes.iter().any(|class| class.as_ptr() == value.get_type_ptr().cast());
    let Some(dlpack) = plain.dlpack.filter(|_| is_plain) else { return Ok(None) };

    let read = |Glance { address, traits: [dlpack_type, device], shape, strides }: Glance<'_>| {
        const CUDA: u32 = 2;
        const ROCM: u32 = 10;
        // Only a complex tensor can be a conjugate, whose memory does not hold its values.
        const COMPLEX: u8 = 5;
        let [code, bits, ..] = dlpack_type.to_le_bytes();
        let lengths = shape.iter().map(|&length| length as usize);
        let is_usual = matches!(device as u32, CUDA | ROCM)
            && code != COMPLEX
            && address != 0
            && is_contiguous(lengths.clone().zip(strides.iter().copied()), 1);
        is_usual.then(|| {
            ((device >> 32) as u32, address, dlpack_type as u32, lengths.product::<usize>() * usize::from(bits / 8))
        })
    };
    // SAFETY: it is of that class, or of `Parameter`, which is a subclass.
    match unsafe { dlpack.at(value, read) } {
        Ok(Some((ordinal, address, dlpack_type, bytes))) => {
            Ok(Some(Seen { gpu: torch.gpu(ordinal)?, address, dlpack_type, bytes }))
        }
        Err(cause) if !cause.is_instance_of::<PyException>(py) => Err(cause),
        _ => Ok(None),
    }
}

/// The GPU of a tensor of any kind.
pub fn gpu_of(value: &Object<'_>) -> PyResult<Option<Device>> {
    let py = value.py();
    match Torch::get(py)? {
        Some(torch)
            if value.is_instance(torch.tensor.bind(py))? && value.getattr(name!(py, "is_cuda"))?.is_truthy()? =>
        {
            torch.gpu(value.call_method0(name!(py, "get_device"))?.extract()?).map(Some)
        }
        _ => Ok(None),
    }
}

/// Has torch keep the tensor's memory for `stream`'s work. False if it cannot, or if that memory is not as it seems.
pub fn lend(tensor: &Object<'_>, seen: Seen, stream: &Stream, given: Option<&Object<'_>>) -> PyResult<bool> {
    static STORAGE_OF: OnceLock<Py<PyAny>> = OnceLock::new();
    let (py, key, stream) = (tensor.py(), tensor.as_ptr() as usize, (stream.device(), stream.as_raw()));
    let storage_of = once(&STORAGE_OF, || Ok(tensor.get_type().getattr("untyped_storage")?.unbind()))?;
    let (storage, span) = (storage_of.bind(py).call1((tensor,))?, (seen.address, seen.bytes));
    let is_neg = || tensor.call_method0(name!(py, "is_neg"))?.is_truthy();
    let holds = |note: &Note| {
        (note.span, note.stream) == (span, stream)
            && note.storage.bind(py).upgrade().is_some_and(|own| own.is(&storage))
    };
    if NOTES.lock().get(&key).is_some_and(holds) {
        // Another view may have the noted one's address. `z.conj().imag` is contiguous only as a single number.
        return Ok(seen.bytes > size_of::<f64>() || !is_neg()?);
    }
    // Only what an allocator of torch's made can be resized. And it may have been shrunk, as offloading does.
    if !storage.call_method0(name!(py, "resizable"))?.is_truthy()?
        || storage.call_method0(name!(py, "nbytes"))?.extract::<usize>()? < seen.bytes
        || is_neg()?
    {
        return Ok(false);
    }
    let torchs_stream = given.cloned().map_or_else(|| current_stream(py, stream), Ok)?;
    tensor.call_method1(name!(py, "record_stream"), (torchs_stream,))?;

    let note = Note { storage: PyWeakrefReference::new(&storage)?.unbind(), span, stream };
    let mut notes = NOTES.lock();
    if notes.len() >= MOST_NOTES {
        notes.clear();
    }
    notes.insert(key, note);
    Ok(true)
}

/// The `torch.cuda.Stream` of the current stream, whose making takes microseconds.
fn current_stream(py: Python<'_>, id: StreamId) -> PyResult<Object<'_>> {
    if let Some((_, stream)) = LAST_STREAM.lock().as_ref().filter(|(last, _)| *last == id) {
        return Ok(stream.bind(py).clone());
    }
    let stream = py.import("torch")?.getattr("cuda")?.call_method1("current_stream", (id.0.ordinal(),))?;
    let _dropped_unlocked = LAST_STREAM.lock().replace((id, stream.clone().unbind()));
    Ok(stream)
}
