//! NVIDIA: the driver API of CUDA 12 and 13, and NVRTC.

mod compiler;
mod driver;
mod pointer;
mod sys;
mod texture;

pub(crate) use {compiler::Nvrtc, driver::Cuda};
