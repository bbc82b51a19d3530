//! What makes an operator safe: its outputs are allocated, and its arrays ordered and held.

use longshore_runtime::internal::scratch;
use longshore_runtime::{Error, Result, Stream};

use crate::Array;
use crate::output::{Allocate, Made, Output};

/// Runs `operator` once its inputs are written, and keeps its arrays until the stream has passed it.
pub fn run<T>(
    stream: &Stream,
    inputs: &[&Array],
    operator: impl FnOnce(Allocate) -> Result<T>,
) -> Result<(T, Made<Array>)> {
    // Asking refuses a GPU in a forked child, before any lock that the fork may have left held.
    let (device, capturing) = (stream.device(), stream.is_capturing()?);
    inputs.iter().try_for_each(|input| input.order_before(stream))?;
    let mut outputs = Made::default();
    let result = operator(&mut |name, element, shape| {
        if name == Output::Workspace {
            return Err(no_pool());
        }
        // Freeing an allocation would wait for the GPU; scratch memory is reused instead.
        let bytes = shape.iter().product::<usize>() * element.bytes();
        let buffer = if device.is_cpu() { device.allocate(bytes) } else { scratch(device, bytes) }?;
        let address = buffer.address();
        // SAFETY: only this operator writes it, and its readers wait for `written`.
        outputs.0.push((name, unsafe { Array::from_buffer(buffer, element) }?));
        Ok(address)
    });
    let made = outputs.0.iter().map(|(_, output)| output);
    stream.hold(inputs.iter().copied().chain(made).cloned().collect::<Vec<_>>())?;
    let result = result?;
    let written = (!capturing).then(|| stream.record()).transpose()?;
    outputs.0.iter_mut().for_each(|(_, output)| output.written = written.clone());
    Ok((result, outputs))
}

/// The answer to a request for [`Output::Workspace`]: our memory comes from the driver, which has just refused.
pub fn no_pool() -> Error {
    Error::OutOfMemory(String::new())
}
