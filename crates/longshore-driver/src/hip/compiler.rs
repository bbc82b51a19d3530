//! [`Compiler`] over hiprtc.

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::ptr::null;

use super::sys::{ComgrFunctions, CompilerFunctions};
use super::{MAJORS, rocm_folders};
use crate::library::{Library, file_of, text};
use crate::rtc::Rtc;
use crate::{Compiler, Error, Program, Result, Version};

const INSTALL: &str = "install hiprtc and comgr from the same ROCm as the HIP runtime (the package hip-runtime-amd)";

pub struct Hiprtc {
    rtc: Rtc,
    name: String,
    library: PathBuf,
    architectures: Vec<String>,
}

impl Hiprtc {
    pub fn load(driver: Option<Version>) -> Result<Self> {
        let majors = driver.map_or(MAJORS.to_vec(), |version| vec![version.major]);
        // HIP 5 may have no library of that name, and carries the compiler itself.
        let sys = ["libhiprtc.so", "libamdhip64.so"]
            .into_iter()
            .flat_map(|stem| Library::candidates(stem, &majors, rocm_folders()))
            .find_map(|library| CompilerFunctions::bind(&library, INSTALL).ok())
            .ok_or_else(|| Error::missing("no compiler: libhiprtc.so could not be loaded", INSTALL))?;
        let library = file_of(sys.hiprtcCreateProgram as *const c_void);
        Ok(Self {
            rtc: Rtc {
                create: sys.hiprtcCreateProgram,
                compile: sys.hiprtcCompileProgram,
                log: (sys.hiprtcGetProgramLogSize, sys.hiprtcGetProgramLog),
                code: (sys.hiprtcGetCodeSize, sys.hiprtcGetCode),
                destroy: sys.hiprtcDestroyProgram,
            },
            // `hiprtcVersion` says 9.0 whatever the release; the file's name tells more.
            name: format!("hiprtc ({})", library.file_name().unwrap_or_default().display()),
            architectures: known_architectures(&library)?,
            library,
        })
    }
}

/// Asks comgr, the compiler beneath hiprtc: the copy beside it, or else the loader's.
fn known_architectures(hiprtc: &Path) -> Result<Vec<String>> {
    let beside = ["so.3", "so.2", "so"].map(|end| hiprtc.with_file_name(format!("libamd_comgr.{end}")));
    let comgr = (beside.iter().filter_map(Library::open))
        .chain(Library::candidates("libamd_comgr.so", &[3, 2], rocm_folders()))
        .next()
        .ok_or_else(|| Error::missing("no compiler: libamd_comgr.so could not be loaded", INSTALL))?;
    let sys = ComgrFunctions::bind(&comgr, INSTALL)?;
    let mut count = 0;
    // SAFETY: the call writes to a local.
    unsafe { (sys.amd_comgr_get_isa_count)(&mut count) };
    let processor = |index| {
        let mut name = null();
        // SAFETY: comgr leaves the pointer null, or points it at a static `amdgcn-amd-amdhsa--gfx942`.
        let name = unsafe {
            (sys.amd_comgr_get_isa_name)(index, &mut name);
            text(name)
        };
        Some(name.split_once("--")?.1.to_owned())
    };
    Ok((0..count).filter_map(processor).collect())
}

impl Compiler for Hiprtc {
    fn name(&self) -> &str {
        &self.name
    }

    fn library(&self) -> &Path {
        &self.library
    }

    fn options(&self, architecture: &str) -> Vec<String> {
        vec![format!("--offload-arch={architecture}"), "-std=c++17".into(), "-O3".into()]
    }

    fn check_architecture(&self, architecture: &str) -> Result<()> {
        let processor = architecture.split(':').next();
        if self.architectures.iter().any(|known| known.split(':').next() == processor) {
            return Ok(());
        }
        let problem = format!("{} cannot compile for {architecture}", self.name);
        Err(Error::missing(problem, "install a release of ROCm that knows this GPU"))
    }

    fn compile(&self, program: Program<'_>, architecture: &str) -> Result<Vec<u8>> {
        // hiprtc ends the process when it meets an architecture that it does not know.
        self.check_architecture(architecture)?;
        self.rtc.compile(program, self.options(architecture))
    }
}
