//! What Longshore's test suites share: one suite runs on every back end that is present.

mod disassembly;
mod foreign;
mod heap;
mod machine_code;

use std::ffi::OsString;
use std::io::Write;
use std::process::{Command, Stdio};

use bytemuck::Pod;
pub use foreign::{Graph, driver_function};
pub use heap::WatchedHeap;
use longshore_runtime::{Buffer, Device, Kernel, Platform, Source, Stream, Vendor};
pub use machine_code::{Accesses, MachineCode};

/// Every GPU. With `LONGSHORE_TEST_GPUS=N`, finding fewer than N is a failure.
pub fn all_gpus() -> Vec<Device> {
    let gpus = Device::gpus();
    let expected = std::env::var("LONGSHORE_TEST_GPUS").map_or(0, |count| count.parse().expect("a number of GPUs"));
    assert!(gpus.len() >= expected, "expected {expected} GPUs, found {gpus:?}: {:?}", "gpu".parse::<Device>().err());
    gpus
}

/// The first GPU, if there is one. If there is none, it says that the test was skipped.
pub fn gpu() -> Option<Device> {
    let gpu = all_gpus().first().copied();
    if gpu.is_none() {
        skip("it needs a GPU");
    }
    gpu
}

/// The CPU, and the first GPU if there is one.
pub fn devices() -> Vec<Device> {
    std::iter::once(Device::cpu()).chain(all_gpus().first().copied()).collect()
}

/// Says that the running test was skipped, past the harness's capture of its output.
pub fn skip(why: &str) {
    let _ = writeln!(std::io::stderr(), "skipped {}: {why}", std::thread::current().name().unwrap_or("a test"));
}

/// A buffer on `stream`'s device that holds `values`.
pub fn on_device<T: Pod>(stream: &Stream, values: &[T]) -> Buffer {
    let buffer = stream.device().allocate(size_of_val(values)).unwrap();
    stream.write(&buffer, values).unwrap();
    buffer
}

/// Compiles `source` for every architecture that we support, with each compiler that is present, and checks AMD's
/// machine code for what no kernel may do. `LONGSHORE_TEST_COMPILERS=cuda,hip` names those whose absence is a failure.
pub fn compile_everywhere<A: Pod>(source: &Source) {
    compile_as_meant::<A>(source, None);
}

/// The same, and holds AMD's machine code to what a transfer kernel is `meant` to do.
pub fn compile_as_meant<A: Pod>(source: &Source, meant: Option<&Accesses>) {
    if compiler(Vendor::Nvidia).is_some() {
        for architecture in ["sm_80", "sm_90", "sm_100"] {
            compile::<A>(Vendor::Nvidia, architecture, source);
        }
    }
    for code in amd_machine_code::<A>(source) {
        if let Some(fault) = code.fault(meant) {
            panic!("{}: {fault}", title(source));
        }
    }
}

/// For the architectures that people run this release of hiprtc on; none if it is absent.
pub fn amd_machine_code<A: Pod>(source: &Source) -> Vec<MachineCode> {
    let Some(name) = compiler(Vendor::Amd) else { return Vec::new() };
    let architectures = match name.split_once(".so.").and_then(|(_, version)| version.chars().next()) {
        Some('5') => ["gfx908", "gfx90a", "gfx1030"],
        Some('7') => ["gfx942", "gfx950", "gfx1201"],
        _ => ["gfx90a", "gfx942", "gfx1100"],
    };
    architectures.map(|target| MachineCode::new(&compile::<A>(Vendor::Amd, target, source), target)).into()
}

/// A source's name and macros, without its texts.
fn title(source: &Source) -> String {
    let all = format!("{source:?}");
    format!("{}, {}", &all[..all.find(", text:").unwrap_or(0)], &all[all.rfind("defines:").unwrap_or(0)..])
}

/// Its name, if it is present.
fn compiler(vendor: Vendor) -> Option<String> {
    let required = std::env::var("LONGSHORE_TEST_COMPILERS").unwrap_or_default();
    let absent = |cause: &_| {
        assert!(!required.contains(&vendor.to_string()), "{cause}");
        skip(&format!("its {vendor} half needs that compiler"));
    };
    Some(Platform::compiler(vendor).inspect_err(absent).ok()?.name)
}

fn compile<A: Pod>(vendor: Vendor, architecture: &str, source: &Source) -> Vec<u8> {
    let code = Kernel::<A>::cross_compile(vendor, architecture, source).unwrap_or_else(|error| panic!("{error}"));
    assert!(code.starts_with(b"\x7fELF"), "no code for {architecture}");
    code
}

/// C++ that compiles only if the struct of this name has the Rust one's size, and each of its fields at the same
/// offset and of the same size. Leaving a field out does not compile in Rust. Only hiprtc can tell an offset.
#[macro_export]
macro_rules! twin {
    ($name:ident: $($field:ident),+) => {{
        let $name { $($field),+ } = <$name as bytemuck::Zeroable>::zeroed();
        let name = stringify!($name);
        let mut checks = format!("static_assert(sizeof({name}) == {}, \"{name} differs\");\n", size_of::<$name>());
        $(
            let (field, offset, size) = (stringify!($field), std::mem::offset_of!($name, $field), size_of_val(&$field));
            checks += &format!(
                "static_assert(sizeof({name}::{field}) == {size}, \"{name}::{field} differs\");\n\
                 #if !LS_NVIDIA\n\
                 static_assert(__builtin_offsetof({name}, {field}) == {offset}, \"{name}::{field} has moved\");\n\
                 #endif\n"
            );
        )+
        checks
    }};
}

/// A command that runs the current test again in a process of its own, where [`is_child`] holds.
pub fn child() -> Command {
    let mut command = program(std::env::args_os().next().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]).env("LONGSHORE_TEST_CHILD", "1");
    command
}

/// Runs `test` in a process of its own, with these variables set.
///
/// A test needs that if it watches a GPU's queues or memory: beside it, other tests free buffers, and each
/// free synchronises every stream of the device.
pub fn alone(variables: &[(&str, &str)], test: impl FnOnce()) {
    if is_child() {
        return test();
    }
    let child = child().envs(variables.iter().copied()).stderr(Stdio::inherit()).output().unwrap();
    let report = String::from_utf8_lossy(&child.stdout);
    assert!(child.status.success() && report.contains("1 passed"), "{}: {report}", child.status);
}

/// Runs `work` in a forked child, and returns whether it said yes. The test must be [`alone`].
pub fn in_fork(work: impl FnOnce() -> bool) -> bool {
    if std::env::var_os("VGPU_ASAN").is_some() {
        // ASan's allocator, unlike the system's, does not survive a fork while another thread is in it.
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
    // SAFETY: the child runs only `work`, and leaves without unwinding into the harness.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::alarm(60);
            libc::_exit(!std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or(false) as i32);
        }
        libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}

/// The `longshore` command: the one that cargo `built`, unless a bundle for another host has it elsewhere.
pub fn longshore_command(built: &str) -> Command {
    program(std::env::var_os("LONGSHORE_TEST_COMMAND").unwrap_or(built.into()))
}

/// On the virtual GPU's HIP 7, each program needs a loader before it.
fn program(path: OsString) -> Command {
    let Some(loader) = std::env::var_os("VGPU_LOADER") else { return Command::new(path) };
    let mut command = Command::new(loader);
    command.arg(path);
    command
}

/// Whether this process was started by [`child`].
pub fn is_child() -> bool {
    std::env::var_os("LONGSHORE_TEST_CHILD").is_some()
}

/// Whether `gpu` runs on this major version of HIP.
pub fn is_hip(gpu: Device, major: u32) -> bool {
    gpu.properties().vendor == Some(Vendor::Amd) && Platform::get(Vendor::Amd).unwrap().version().major == major
}
