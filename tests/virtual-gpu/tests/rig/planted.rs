//! Faults planted in kernels. Each is caught, and its correct twin passes.

use longshore_runtime::{Buffer, Launch, Stream};
use longshore_testing::on_device;
use longshore_virtual_gpu::VirtualGpu;

use crate::{amd, assert_caught, output};

const FIRST_INPUT: &str = "args.out[0] = args.input[0];";

fn one_thread(body: &str, input: u64) -> u64 {
    output(body, Launch::new(1, 1), 1, input)[0]
}

/// `buffer`, once it holds `words`.
fn holding(buffer: Buffer, words: &[u64]) -> Buffer {
    let stream = Stream::new(buffer.device()).unwrap();
    stream.write(&buffer, words).unwrap();
    stream.synchronize().unwrap();
    buffer
}

#[test]
fn a_mask_of_32_lanes() {
    let Some(_) = VirtualGpu::find() else { return };
    let count_votes = |mask: &str| {
        let body = format!(
            "{mask} votes = ls::ballot(true);
            if (ls::lane() == 0) atomicAdd(args.out, u64(__popcll(votes)));"
        );
        output(&body, Launch::new(1, 128), 1, 0)[0]
    };
    assert_eq!(count_votes("u64"), 128);
    assert_eq!(count_votes("u32"), if amd(0).properties().wave_size == 64 { 64 } else { 128 });
}

#[test]
fn a_missing_grid_stride() {
    let Some(_) = VirtualGpu::find() else { return };
    let count = (amd(0).properties().multiprocessors as usize * 64 + 1) * 256;
    let missed = |body| output(body, Launch::over(count as u64, 256), count, 0).iter().filter(|&&x| x != 1).count();
    assert_eq!(missed("for (u64 i = ls::grid_thread(); i < args.count; i += ls::grid_threads()) args.out[i] = 1;"), 0);
    assert_eq!(missed("if (ls::grid_thread() < args.count) args.out[ls::grid_thread()] = 1;"), 256);
}

#[test]
fn an_overrun_of_dynamic_shared_memory() {
    let Some(_) = VirtualGpu::find() else { return };
    let body = "extern __shared__ u64 words[]; words[args.input == nullptr] = 7; args.out[0] = words[1];";
    assert_eq!(output(body, Launch::new(1, 1).shared_bytes(16), 1, 0), [7]);
    assert_caught("overruns its 15 bytes of dynamic shared memory", || {
        output(body, Launch::new(1, 1).shared_bytes(15), 1, 0);
    });
}

#[test]
fn a_host_address_in_an_argument() {
    let Some(_) = VirtualGpu::find() else { return };
    let input = holding(amd(0).allocate_registered(8).unwrap(), &[7]);
    assert_eq!(one_thread(FIRST_INPUT, input.address_on(amd(0)).unwrap()), 7);
    assert_caught("the host's address of registered memory", || {
        one_thread(FIRST_INPUT, input.host_pointer().unwrap() as u64);
    });
}

#[test]
fn a_host_address_in_a_table() {
    let Some(_) = VirtualGpu::find() else { return };
    let input = holding(amd(0).allocate_registered(8).unwrap(), &[7]);
    let through_table = |address| {
        let table = holding(amd(0).allocate(8).unwrap(), &[address]);
        one_thread("args.out[0] = *reinterpret_cast<const u64*>(args.input[0]);", table.address())
    };
    assert_eq!(through_table(input.address_on(amd(0)).unwrap()), 7);
    assert_caught("the host's address of registered memory", || {
        through_table(input.host_pointer().unwrap() as u64);
    });
}

#[test]
fn memory_that_is_not_pinned() {
    let Some(_) = VirtualGpu::find() else { return };
    let input = Box::new(7u64);
    assert_caught("ordinary host memory", || {
        one_thread(FIRST_INPUT, &raw const *input as u64);
    });
}

#[test]
fn memory_of_the_other_gpu() {
    let Some(_) = VirtualGpu::find() else { return };
    assert_caught("device memory on GPU 1", || {
        let input = amd(1).allocate(8).unwrap();
        one_thread(FIRST_INPUT, input.address());
    });
}

#[test]
fn the_host_reading_device_memory() {
    let Some(_) = VirtualGpu::find() else { return };
    // SAFETY: none, for device memory: the virtual GPU stops the process.
    let read = |buffer: Buffer| unsafe { (holding(buffer.clone(), &[7]).address() as *const u64).read_volatile() };
    assert_eq!(read(amd(0).allocate_managed(8).unwrap()), 7);
    assert_caught("SEGV", || {
        read(amd(0).allocate(8).unwrap());
    });
}

#[test]
fn a_read_one_word_past_the_end() {
    let Some(_) = VirtualGpu::find() else { return };
    let stream = Stream::new(amd(0)).unwrap();
    let input = on_device(&stream, &[1u64, 2, 3]);
    stream.synchronize().unwrap();
    assert_eq!(one_thread(FIRST_INPUT, input.address() + 16), 3);
    assert_caught("0 bytes past the end of 24 bytes of device memory", || {
        one_thread(FIRST_INPUT, input.address() + 24);
    });
}

#[test]
fn a_misaligned_read() {
    let Some(_) = VirtualGpu::find() else { return };
    assert_caught("misaligned address", || {
        let input = amd(0).allocate(16).unwrap();
        one_thread(FIRST_INPUT, input.address() + 4);
    });
}

#[test]
fn a_shared_array_that_is_too_short() {
    let Some(_) = VirtualGpu::find() else { return };
    let body = "__shared__ u64 slots[64];
        u64* volatile mine = slots;  // Hides the bound from UBSan, so that ASan must find it.
        mine[threadIdx.x] = 1;
        __syncthreads();
        atomicAdd(args.out, mine[threadIdx.x]);";
    assert_eq!(output(body, Launch::new(1, 64), 1, 0), [64]);
    assert_caught("global-buffer-overflow", || {
        output(body, Launch::new(1, 65), 1, 0);
    });
}

#[test]
fn a_missing_barrier() {
    let Some(_) = VirtualGpu::find() else { return };
    let is_right = |barrier: &str, partner: u64| {
        let body = format!(
            "__shared__ u64 slots[128];
            slots[threadIdx.x] = threadIdx.x;
            {barrier}
            args.out[threadIdx.x] = slots[threadIdx.x ^ {partner}];"
        );
        output(&body, Launch::new(1, 128), 128, 0).into_iter().eq((0..128).map(|i| i ^ partner))
    };
    assert!(is_right("ls::sync_wave();", 1) && !is_right("", 1));
    assert!(is_right("__syncthreads();", 64) && !is_right("ls::sync_wave();", 64));
}

#[test]
fn a_shuffle_that_some_lanes_skip() {
    let Some(_) = VirtualGpu::find() else { return };
    let shuffle_below = |lanes: u64| {
        let body = "if (threadIdx.x < u64(args.input)) args.out[threadIdx.x] = ls::shuffle(u64(threadIdx.x + 5), 1);";
        output(body, Launch::new(1, 32), 32, lanes)
    };
    assert_eq!(shuffle_below(32), [6; 32]);
    assert_caught("the wave diverges", || {
        shuffle_below(16);
    });
}
