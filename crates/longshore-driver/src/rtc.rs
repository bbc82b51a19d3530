//! One compilation. NVRTC and hiprtc have the same calls under different names.

use std::ffi::{CString, c_char, c_int};

use crate::library::text_in;
use crate::{Error, Program, Result};

/// An `nvrtcProgram` or `hiprtcProgram`.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct RawProgram(usize);

pub type Strings = *const *const c_char;
type GetSize = unsafe extern "C" fn(RawProgram, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(RawProgram, *mut c_char) -> c_int;

pub(crate) struct Rtc {
    pub create: unsafe extern "C" fn(*mut RawProgram, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    pub compile: unsafe extern "C" fn(RawProgram, c_int, Strings) -> c_int,
    pub log: (GetSize, GetBytes),
    pub code: (GetSize, GetBytes),
    pub destroy: unsafe extern "C" fn(*mut RawProgram) -> c_int,
}

impl Rtc {
    pub fn compile(&self, program: Program<'_>, options: Vec<String>) -> Result<Vec<u8>> {
        let failure = |log| Error::Compile { name: program.name.to_string_lossy().into(), log };
        let options: Vec<CString> = options
            .iter()
            .chain(program.options)
            .map(|option| CString::new(option.as_str()).map_err(|error| failure(error.to_string())))
            .collect::<Result<_>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (names, texts): (Vec<_>, Vec<_>) =
            program.headers.iter().map(|(name, text)| (name.as_ptr(), text.as_ptr())).unzip();

        let mut raw = RawProgram::default();
        // SAFETY: the strings outlive the program, each list has the length given with it, and
        // `raw` is used only between its creation and its destruction.
        unsafe {
            let (source, name) = (program.source.as_ptr(), program.name.as_ptr());
            let status = (self.create)(&mut raw, source, name, names.len() as c_int, texts.as_ptr(), names.as_ptr());
            if status != 0 {
                return Err(failure(format!("the compiler refused the program (code {status})")));
            }
            let status = (self.compile)(raw, options.len() as c_int, options.as_ptr());
            let code = if status == 0 { output(raw, self.code) } else { None };
            let result = code.ok_or_else(|| {
                let log = text_in(&output(raw, self.log).unwrap_or_default());
                failure(format!("{log}(code {status})"))
            });
            (self.destroy)(&mut raw);
            result
        }
    }
}

/// # Safety
/// `program` is alive.
unsafe fn output(program: RawProgram, (size, bytes): (GetSize, GetBytes)) -> Option<Vec<u8>> {
    let mut len = 0;
    // SAFETY: the buffer has the size that the compiler asked for.
    unsafe {
        (size(program, &mut len) == 0 && len > 0).then_some(())?;
        let mut buffer = vec![0u8; len];
        (bytes(program, buffer.as_mut_ptr().cast()) == 0).then_some(buffer)
    }
}
