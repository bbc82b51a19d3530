//! [`Compiler`] over hiprtc.

use std::ffi::{CString, c_void};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use super::sys::{ComgrFunctions, CompilerFunctions};
use super::{MAJORS, rocm_folders};
use crate::library::{Library, file_of};
use crate::rtc::Rtc;
use crate::{Compiler, Error, Program, Result, Version};

const INSTALL: &str = "install hiprtc and comgr from the same ROCm as the HIP runtime (the package hip-runtime-amd)";

pub struct Hiprtc {
    rtc: Rtc,
    name: String,
    library: PathBuf,
    comgr: ComgrFunctions,
}

impl Hiprtc {
    pub fn load(driver: Option<Version>) -> Result<Self> {
        let majors = driver.map_or(MAJORS.to_vec(), |version| vec![version.major]);
        // HIP 5 may have no library of that name, and carries the compiler itself.
        let stems =
            ["libhiprtc.so"].into_iter().chain(driver.is_none_or(|hip| hip.major < 7).then_some("libamdhip64.so"));
        let paths = stems.flat_map(|stem| Library::candidates(stem, &majors, rocm_folders()));
        let bind = |library| CompilerFunctions::bind(&library, INSTALL);
        let sys = Library::find(paths, "no compiler: libhiprtc.so could not be loaded", INSTALL, bind)?;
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
            comgr: load_comgr(&library)?,
            library,
        })
    }
}

/// comgr, the compiler beneath hiprtc: the copy beside it, or else the loader's.
fn load_comgr(hiprtc: &Path) -> Result<ComgrFunctions> {
    let beside = ["so.3", "so.2", "so"].map(|end| hiprtc.with_file_name(format!("libamd_comgr.{end}")));
    let paths = beside.into_iter().chain(Library::candidates("libamd_comgr.so", &[3, 2], rocm_folders()));
    let comgr = Library::find(paths, "no compiler: libamd_comgr.so could not be loaded", INSTALL, Ok)?;
    ComgrFunctions::bind(&comgr, INSTALL)
}

/// Whether comgr knows both the processor and the features in `gfx90a:sramecc+:xnack-`.
fn is_known(comgr: &ComgrFunctions, architecture: &str) -> bool {
    let Ok(isa) = CString::new(format!("amdgcn-amd-amdhsa--{architecture}")) else { return false };
    let mut metadata = 0;
    // SAFETY: the name is a C string, and the metadata is destroyed only if it was made.
    unsafe {
        let known = (comgr.amd_comgr_get_isa_metadata)(isa.as_ptr(), &mut metadata) == 0;
        if known {
            (comgr.amd_comgr_destroy_metadata)(metadata);
        }
        known
    }
}

impl Compiler for Hiprtc {
    fn name(&self) -> &str {
        &self.name
    }

    fn library(&self) -> &Path {
        &self.library
    }

    fn files(&self) -> Vec<PathBuf> {
        vec![self.library.clone(), file_of(self.comgr.amd_comgr_get_isa_metadata as *const c_void)]
    }

    fn options(&self, architecture: &str) -> Vec<String> {
        vec![format!("--offload-arch={architecture}"), "-std=c++17".into(), "-O3".into()]
    }

    fn check_architecture(&self, architecture: &str) -> Result<()> {
        if is_known(&self.comgr, architecture) {
            return Ok(());
        }
        let problem = format!("{} cannot compile for {architecture}", self.name);
        Err(Error::missing(problem, "install a release of ROCm that knows this GPU"))
    }

    fn compile(&self, program: Program<'_>, architecture: &str) -> Result<Vec<u8>> {
        // hiprtc ends the process when it meets an architecture that it does not know.
        self.check_architecture(architecture)?;
        // And the prelude takes a wave's size from the architecture.
        let reserved = ["--offload-arch", "--gpu-architecture", "-mwavefrontsize"];
        let names_one = |option: &&String| reserved.iter().any(|start| option.starts_with(start));
        if let Some(option) = program.options.iter().find(names_one) {
            let log = format!("{option}: an option cannot choose the architecture or the size of its waves");
            return Err(Error::Compile { name: program.name.to_string_lossy().into(), log });
        }
        // hiprtc compiles one program at a time, and in HIP 5.2 a thread that has to wait for its
        // turn crashes unless it has called HIP before.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        self.rtc.compile(program, self.options(architecture))
    }
}
