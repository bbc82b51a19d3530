//! Whatever is missing, the error says which and what to do, and the process lives.

use std::fmt::Debug;
use std::process::Command;

use longshore_runtime::{Device, Kernel, Platform, Result, Source, Vendor};
use longshore_testing::{alone, skip};
use longshore_virtual_gpu::VirtualGpu;

use crate::other_hip::with_hip_library;

fn assert_says(result: Result<impl Debug>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

fn assert_no_gpu(words: &[&str]) {
    assert_says(Device::gpu(Vendor::Amd, 0), words);
    assert_says("hip".parse::<Device>(), words);
}

/// Runs `check` where no ROCm can be found, but for what the folder `rocm` may hold.
fn with_only_rocm_at(rocm: &str, check: impl FnOnce()) {
    if std::path::Path::new("/opt/rocm").exists() || Command::new("hipconfig").output().is_ok() {
        return skip("it needs a machine without ROCm");
    }
    let unset = ["LD_PRELOAD", "LD_LIBRARY_PATH", "HIP_PATH", "CONDA_PREFIX"].map(|name| (name, ""));
    alone(&[&unset[..], &[("ROCM_PATH", rocm)]].concat(), check);
}

#[test]
fn an_architecture_that_the_compiler_does_not_know() {
    let Some(_) = VirtualGpu::find() else { return };
    let compiler = Platform::compiler(Vendor::Amd).unwrap().name;
    let compile = |architecture| {
        Kernel::<u64>::cross_compile(Vendor::Amd, architecture, &Source::new("k", "LS_KERNEL(k, u64, 1) {}"))
    };
    for architecture in ["gfx999", "gfx999:xnack-", "sm_90", "", "gfx90a:nonsense+", "gfx1030:xnack+", "gfx90a:xnack"] {
        assert_says(compile(architecture), &[architecture, &compiler]);
    }
    for contradictory in ["gfx90a:xnack+:xnack-", "gfx90a:"] {
        assert!(compile(contradictory).is_err());
    }
    assert!(compile("gfx90a:sramecc+:xnack-").is_ok());
}

#[test]
fn no_device() {
    let Some(_) = VirtualGpu::find() else { return };
    alone(&[("VGPU_GPUS", "0")], || {
        assert_no_gpu(&["finds no GPU", "HIP_VISIBLE_DEVICES"]);
        assert!(Platform::compiler(Vendor::Amd).is_ok());
    });
}

#[test]
fn no_driver_and_no_compiler() {
    with_only_rocm_at("", || {
        assert_no_gpu(&["no AMD driver", "libamdhip64", "install"]);
        assert_says(Platform::compiler(Vendor::Amd), &["no compiler", "libhiprtc", "install"]);
    });
}

#[test]
fn a_driver_that_is_too_old() {
    let Some(_) = VirtualGpu::find() else { return };
    let source = "int hipRuntimeGetVersion(int* version) { *version = 50120531; return 0; }";
    with_hip_library(source, true, &[], || {
        assert_says(Device::gpu(Vendor::Amd, 0), &["too old", "5.1", "5.2 or later"])
    });
}

#[test]
fn a_driver_that_lacks_a_function() {
    let Some(_) = VirtualGpu::find() else { return };
    with_hip_library("", false, &[], || assert_no_gpu(&["too old to have hipInit", "5.2 or later"]));
}

#[test]
fn a_driver_that_is_there_but_cannot_be_loaded() {
    let rocm = tempfile::tempdir().unwrap();
    std::fs::create_dir(rocm.path().join("lib")).unwrap();
    std::fs::write(rocm.path().join("lib/libamdhip64.so.6"), "cut short").unwrap();
    with_only_rocm_at(rocm.path().to_str().unwrap(), || {
        assert_no_gpu(&["no AMD driver", "libamdhip64.so.6: file too short"])
    });
}
