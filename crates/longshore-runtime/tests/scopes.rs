//! Event scopes and host coherence. The virtual GPU shows the fences that HIP really asks for.

mod common;

use common::{Checksum, checksums};
use longshore_runtime::{
    ArgumentHint, Buffer, Coherence, Device, EventOptions, Platform, Scope, Stream, Vendor, Version,
};
use longshore_testing::{all_gpus, alone, gpu, skip};
use longshore_virtual_gpu::{FenceScope, VirtualGpu};

const DEFAULTS: [(&str, &str); 2] = [("LONGSHORE_EVENT_SCOPE", ""), ("LONGSHORE_HOST_MEMORY", "")];

/// A kernel that writes a word of pinned memory.
struct Writer {
    stream: Stream,
    kernel: Checksum<511>,
    out: Buffer,
}

impl Writer {
    fn new(gpu: Device, coherence: Coherence) -> Self {
        let (stream, out) = (Stream::new(gpu).unwrap(), gpu.allocate_pinned_with(8, coherence).unwrap());
        Self { stream, kernel: Checksum::new(gpu).unwrap(), out }
    }

    fn write(&self) -> u64 {
        self.stream.write(&self.out, &[0u64]).unwrap();
        self.kernel.launch(&self.stream, ArgumentHint::None, &self.out, 0).unwrap()
    }

    fn releases_to_system(&self, rig: VirtualGpu, options: EventOptions) -> bool {
        self.write();
        rig.release_scope_of(|| drop(self.stream.record_with(options).unwrap())) == Some(FenceScope::System)
    }
}

fn scope(scope: Scope) -> EventOptions {
    EventOptions::default().scope(scope)
}

/// A virtual GPU whose HIP can leave the system fence out.
fn rig_with_scopes() -> Option<(VirtualGpu, Device)> {
    let rig = VirtualGpu::find()?;
    if Platform::get(Vendor::Amd).unwrap().version() < Version::new(5, 7) {
        skip("every event of this HIP releases to the system");
        return None;
    }
    Some((rig, gpu()?))
}

#[test]
fn an_event_releases_to_the_system_only_when_asked() {
    let Some((rig, gpu)) = rig_with_scopes() else { return };
    alone(&DEFAULTS, || {
        let writer = Writer::new(gpu, Coherence::Coherent);
        let options = [EventOptions::default(), EventOptions::default().timed(), scope(Scope::System)];
        assert_eq!(options.map(|options| writer.releases_to_system(rig, options)), [false, false, true]);
        assert_eq!(gpu.allocate_pinned(8).unwrap().coherence(), Coherence::Coherent);
    });
}

#[test]
fn the_variables_change_the_defaults() {
    let Some((rig, gpu)) = rig_with_scopes() else { return };
    alone(&[("LONGSHORE_EVENT_SCOPE", "system"), ("LONGSHORE_HOST_MEMORY", "non-coherent")], || {
        let writer = Writer::new(gpu, Coherence::Coherent);
        let options = [EventOptions::default(), scope(Scope::Device)];
        assert_eq!(options.map(|options| writer.releases_to_system(rig, options)), [true, false]);
        assert_eq!(gpu.allocate_pinned(8).unwrap().coherence(), Coherence::NonCoherent);
        let is_cached = ["gfx950", "gfx12"].iter().any(|newer| gpu.properties().architecture.starts_with(newer));
        assert_eq!(gpu.allocate_registered(8).unwrap().coherence() == Coherence::NonCoherent, is_cached);
    });
}

#[test]
fn hip_allocates_the_coherence_that_was_named() {
    let (Some(_), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    type PointerInfo = extern "C" fn(u64, &mut [u32; 14], usize, usize, usize) -> i32;
    const COARSE_GRAINED: u32 = 4;
    // SAFETY: this is the type in HSA's header; the struct starts with its size, and has `global_flags` at byte 48.
    let ask: PointerInfo = unsafe { *libloading::os::unix::Library::this().get("hsa_amd_pointer_info").unwrap() };
    let is_coarse = |buffer: Buffer| {
        let mut info = [56; 14];
        assert_eq!(ask(buffer.address(), &mut info, 0, 0, 0), 0);
        info[12] & COARSE_GRAINED != 0
    };
    assert!(!is_coarse(gpu.allocate_pinned_with(8, Coherence::Coherent).unwrap()));
    assert!(!is_coarse(gpu.allocate_registered(8).unwrap()));
    assert!(is_coarse(gpu.allocate_pinned_with(8, Coherence::NonCoherent).unwrap()));
}

#[test]
fn the_host_reads_non_coherent_memory_only_after_a_system_release() {
    let Some((rig, gpu)) = rig_with_scopes() else { return };
    alone(&DEFAULTS, || {
        let (cpu, other) = (Stream::new(Device::cpu()).unwrap(), Stream::new(gpu).unwrap());
        let (writer, copy) = (Writer::new(gpu, Coherence::NonCoherent), gpu.allocate_pinned(8).unwrap());
        // SAFETY: the clone keeps the memory.
        let foreign = unsafe { Buffer::from_raw(gpu, writer.out.address(), 8, writer.out.clone()) }.unwrap();
        let reads: [&dyn Fn(); 6] = [
            &|| drop(writer.stream.read::<u8>(&writer.out).unwrap()),
            &|| drop(other.read::<u8>(&writer.out).unwrap()),
            &|| drop(cpu.read::<u8>(&writer.out.slice(4, 4).unwrap()).unwrap()),
            &|| drop(cpu.read::<u8>(&foreign).unwrap()),
            &|| cpu.copy(&copy, &writer.out).unwrap(),
            &|| writer.stream.synchronize().unwrap(),
        ];
        for (n, read) in reads.into_iter().enumerate() {
            writer.write();
            cpu.wait(&writer.stream.record_with(scope(Scope::Device)).unwrap()).unwrap();
            assert_eq!(rig.release_scope_of(read), Some(FenceScope::System), "read {n}");
        }
        let coherent = gpu.allocate_pinned_with(8, Coherence::Coherent).unwrap();
        assert_eq!(rig.release_scope_of(|| drop(cpu.read::<u8>(&coherent).unwrap())), None);
    });
}

#[test]
fn another_gpu_waits_for_a_system_release() {
    let Some((rig, gpu)) = rig_with_scopes() else { return };
    alone(&DEFAULTS, || {
        let (writer, other) = (Writer::new(gpu, Coherence::NonCoherent), Stream::new(all_gpus()[1]).unwrap());
        let expected = writer.write();
        let event = writer.stream.record_with(scope(Scope::Device)).unwrap();
        event.synchronize().unwrap();
        // Waiting for a complete event would by itself queue nothing.
        assert!(rig.release_scope_of(|| other.wait(&event).unwrap()).is_some());
        let copy = other.device().allocate(8).unwrap();
        other.copy(&copy, &writer.out).unwrap();
        assert_eq!(checksums(&other, &copy), [expected]);
    });
}

#[test]
fn the_host_sees_a_kernels_writes_under_every_choice() {
    let Some(gpu) = gpu() else { return };
    let cpu = Stream::new(Device::cpu()).unwrap();
    for coherence in [Coherence::Coherent, Coherence::NonCoherent] {
        let writer = Writer::new(gpu, coherence);
        for options in [scope(Scope::Device), scope(Scope::System)] {
            let expected = writer.write();
            cpu.wait(&writer.stream.record_with(options).unwrap()).unwrap();
            assert_eq!(checksums(&cpu, &writer.out), [expected]);
        }
    }
}
