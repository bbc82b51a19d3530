//! Machine code that is loaded on a GPU.

use std::ffi::CString;

use longshore_driver::{RawFunction, RawModule};

use super::Source;
use super::arguments::ArgumentPath;
use crate::{Device, Result, Vendor, retire};

/// A kernel, built for one way of passing its arguments.
pub(super) struct Module {
    device: Device,
    raw: RawModule,
    /// HIP goes on reading the code after it has loaded it.
    code: Vec<u8>,
    pub function: RawFunction,
    pub max_threads: u32,
    /// Where constant-memory arguments go.
    pub constants: u64,
}

impl Module {
    pub fn load(device: Device, vendor: Vendor, source: &Source, bytes: usize, path: ArgumentPath) -> Result<Self> {
        let code = source.build(vendor, &device.properties().architecture, bytes, path)?;
        // SAFETY: the code is the compiler's own output, or an undamaged copy from the cache, whose
        // folder the user trusts as they do their libraries.
        let raw = device.call_beside_capture(|driver| unsafe { driver.load_module(&code) })?;
        let mut module = Self { device, raw, code, function: RawFunction(0), max_threads: 0, constants: 0 };

        let name = CString::new(source.name.as_str()).unwrap_or_default();
        // SAFETY: `module` keeps the module loaded.
        device.call_beside_capture(|driver| unsafe {
            module.function = driver.function(raw, &name)?;
            module.max_threads = driver.max_threads(module.function)?;
            if path == ArgumentPath::Constant {
                module.constants = driver.variable(raw, c"ls_arguments")?;
            }
            Ok(())
        })?;
        Ok(module)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let (device, raw, code) = (self.device, self.raw, std::mem::take(&mut self.code));
        retire::free_when_idle(device, move |driver| {
            // SAFETY: this was the last owner, and its launches have ended.
            let _ = unsafe { driver.unload_module(raw) };
            drop(code);
        });
    }
}
