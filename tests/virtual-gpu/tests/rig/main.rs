//! The virtual GPU does what it claims, and the HIP back end does the right thing on it.

mod abilities;
mod hosts;
mod missing;
mod other_hip;
mod planted;
mod pointers;
mod releases;

use std::process::Output;

use bytemuck::{Pod, Zeroable};
use longshore_runtime::{Buffer, Device, Kernel, Launch, Source, Stream, Vendor};
use longshore_testing::on_device;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    out: u64,
    input: u64,
    count: u64,
}

fn amd(ordinal: u32) -> Device {
    Device::gpu(Vendor::Amd, ordinal).unwrap()
}

/// Runs `body` on the first GPU, and waits for it. `input` is any address.
fn launch(body: &str, launch: Launch, out: &Buffer, input: u64) {
    let text = format!(
        "struct Args {{ u64* out; const u64* input; u64 count; }};
        LS_KERNEL(test, Args, 256) {{ {body} }}"
    );
    let (kernel, stream) = (Kernel::compile(amd(0), &Source::new("test", text)).unwrap(), Stream::new(amd(0)).unwrap());
    let args = Args { out: out.address_on(amd(0)).unwrap(), input, count: out.len() as u64 / 8 };
    // SAFETY: the virtual GPU stops the process before any access that is out of bounds.
    unsafe { kernel.launch(&stream, launch, &args) }.unwrap();
    stream.synchronize().unwrap();
}

/// The `count` words, zero at first, that `body` leaves in `args.out`.
fn output(body: &str, geometry: Launch, count: usize, input: u64) -> Vec<u64> {
    let stream = Stream::new(amd(0)).unwrap();
    let out = on_device(&stream, &vec![0u64; count]);
    stream.synchronize().unwrap();
    launch(body, geometry, &out, input);
    stream.read(&out).unwrap()
}

fn log(child: &Output) -> String {
    String::from_utf8_lossy(&[&child.stdout[..], &child.stderr].concat()).into()
}

/// Runs `wrong` in a process of its own, which must die with `report`.
fn assert_caught(report: &str, wrong: impl FnOnce()) {
    if longshore_testing::is_child() {
        wrong();
        std::process::exit(0);
    }
    let child = longshore_testing::child().output().unwrap();
    assert!(!child.status.success() && log(&child).contains(report), "no {report:?} in:\n{}", log(&child));
}
