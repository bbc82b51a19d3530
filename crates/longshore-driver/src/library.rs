//! Finding a vendor's library, and binding its functions.

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::{Error, Result};

static EXTRA_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Also looks for vendors' libraries in `folder`, such as one that a Python package installed.
pub fn add_search_folder(folder: PathBuf) {
    EXTRA_FOLDERS.lock().unwrap_or_else(PoisonError::into_inner).push(folder);
}

/// A library that is never unloaded, so its functions may be kept for good.
pub(crate) struct Library {
    handle: &'static libloading::Library,
}

impl Library {
    /// The error is the loader's own words.
    pub fn open(path: &Path) -> std::result::Result<Self, String> {
        // SAFETY: only the vendors' own libraries are named, and they are made to be loaded this way.
        let handle = unsafe { libloading::Library::new(path.as_os_str()) };
        let handle = handle.map_err(|error| error.source().map(ToString::to_string).unwrap_or_default())?;
        Ok(Self { handle: Box::leak(Box::new(handle)) })
    }

    /// The copies of `stem` that the process has loaded already.
    pub fn loaded(stem: &str) -> impl Iterator<Item = Self> {
        loaded_copies(stem).into_iter().filter_map(|path| Self::open(&path).ok())
    }

    /// The copies of `stem` (`libnvrtc.so`) in order of preference: those that the process has
    /// loaded already, as torch's; then each major version in the loader's path and in `folders`.
    pub fn candidates(stem: &str, majors: &[u32], folders: Vec<PathBuf>) -> Vec<PathBuf> {
        let mut paths = loaded_copies(stem);
        let extra = EXTRA_FOLDERS.lock().unwrap_or_else(PoisonError::into_inner).clone();
        for major in majors {
            let name = format!("{stem}.{major}");
            paths.push(PathBuf::from(&name));
            paths.extend(extra.iter().chain(&folders).map(|folder| folder.join(&name)));
        }
        paths
    }

    /// What `accept` makes of the first of `paths` that loads and suits it. Otherwise the error states
    /// `problem`, and what was wrong with the first copy that is there.
    pub fn find<T>(
        paths: impl IntoIterator<Item = PathBuf>,
        problem: &str,
        remedy: &'static str,
        accept: impl Fn(Self) -> Result<T>,
    ) -> Result<T> {
        let mut cause = None;
        for path in paths {
            match Self::open(&path).map(&accept) {
                Ok(Ok(found)) => return Ok(found),
                Ok(Err(Error::Missing { problem, .. })) => cause = cause.or(Some(problem)),
                Ok(Err(other)) => return Err(other),
                // The loader starts with the file that it could not use, which may be one that ours needs.
                Err(words) if path.is_file() || !words.starts_with(&*path.to_string_lossy()) => {
                    cause = cause.or(Some(words))
                }
                Err(_) => {}
            }
        }
        Err(Error::missing(cause.map_or(problem.into(), |cause| format!("{problem} ({cause})")), remedy))
    }

    /// # Safety
    /// `F` is the symbol's true function type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type, and the library outlives every use.
        unsafe { self.handle.get::<F>(name.as_bytes()) }.ok().map(|symbol| *symbol)
    }

    /// # Safety
    /// As [`Self::function`].
    pub unsafe fn required<F: Copy>(&self, name: &str, remedy: &'static str) -> Result<F> {
        // SAFETY: the caller's conditions are the same.
        unsafe { self.function(name) }
            .ok_or_else(|| Error::missing(format!("the installed library is too old to have {name}"), remedy))
    }
}

/// In the order of their loading. ROCm's pip packages hold two copies of HIP, and torch's streams belong to the first.
fn loaded_copies(stem: &str) -> Vec<PathBuf> {
    unsafe extern "C" fn note(library: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader describes a library that stays loaded meanwhile, and hands on the list below.
        unsafe { (*paths.cast::<Vec<PathBuf>>()).push(text((*library).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `note` takes the list as what it is.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    paths.retain(|path| path.file_name().is_some_and(|name| name.as_bytes().starts_with(stem.as_bytes())));
    paths
}

/// `subfolder` of the folder that each variable names, and then of `usual`. An empty variable must not
/// mean the working folder.
pub(crate) fn toolkit_folders(variables: &[&str], usual: &str, subfolder: &str) -> Vec<PathBuf> {
    let roots = variables.iter().filter_map(std::env::var_os).map(PathBuf::from);
    let conda = std::env::var_os("CONDA_PREFIX").map(|root| Path::new(&root).join("lib"));
    roots
        .chain([usual.into()])
        .map(|root| root.join(subfolder))
        .chain(conda)
        .filter(|folder| folder.is_absolute())
        .collect()
}

/// The real file that holds `function`.
pub(crate) fn file_of(function: *const c_void) -> PathBuf {
    // SAFETY: `Dl_info` is four pointers, for which null is valid; dladdr takes any address, and
    // leaves the name null or pointing at the loader's own string.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(function, &mut info);
        text(info.dli_fname)
    };
    std::fs::canonicalize(&name).unwrap_or_else(|_| name.into())
}

/// # Safety
/// `pointer` is null or points at a C string.
pub(crate) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: not null, so a C string.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

/// The text that a library wrote into `buffer`.
pub(crate) fn text_in(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// Declares a table of a library's C functions, and `bind`, which looks them up.
macro_rules! functions {
    (
        $table:ident {
            $(fn $name:ident($($parameter:ident: $type:ty),*) -> $returns:ty;)*
        }
        $(optional {
            $(fn $maybe:ident($($maybe_parameter:ident: $maybe_type:ty),*) -> $maybe_returns:ty;)*
        })?
    ) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($parameter: $type),*) -> $returns,)*
            $($(pub $maybe: Option<unsafe extern "C" fn($($maybe_parameter: $maybe_type),*) -> $maybe_returns>,)*)?
        }

        impl $table {
            pub fn bind(library: &$crate::library::Library, remedy: &'static str) -> $crate::Result<Self> {
                // SAFETY: each type is the one in the vendor's header, which a test checks.
                unsafe {
                    Ok(Self {
                        $($name: library.required(stringify!($name), remedy)?,)*
                        $($($maybe: library.function(stringify!($maybe)),)*)?
                    })
                }
            }
        }
    };
}

/// Calls a function of `$self.sys`, and has `$self.check` judge its code. An argument written
/// `out` is where the function leaves its result, which is then returned.
macro_rules! call {
    ($self:ident.$name:ident(out $(, $argument:expr)*)) => {{
        let mut out = Default::default();
        call!($self.$name(&mut out $(, $argument)*)).map(|()| out)
    }};
    ($self:ident.$name:ident($($argument:expr),*)) => {{
        #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe)]
        // SAFETY: in an unsafe method, the caller has met the conditions on `Driver`; a safe method
        // passes only numbers, which the library checks, and pointers to its own locals.
        let code = unsafe { ($self.sys.$name)($($argument),*) };
        $self.check(stringify!($name), code)
    }};
}

pub(crate) use {call, functions};

#[cfg(test)]
mod tests {
    #[test]
    fn no_library_is_looked_for_in_the_working_folder() {
        // Cargo sets this one to a bare name.
        let folders = super::toolkit_folders(&["CARGO_PKG_NAME"], "/opt/rocm", "lib");
        assert_eq!(folders[0], std::path::Path::new("/opt/rocm/lib"));
    }
}
