//! AMD: HIP 5, 6 and 7, hiprtc, and the little that only HSA and comgr can tell.

mod compiler;
mod driver;
mod pointer;
mod sys;
mod texture;

pub(crate) use {compiler::Hiprtc, driver::Hip};

const MAJORS: &[u32] = &[7, 6, 5];

fn rocm_folders() -> Vec<std::path::PathBuf> {
    crate::library::toolkit_folders(&["ROCM_PATH", "ROCM_HOME"], "/opt/rocm", "lib")
}
