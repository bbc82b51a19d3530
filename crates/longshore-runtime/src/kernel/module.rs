//! Machine code that is loaded on a GPU.

use std::ffi::CString;
use std::sync::atomic::{AtomicU32, Ordering};

use longshore_driver::{RawFunction, RawModule};

use super::Source;
use super::arguments::ArgumentPath;
use crate::{Device, Error, Result, Vendor, retire};

/// A kernel, built for one way of passing its arguments.
pub(super) struct Module {
    device: Device,
    raw: RawModule,
    /// HIP goes on reading the code after it has loaded it.
    code: Vec<u8>,
    pub function: RawFunction,
    pub max_threads: u32,
    /// What the kernel declares with a size.
    static_shared_bytes: u32,
    /// The dynamic shared memory that the driver has been told to allow: none, or all that is left.
    allowed_shared_bytes: AtomicU32,
    /// Where constant-memory arguments go.
    pub constants: u64,
}

impl Module {
    pub fn load(device: Device, vendor: Vendor, source: &Source, bytes: usize, path: ArgumentPath) -> Result<Self> {
        let code = source.build(vendor, &device.properties().architecture, bytes, path)?;
        // SAFETY: the code is the compiler's own output, or an undamaged copy from the cache, whose
        // folder the user trusts as they do their libraries.
        let raw = device.call_beside_capture(|driver| unsafe { driver.load_module(&code) })?;
        let mut module = Self {
            device,
            raw,
            code,
            function: RawFunction(0),
            max_threads: 0,
            static_shared_bytes: 0,
            allowed_shared_bytes: 0.into(),
            constants: 0,
        };

        let name = CString::new(source.name.as_str()).unwrap_or_default();
        // SAFETY: `module` keeps the module loaded.
        device.call_beside_capture(|driver| unsafe {
            module.function = driver.function(raw, &name)?;
            module.max_threads = driver.max_threads(module.function)?;
            module.static_shared_bytes = driver.static_shared_bytes(module.function)?;
            if path == ArgumentPath::Constant {
                module.constants = driver.variable(raw, c"ls_arguments")?;
            }
            Ok(())
        })?;
        Ok(module)
    }

    /// Readies the kernel `name` for blocks with `bytes` of dynamic shared memory, or says why they cannot have it.
    #[inline]
    pub fn allow_shared_bytes(&self, name: &str, bytes: usize) -> Result<u32> {
        if bytes > self.allowed_shared_bytes.load(Ordering::Acquire) as usize {
            self.allow_more(name, bytes)?;
        }
        Ok(bytes as u32)
    }

    #[cold]
    fn allow_more(&self, name: &str, bytes: usize) -> Result<()> {
        let (device, own) = (self.device, self.static_shared_bytes);
        let limit = device.properties().shared_bytes;
        let left = limit.saturating_sub(own);
        if bytes > left as usize {
            let cause =
                format!("{bytes} is too much: {device} gives a block {limit}, and {name} declares {own} of them");
            return Err(Error::invalid("shared_bytes", cause));
        }
        // SAFETY: `self` keeps the module loaded.
        device.call_beside_capture(|driver| unsafe { driver.allow_shared_bytes(self.function, left) })?;
        self.allowed_shared_bytes.store(left, Ordering::Release);
        Ok(())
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
