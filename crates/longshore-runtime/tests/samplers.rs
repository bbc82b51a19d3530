//! Reading images, by the texture hardware and without it.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::Addressing::{self, Border, Clamp, Mirror, Wrap};
use longshore_runtime::Filter::{self, Linear, Nearest};
use longshore_runtime::{Device, Kernel, Launch, Sampler, SamplerHandle, SamplerOptions, Source, Stream, Vendor};
use longshore_testing::{compile_everywhere, gpu, on_device};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    image: SamplerHandle,
    points: u64,
    out: u64,
    count: u64,
}

fn source() -> Source {
    let text = "struct Args { ls::Sampler image; const float* points; float* out; u64 count; };
        LS_KERNEL(read_points, Args, 64) {
          for (u64 i = ls::grid_thread(); i < args.count; i += ls::grid_threads()) {
            const float x = args.points[2 * i], y = args.points[2 * i + 1];
            args.out[i] = args.image.height == 1 ? ls::sample(args.image, x) : ls::sample(args.image, x, y);
          }
        }";
    Source::new("read_points", text).with_samplers()
}

fn read_points(kernel: &Kernel<Args>, stream: &Stream, sampler: &Sampler, points: &[[f32; 2]]) -> Vec<f32> {
    let (gpu, count) = (stream.device(), points.len() as u64);
    let (at, out) = (on_device(stream, points), gpu.allocate(4 * points.len()).unwrap());
    let (points, address) = (at.address_on(gpu).unwrap(), out.address_on(gpu).unwrap());
    let arguments = Args { image: sampler.handle(), points, out: address, count };
    // SAFETY: the kernel reads `count` points and writes as many values.
    unsafe { kernel.launch(stream, Launch::over(count, 64), &arguments) }.unwrap();
    stream.read(&out).unwrap()
}

/// The pixels that make up the value at `at` along one side, with their weights.
fn weights(at: f32, size: usize, filter: Filter, addressing: Addressing) -> Vec<(usize, f64)> {
    let (at, size) = (f64::from(at) * size as f64, size as i64);
    let (left, right_weight) = ((at - 0.5).floor() as i64, (at - 0.5).rem_euclid(1.0));
    let taps = match filter {
        Nearest => vec![(at.floor() as i64, 1.0)],
        Linear => vec![(left, 1.0 - right_weight), (left + 1, right_weight)],
        other => panic!("no oracle for {other:?}"),
    };
    let inside = |i: i64| match addressing {
        Clamp => Some(i.clamp(0, size - 1)),
        Wrap => Some(i.rem_euclid(size)),
        Mirror => Some(i.rem_euclid(2 * size).min((-1 - i).rem_euclid(2 * size))),
        Border => (0..size).contains(&i).then_some(i),
        other => panic!("no oracle for {other:?}"),
    };
    taps.into_iter().filter_map(|(i, weight)| Some((inside(i)? as usize, weight))).collect()
}

/// Returns the largest error of any mode, on pixels between 0 and 1.
fn largest_error(gpu: Device, [width, height]: [usize; 2], options: SamplerOptions, hardware: bool) -> f64 {
    let (stream, kernel) = (Stream::new(gpu).unwrap(), Kernel::compile(gpu, &source()).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let pixels: Vec<f32> = (0..width * height).map(|_| random.f32()).collect();
    // Three images each way, and clear of the pixels' edges, where either neighbour is nearest.
    let mut along =
        |size: usize| (random.i64(-3 * size as i64..4 * size as i64) as f32 + 0.1 + 0.8 * random.f32()) / size as f32;
    let points: Vec<_> = (0..2000).map(|_| [along(width), if height == 1 { 0.5 } else { along(height) }]).collect();

    let mut largest = 0f64;
    for (filter, addressing) in
        [Nearest, Linear].into_iter().flat_map(|f| [Clamp, Wrap, Mirror, Border].map(|a| (f, a)))
    {
        let sampler = Sampler::new(&stream, &pixels, width, options.filter(filter).addressing(addressing)).unwrap();
        if gpu.properties().vendor == Some(Vendor::Nvidia) {
            assert_eq!(sampler.uses_hardware(), hardware);
        }
        for (&[x, y], found) in points.iter().zip(read_points(&kernel, &stream, &sampler, &points)) {
            let mut expected = 0.0;
            for (row, down) in weights(y, height, filter, addressing) {
                for (column, across) in weights(x, width, filter, addressing) {
                    expected += down * across * f64::from(pixels[row * width + column]);
                }
            }
            let error = (f64::from(found) - expected).abs();
            assert!(error == 0.0 || filter == Linear && error < 0.1, "{filter:?} {addressing:?} at {x}, {y}: {found}");
            largest = largest.max(error);
        }
    }
    largest
}

const SIZES: [[usize; 2]; 5] = [[1, 1], [7, 1], [1, 6], [5, 3], [64, 33]];

#[test]
fn samplers_compile_for_every_architecture() {
    compile_everywhere::<Args>(&source());
}

#[test]
fn computed_samples_are_right_to_the_float() {
    let Some(gpu) = gpu() else { return };
    for size in SIZES {
        let error = largest_error(gpu, size, SamplerOptions::default().computed(), false);
        assert!(error < 1e-4, "{size:?}: {error}");
    }
}

#[test]
fn the_hardware_agrees_within_its_precision() {
    let Some(gpu) = gpu() else { return };
    for size in SIZES {
        let error = largest_error(gpu, size, SamplerOptions::default(), true);
        println!("{size:?}: {error}");
        // Each of the two weights has eight bits.
        assert!(error <= 2.0 / 256.0, "{size:?}: {error}");
    }
}

#[test]
fn an_image_too_wide_for_the_hardware_is_computed() {
    let Some(gpu) = gpu() else { return };
    let (stream, kernel) = (Stream::new(gpu).unwrap(), Kernel::compile(gpu, &source()).unwrap());
    let pixels: Vec<f32> = (0..1 << 20).map(|i| i as f32).collect();
    let sampler = Sampler::new(&stream, &pixels, pixels.len(), SamplerOptions::default()).unwrap();
    assert!(!sampler.uses_hardware());
    assert_eq!(read_points(&kernel, &stream, &sampler, &[[0.75, 0.0]]), [786_432.0]);
}

#[test]
fn no_coordinate_reads_outside_the_image() {
    let Some(gpu) = gpu() else { return };
    let (stream, kernel) = (Stream::new(gpu).unwrap(), Kernel::compile(gpu, &source()).unwrap());
    let wild = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, -1e-30, 1.0, 2.0];
    let points: Vec<_> = wild.iter().flat_map(|&x| wild.map(|y| [x, y])).collect();
    for addressing in [Clamp, Wrap, Mirror, Border] {
        let options = SamplerOptions::default().computed().filter(Linear).addressing(addressing);
        let sampler = Sampler::new(&stream, &[1.0; 6], 3, options).unwrap();
        let lowest = if addressing == Border { 0.0 } else { 1.0 };
        assert!(read_points(&kernel, &stream, &sampler, &points).iter().all(|found| (lowest..=1.0).contains(found)));
    }
}

#[test]
fn shapes_that_are_no_image_are_refused() {
    let stream = Stream::new(Device::cpu()).unwrap();
    let refusal = |pixels: usize, width| {
        Sampler::new(&stream, &vec![0.0; pixels], width, SamplerOptions::default()).err().unwrap().to_string()
    };
    assert_eq!(refusal(7, 2), "pixels: 7 do not make one or more rows of 2");
    assert!(refusal(0, 1).starts_with("pixels") && refusal(4, 0).starts_with("pixels"));
    assert!(refusal((1 << 22) + 1, 1).contains("longer than"));
    assert!(refusal(4, 2).contains("needs a GPU"));
}
