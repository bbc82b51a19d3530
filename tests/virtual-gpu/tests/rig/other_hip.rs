//! Releases of HIP that cannot be had, as a few functions in front of the real one.

use std::process::Command;

use longshore_runtime::{Platform, Vendor};
use longshore_testing::{alone, is_child};

const PATH: &str = "LONGSHORE_TEST_HIP";

/// Runs `check`, with these variables, in a process that has loaded a HIP built from `source`. If it is
/// `linked_to_real`, that supplies the rest, and `real(name)` gives the function that one of `source` hides.
pub fn with_hip_library(source: &str, linked_to_real: bool, variables: &[(&str, &str)], check: impl FnOnce()) {
    if is_child() {
        // SAFETY: the parent has just built it.
        std::mem::forget(unsafe { libloading::Library::new(std::env::var(PATH).unwrap()) }.unwrap());
        return check();
    }
    let folder = tempfile::tempdir().unwrap();
    let (text, library) = (folder.path().join("hip.cpp"), folder.path().join("libamdhip64.so.other"));
    let preamble = "#include <dlfcn.h>\n#define real(name) ((decltype(&name))dlsym(RTLD_NEXT, #name))";
    std::fs::write(&text, format!("{preamble}\nextern \"C\" {{ {source} }}")).unwrap();
    let mut build = Command::new("g++");
    build.args(["-shared", "-fPIC", "-o"]).args([&library, &text]).env_remove("LD_PRELOAD");
    if linked_to_real {
        build.arg("-Wl,--no-as-needed").arg(Platform::get(Vendor::Amd).unwrap().library());
    }
    assert!(build.status().unwrap().success());
    alone(&[variables, &[(PATH, library.to_str().unwrap())]].concat(), check);
}

/// A function of that library which takes nothing.
pub fn ask(name: &str) -> i32 {
    // SAFETY: the library is loaded already, and the caller's source gives the function this type.
    unsafe {
        let library = libloading::Library::new(std::env::var(PATH).unwrap()).unwrap();
        library.get::<extern "C" fn() -> i32>(name).unwrap()()
    }
}
