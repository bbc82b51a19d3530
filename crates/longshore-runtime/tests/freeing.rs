//! Freeing waits for the GPU's kernels, and yet spoils nobody's graph capture.

mod common;

use std::time::{Duration, Instant};

use common::zeros;
use longshore_runtime::{Buffer, Device, Error, Kernel, Launch, Sampler, SamplerOptions, Source, Stream};
use longshore_testing::{Graph, alone, gpu, is_hip};

/// A kernel that takes some hundredths of a second.
struct Slow {
    kernel: Kernel<[u64; 2]>,
    word: Buffer,
    rounds: u64,
}

impl Slow {
    fn source() -> Source {
        let text = "struct Args { u64* word; u64 rounds; };
            LS_KERNEL(slow, Args, 64) { for (u64 n = 0; n < args.rounds; n++) atomicAdd(args.word, u64(1)); }";
        Source::new("slow", text)
    }

    fn new(stream: &Stream) -> Self {
        let kernel = Kernel::compile(stream.device(), &Self::source()).unwrap();
        let mut slow = Self { kernel, word: zeros(stream, 1), rounds: 1 };
        let time = |slow: &Self| {
            let start = Instant::now();
            slow.launch(stream);
            stream.synchronize().map(|()| start.elapsed()).unwrap()
        };
        while time(&slow).min(time(&slow)) < Duration::from_millis(40) {
            slow.rounds *= 4;
        }
        slow
    }

    fn launch(&self, stream: &Stream) {
        let arguments = [self.word.address_on(stream.device()).unwrap(), self.rounds];
        // SAFETY: the kernel writes the one word.
        unsafe { self.kernel.launch(stream, Launch::new(1, 1), &arguments) }.unwrap();
    }
}

fn one_of_each(stream: &Stream) -> Vec<(&'static str, Box<dyn Send>)> {
    let gpu = stream.device();
    // HIP 7 refuses it during any capture, and leaves the capture whole.
    let managed = gpu.allocate_managed(8);
    assert!(managed.as_ref().err().is_none_or(|error| is_hip(gpu, 7) && error.to_string().contains("capturing")));
    vec![
        ("device memory", Box::new(gpu.allocate(8).unwrap())),
        ("managed memory", Box::new(managed)),
        ("pinned memory", Box::new(gpu.allocate_pinned(8).unwrap())),
        ("registered memory", Box::new(gpu.allocate_registered(8).unwrap())),
        ("a sampler", Box::new(Sampler::new(stream, &[1.0; 64], 8, SamplerOptions::default()).unwrap())),
        ("a kernel", Box::new(Kernel::<[u64; 2]>::compile(gpu, &Slow::source()).unwrap())),
    ]
}

fn on_a_gpu_alone(test: impl FnOnce(Device, [Stream; 2])) {
    if let Some(gpu) = gpu() {
        alone(&[], || test(gpu, [(); 2].map(|()| Stream::new(gpu).unwrap())));
    }
}

#[test]
fn dropping_anything_waits_for_kernels_with_a_capture_or_without() {
    on_a_gpu_alone(|_, [stream, captured]| {
        let slow = Slow::new(&stream);
        let drop_each = |things: Vec<(&str, Box<dyn Send>)>| {
            let is_early = |(what, thing)| {
                slow.launch(&stream);
                drop(thing);
                (!stream.is_idle().unwrap()).then_some(what)
            };
            assert_eq!(Vec::from_iter(things.into_iter().filter_map(is_early)), [""; 0]);
        };
        drop_each(one_of_each(&stream));
        let things = one_of_each(&stream);
        Graph::capture(&captured, || drop_each(things));
    });
}

#[test]
fn any_thread_may_make_and_drop_things_during_a_capture() {
    on_a_gpu_alone(|gpu, [_, captured]| {
        let make_and_drop = || drop(one_of_each(&Stream::new(gpu).unwrap()));
        Graph::capture(&captured, || {
            make_and_drop();
            std::thread::scope(|threads| _ = threads.spawn(make_and_drop));
        });
    });
}

#[test]
fn what_a_stream_held_before_its_capture_is_released_without_harm() {
    on_a_gpu_alone(|gpu, [other, captured]| {
        let slow = Slow::new(&captured);
        slow.launch(&captured);
        captured.hold(gpu.allocate(8).unwrap()).unwrap();
        Graph::capture(&captured, || {
            other.synchronize().unwrap();
            gpu.allocate(8).unwrap();
        });
    });
}

#[test]
fn a_capture_can_wait_only_for_what_has_ended() {
    on_a_gpu_alone(|gpu, [other, captured]| {
        let (slow, ended) = (Slow::new(&other), other.record().unwrap());
        gpu.synchronize().unwrap();
        let graph = Graph::capture(&captured, || {
            (0..5).for_each(|_| slow.launch(&other));
            assert!(matches!(captured.wait(&other.record().unwrap()), Err(Error::Invalid(_))));
            captured.wait(&ended).unwrap();
            if !is_hip(gpu, 5) {
                slow.launch(&captured);
            }
        });
        let count = || gpu.synchronize().and_then(|()| other.read::<u64>(&slow.word)).unwrap()[0];
        if !is_hip(gpu, 5) {
            let before = count();
            graph.replay(&captured);
            assert_eq!(count() - before, slow.rounds);
        }
    });
}
