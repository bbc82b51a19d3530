//! Compiling and launching.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::{Device, Error, GridPolicy, Kernel, Launch, Source, Stream, Vendor};
use longshore_testing::{child, compile_everywhere, gpu, is_child, on_device};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    out: u64,
    count: u64,
}

fn multiples(step: u32) -> Source {
    let text = "struct Args { u64* out; u64 count; };
        LS_KERNEL(multiples, Args, 64) {
          for (u64 i = ls::grid_thread(); i < args.count; i += ls::grid_threads()) args.out[i] = i * STEP;
        }";
    Source::new("multiples", text).define("STEP", step)
}

fn check_multiples(gpu: Device, count: u64, launch: Launch) {
    let stream = Stream::new(gpu).unwrap();
    let out = on_device(&stream, &vec![u64::MAX; count as usize]);
    let kernel = Kernel::compile(gpu, &multiples(3)).unwrap();
    // SAFETY: the kernel writes `count` words.
    unsafe { kernel.launch(&stream, launch, &Args { out: out.address_on(gpu).unwrap(), count }) }.unwrap();
    assert!(stream.read::<u64>(&out).unwrap().into_iter().eq((0..count).map(|i| i * 3)));
}

#[test]
fn the_prelude_compiles_for_every_architecture() {
    compile_everywhere::<Args>(&multiples(3));
}

#[test]
fn a_grid_one_block_past_the_cap_is_covered() {
    let Some(gpu) = gpu() else { return };
    let count = (u64::from(gpu.properties().multiprocessors) * 64 + 1) * 64;
    for policy in [GridPolicy::AlwaysCap, GridPolicy::CapOnOverflow] {
        check_multiples(gpu, count, Launch::over(count, 64).policy(policy));
    }
    check_multiples(gpu, 1000, Launch::new(u64::MAX, 64));
}

#[test]
fn a_grid_of_more_than_65_535_blocks_is_covered() {
    let Some(gpu) = gpu() else { return };
    check_multiples(gpu, 70_000, Launch::over(70_000, 1).policy(GridPolicy::CapOnOverflow));
}

#[test]
fn an_empty_launch_does_nothing() {
    let Some(gpu) = gpu() else { return };
    let stream = Stream::new(gpu).unwrap();
    let out = on_device(&stream, &[7u64]);
    let kernel = Kernel::compile(gpu, &multiples(3)).unwrap();
    // SAFETY: the kernel would write one word.
    unsafe { kernel.launch(&stream, Launch::over(0, 64), &Args { out: out.address(), count: 1 }) }.unwrap();
    assert_eq!(stream.read::<u64>(&out).unwrap(), [7]);
}

/// NVRTC 13 has dropped sm_70, and neither it nor 12 need know sm_109.
#[test]
fn nvrtc_finds_a_way_to_every_architecture() {
    let compile = |architecture| Kernel::<Args>::cross_compile(Vendor::Nvidia, architecture, &multiples(3));
    if !std::env::var("LONGSHORE_TEST_COMPILERS").is_ok_and(|required| required.contains("cuda")) {
        return longshore_testing::skip("it needs both versions of NVRTC, as scripts/test has them");
    }
    assert!(compile("sm_109").unwrap() == compile("sm_100").unwrap());
    assert!(compile("sm_70").unwrap().starts_with(b"\x7fELF"));
    assert!(compile("sm_990").unwrap_err().to_string().contains("cannot compile for sm_990"));
}

#[test]
fn mistakes_are_named() {
    let Some(gpu) = gpu() else { return };
    let message = |error: Option<Error>| error.expect("an error").to_string();
    assert!(message(Kernel::<u64>::compile(gpu, &multiples(3)).err()).contains("differ in size"));
    assert!(message(Kernel::<u64>::compile(gpu, &Source::new("k", "\nnonsense")).err()).contains("k.cu"));
    assert!(
        message(Kernel::<u64>::compile(gpu, &Source::new("k", "LS_KERNEL(j, u64, 1) {}")).err())
            .contains("no kernel named k")
    );
    assert!(message(Kernel::<Args>::compile(Device::cpu(), &multiples(3)).err()).contains("not on the CPU"));

    let (kernel, stream) = (Kernel::compile(gpu, &multiples(3)).unwrap(), Stream::new(gpu).unwrap());
    for threads in [0, 2048] {
        // SAFETY: with a count of 0 the kernel touches nothing.
        let refused = unsafe { kernel.launch(&stream, Launch::new(1, threads), &Args::zeroed()) };
        assert!(message(refused.err()).starts_with("threads: multiples takes 1 to"));
    }
}

#[test]
fn eight_processes_compile_one_kernel_into_one_cache() {
    let Some(gpu) = gpu() else { return };
    if is_child() {
        return check_multiples(gpu, 100, Launch::over(100, 64));
    }
    let cache = tempfile::tempdir().unwrap();
    let start =
        |_| child().env("LONGSHORE_CACHE_DIR", cache.path()).stdout(std::process::Stdio::null()).spawn().unwrap();
    let ranks: Vec<_> = (0..8).map(start).collect();
    assert!(ranks.into_iter().all(|mut rank| rank.wait().unwrap().success()));
    assert_eq!(std::fs::read_dir(cache.path().join("kernels-v1")).unwrap().count(), 1);
}
