//! [`Compiler`] over NVRTC.

use std::ffi::c_void;
use std::path::{Path, PathBuf};

use super::sys::CompilerFunctions;
use crate::library::{Library, file_of, toolkit_folders};
use crate::rtc::Rtc;
use crate::{Compiler, Error, Program, Result, Version};

const INSTALL: &str = "install NVRTC, no newer in its major version than the driver's CUDA: \
    `pip install nvidia-cuda-nvrtc` (13), `pip install nvidia-cuda-nvrtc-cu12` (12), or a CUDA toolkit, \
    and name its folder in CUDA_HOME or LD_LIBRARY_PATH if it is not found";

pub struct Nvrtc {
    rtc: Rtc,
    name: String,
    library: PathBuf,
    version: Version,
    architectures: Vec<i32>,
}

impl Nvrtc {
    pub fn load(driver: Option<Version>, architecture: Option<&str>) -> Result<Self> {
        // A driver runs the machine code of older major versions, never of newer ones.
        let newest = driver.map_or(13, |version| version.major);
        let majors: Vec<u32> = (12..=newest).rev().collect();
        let folders = toolkit_folders(&["CUDA_HOME", "CUDA_PATH"], "/usr/local/cuda", "lib64");
        let paths = Library::candidates("libnvrtc.so", &majors, folders);
        let problem = format!("no compiler: libnvrtc.so.{newest} could not be loaded");
        let nvrtc = Library::find(paths, &problem, INSTALL, |library| match Self::bind(&library)? {
            nvrtc if majors.contains(&nvrtc.version.major) => {
                architecture.map_or(Ok(()), |wanted| nvrtc.check_architecture(wanted)).map(|()| nvrtc)
            }
            nvrtc => Err(Error::missing(format!("{} does not suit this driver", nvrtc.name), INSTALL)),
        })?;
        // NVRTC opens this by name when it first compiles, and does not look beside itself.
        let _ = Library::open(&nvrtc.library.with_file_name(format!("libnvrtc-builtins.so.{}", nvrtc.version)));
        Ok(nvrtc)
    }

    fn bind(library: &Library) -> Result<Self> {
        let sys = CompilerFunctions::bind(library, INSTALL)?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: each call writes to locals, and the list has the length that NVRTC gave.
        let architectures = unsafe {
            (sys.nvrtcVersion)(&mut major, &mut minor);
            (sys.nvrtcGetNumSupportedArchs)(&mut count);
            let mut architectures = vec![0; count as usize];
            (sys.nvrtcGetSupportedArchs)(architectures.as_mut_ptr());
            architectures
        };
        let version = Version::new(major as u32, minor as u32);
        Ok(Self {
            rtc: Rtc {
                create: sys.nvrtcCreateProgram,
                compile: sys.nvrtcCompileProgram,
                log: (sys.nvrtcGetProgramLogSize, sys.nvrtcGetProgramLog),
                code: (sys.nvrtcGetCUBINSize, sys.nvrtcGetCUBIN),
                destroy: sys.nvrtcDestroyProgram,
            },
            name: format!("NVRTC {version}"),
            library: file_of(sys.nvrtcVersion as *const c_void),
            version,
            architectures,
        })
    }
}

/// What to compile for: the architecture itself, or else the first of its major version, whose code it runs too.
fn target(known: &[i32], architecture: &str) -> Option<String> {
    let own: i32 = architecture.strip_prefix("sm_")?.parse().ok()?;
    [own, own / 10 * 10].into_iter().find(|number| known.contains(number)).map(|number| format!("sm_{number}"))
}

impl Compiler for Nvrtc {
    fn name(&self) -> &str {
        &self.name
    }

    fn library(&self) -> &Path {
        &self.library
    }

    fn options(&self, architecture: &str) -> Vec<String> {
        let target = target(&self.architectures, architecture).unwrap_or(architecture.into());
        vec![format!("--gpu-architecture={target}"), "--std=c++17".into()]
    }

    fn check_architecture(&self, architecture: &str) -> Result<()> {
        if target(&self.architectures, architecture).is_some() {
            return Ok(());
        }
        let problem = format!("{} cannot compile for {architecture}", self.name);
        Err(Error::missing(problem, "install a version of NVRTC that knows this GPU"))
    }

    fn compile(&self, program: Program<'_>, architecture: &str) -> Result<Vec<u8>> {
        self.check_architecture(architecture)?;
        self.rtc.compile(program, self.options(architecture))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_unknown_gpu_gets_the_code_of_the_first_in_its_family() {
        let target = |architecture| super::target(&[89, 90, 100, 101, 120], architecture);
        for (architecture, expected) in [("sm_89", "sm_89"), ("sm_103", "sm_100"), ("sm_121", "sm_120")] {
            assert_eq!(target(architecture).as_deref(), Some(expected));
        }
        assert_eq!(["sm_110", "sm_86", "gfx90a", ""].map(target), [None, None, None, None]);
    }
}
