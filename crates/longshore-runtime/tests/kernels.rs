//! Compiling and launching.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::{ArgumentHint, Device, Error, GridPolicy, Kernel, Launch, Platform, Source, Stream, Vendor};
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
fn a_source_may_define_the_preludes_letters_and_hold_other_kernels_on_every_architecture() {
    let text = "LS_KERNEL(other, u8, 1) {} struct Args { T* out; u64 count; }; LS_KERNEL(k, Args, N) {}";
    compile_everywhere::<Args>(&Source::new("k", text).define("T", "float").define("N", 64));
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

/// Reverses `count` words through dynamic shared memory, beside 1 KiB of the static kind.
fn reverse() -> Source {
    let text = "struct Args { u64* out; u64 count; };
        LS_KERNEL(reverse, Args, 256) {
          __shared__ u32 ones[256];
          extern __shared__ u64 words[];
          ones[threadIdx.x] = blockDim.x / 256;
          for (u32 i = threadIdx.x; i < args.count; i += blockDim.x) words[i] = args.out[i];
          __syncthreads();
          for (u32 i = threadIdx.x; i < args.count; i += blockDim.x)
            args.out[i] = words[args.count - 1 - i] * ones[255 - threadIdx.x];
        }";
    Source::new("reverse", text)
}

#[test]
fn dynamic_shared_memory_compiles_for_every_architecture() {
    compile_everywhere::<Args>(&reverse());
}

#[test]
fn a_block_can_have_all_the_shared_memory_and_no_more() {
    let Some(gpu) = gpu() else { return };
    let (kernel, stream) = (Kernel::compile(gpu, &reverse()).unwrap(), Stream::new(gpu).unwrap());
    let run = |bytes: usize, count: u64, hint| {
        let out = on_device(&stream, &Vec::from_iter(0..count));
        let launch = Launch::new(1, 256).shared_bytes(bytes).arguments(hint);
        // SAFETY: the kernel touches `count` words of `out`, and as many of shared memory.
        unsafe { kernel.launch(&stream, launch, &Args { out: out.address_on(gpu)?, count }) }?;
        assert!(stream.read::<u64>(&out)?.into_iter().eq((0..count).rev()));
        Ok::<_, Error>(())
    };
    let limit = gpu.properties().shared_bytes as usize;
    assert!(limit >= 64 << 10);
    for hint in [ArgumentHint::None, ArgumentHint::Heavy, ArgumentHint::ForceGlobal] {
        for bytes in [8, 48 << 10, limit - 1024, 4096] {
            run(bytes, bytes as u64 / 8, hint).unwrap();
        }
        for bytes in [limit - 1023, 1 << 32, usize::MAX] {
            let cause = format!("{bytes} is too much: {gpu} gives a block {limit}, and reverse declares 1024 of them");
            assert_eq!(run(bytes, 1, hint), Err(Error::invalid("shared_bytes", cause)));
        }
    }
}

#[test]
fn an_option_reaches_its_own_compiler_and_the_caches_key_for_every_architecture() {
    let text = "struct Args { u64* out; u64 count; }; LS_KERNEL(k, Args, 1) { *args.out = VALUE; }";
    for (own, other, architecture) in [(Vendor::Nvidia, Vendor::Amd, "sm_90"), (Vendor::Amd, Vendor::Nvidia, "gfx90a")]
    {
        if Platform::compiler(own).is_err() {
            longshore_testing::skip(&format!("its {own} half needs that compiler"));
            continue;
        }
        let source = |option| Source::new("k", text).option(own, option).option(other, "--nonsense");
        let compile = |source| Kernel::<Args>::cross_compile(own, architecture, &source);
        assert!(compile(source("-DVALUE=1")).unwrap() != compile(source("-DVALUE=2")).unwrap());
        for bad in ["--nonsense", "--offload-arch=gfx1", "-mwavefrontsize64", "-DA\0"] {
            assert!(matches!(compile(source("-DVALUE=1").option(own, bad)), Err(Error::Compile(_))), "{bad}");
        }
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
