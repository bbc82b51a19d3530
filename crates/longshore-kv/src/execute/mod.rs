//! Carrying a transfer out. Nothing here chooses.

pub(crate) mod cpu;
pub(crate) mod gpu;
