//! `longshore.kv.Transfer`.

use longshore::{Device, kv};
use pyo3::prelude::*;

use super::{Object, layer_number};
use crate::detach::detach;
use crate::error::OrRaise;
use crate::torch;

/// Rows on their way. Dropping it neither waits nor cancels.
#[pyclass(frozen, module = "longshore.kv")]
pub struct Transfer {
    pub transfer: kv::Transfer,
    pub device: Device,
}

#[pymethods]
impl Transfer {
    /// Makes the stream that is current now wait until `layer` has arrived. The host does not wait.
    ///
    /// A stream that is capturing a graph is refused, unless the layer is there already.
    fn wait_layer(&self, layer: &Object<'_>) -> PyResult<()> {
        let stream = torch::stream(layer.py(), self.device, None)?;
        self.transfer.wait_layer(layer_number("layer", layer)?, &stream).or_raise()
    }

    /// Whether the transfer has ended. It does not wait, and raises if the transfer has failed.
    fn done(&self) -> PyResult<bool> {
        self.transfer.done().or_raise()
    }

    /// Waits for the transfer to end, and raises if it has failed.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        detach(py, || self.transfer.synchronize())
    }

    /// What takes its rows over the link: "kernel", "copy_engine", "both" or "cpu".
    #[getter]
    fn carrier(&self) -> String {
        self.transfer.carrier().to_string()
    }

    /// The bytes of the rows that it moves.
    #[getter]
    fn bytes(&self) -> u64 {
        self.transfer.bytes()
    }

    /// The bytes that crossed the link for them, which only packing or a codec makes differ; or None until it has ended.
    #[getter]
    fn link_bytes(&self) -> PyResult<Option<u64>> {
        self.transfer.link_bytes().or_raise()
    }

    /// Its time from its turn on the stream to its end, or None until it has ended.
    #[getter]
    fn seconds(&self) -> PyResult<Option<f64>> {
        Ok(self.transfer.elapsed().or_raise()?.map(|time| time.as_secs_f64()))
    }
}
