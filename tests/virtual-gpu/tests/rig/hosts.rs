//! Registered memory, as the hosts and GPUs that people have treat it.

use longshore_runtime::internal::{pieces, registered};
use longshore_runtime::{
    Buffer, Coherence, Device, Error, Kernel, Launch, MemoryKind, Platform, Source, Stream, Vendor,
};
use longshore_testing::{alone, child, is_child, is_hip, skip};
use longshore_virtual_gpu::VirtualGpu;

use crate::{amd, log};

const MIB: usize = 1 << 20;
const SETTING: &str = "LONGSHORE_POOL_MEMORY";

fn on_a_host(variables: &[(&str, &str)], test: impl FnOnce(VirtualGpu)) {
    if let Some(rig) = VirtualGpu::find() {
        alone(variables, || test(rig));
    }
}

/// It must start as zeros, and carry bytes to the GPU in one copy.
fn assert_serves(host: &Buffer) {
    let (stream, own) = (Stream::new(amd(0)).unwrap(), amd(0).allocate(host.len()).unwrap());
    assert_eq!(host.kind(), MemoryKind::Pinned);
    assert!(stream.read::<u8>(host).unwrap().iter().all(|&byte| byte == 0));
    let bytes = Vec::from_iter((0..host.len()).map(|n| (n % 251) as u8));
    stream.write(host, &bytes).and_then(|()| stream.copy(&own, host)).unwrap();
    assert!(stream.read::<u8>(&own).unwrap() == bytes);
}

#[test]
fn where_hsa_knows_no_registration_its_end_is_still_found() {
    on_a_host(&[("VGPU_SVM", "1")], |_| {
        if is_hip(amd(0), 5) {
            return skip("HIP 5.2 aborts on memory that is registered through SVM");
        }
        let theirs = registered(amd(0), "len", 3 << 16, 1 << 16, &|_| ()).unwrap();
        // SAFETY: the clone keeps the memory.
        let ours = unsafe { Buffer::from_raw(amd(0), theirs.address() + 100, 5 << 15, theirs.clone()) }.unwrap();
        assert_serves(&ours);
        for gpu in [amd(0), amd(1)] {
            let lengths = Vec::from_iter(pieces(&ours, gpu).unwrap().iter().map(|piece| piece.len));
            assert_eq!(lengths, [(1 << 16) - 100, 1 << 16, (1 << 15) + 100]);
        }
    });
}

#[test]
fn each_process_pays_for_all_of_shared_memory_and_one_that_cannot_is_told_why() {
    let Some(_) = VirtualGpu::find() else { return };
    let open = || amd(0).open_shared(&std::env::var("VGPU_LEDGER").unwrap(), 3 * MIB, "");
    if std::env::var_os("LONGSHORE_TEST_SECOND_RANK").is_some() {
        let Err(Error::OutOfMemory(message)) = open() else { panic!("it was not refused") };
        return assert!(message.contains("in full for each process"), "{message}");
    }
    let ledger = (!is_child()).then(|| tempfile::NamedTempFile::new().unwrap());
    let path = ledger.as_ref().map_or("", |file| file.path().to_str().unwrap());
    alone(&[("VGPU_REGISTRATION_LIMIT", "5000000"), ("VGPU_LEDGER", path)], || {
        let _first = open().unwrap();
        let second = child().env("LONGSHORE_TEST_SECOND_RANK", "1").output().unwrap();
        assert!(second.status.success(), "{}", log(&second));
    });
}

#[test]
fn where_registration_is_refused_the_driver_allocates() {
    on_a_host(&[("VGPU_REGISTRATION_LIMIT", "0")], |_| {
        if is_hip(amd(0), 5) {
            return skip("HIP 5.2 cannot make a stream on such a host");
        }
        assert_serves(&amd(0).allocate_registered(MIB + 1).unwrap());
        assert!(amd(0).open_shared(&format!("refused {}", std::process::id()), MIB, "").is_err());
    });
}

#[test]
fn the_setting_can_choose_the_drivers_memory_which_cannot_be_shared() {
    on_a_host(&[(SETTING, "driver")], |rig| {
        let (host, name) = (amd(0).allocate_registered(MIB + 1).unwrap(), format!("driver {}", std::process::id()));
        assert_eq!(rig.live().registrations, 0);
        assert_serves(&host);
        assert!(amd(0).open_shared(&name, MIB, "").unwrap_err().to_string().contains(SETTING));
        Device::cpu().open_shared(&name, MIB, "").unwrap();
    });
}

/// Linux shows advice for huge pages as `hg`, and against them as `nh`.
fn assert_advised(flag: &str) {
    if !std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists() {
        return skip("this kernel has no huge pages");
    }
    let name = format!("{flag} {}", std::process::id());
    for host in [amd(0).allocate_registered(4 * MIB).unwrap(), amd(0).open_shared(&name, 4 * MIB, "").unwrap()] {
        let holds_it = |line: &&str| {
            let bounds = line.split(['-', ' ']).take(2).map(|bound| u64::from_str_radix(bound, 16));
            matches!(bounds.collect::<Vec<_>>()[..], [Ok(start), Ok(end)] if (start..end).contains(&host.address()))
        };
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let flags = maps.lines().skip_while(|line| !holds_it(line)).find(|line| line.starts_with("VmFlags")).unwrap();
        assert!(flags.split(' ').any(|found| found == flag), "{flags}");
    }
}

#[test]
fn pages_are_huge_by_default() {
    on_a_host(&[(SETTING, "")], |_| assert_advised("hg"));
}

#[test]
fn the_setting_can_choose_small_pages() {
    on_a_host(&[(SETTING, "small_pages")], |_| assert_advised("nh"));
}

#[test]
fn the_host_sees_what_a_gpu_that_caches_registered_memory_wrote_there() {
    if VirtualGpu::is_present() && !is_child() && Platform::get(Vendor::Amd).unwrap().version().major == 5 {
        return skip("HIP 5 knows no such GPU");
    }
    on_a_host(&[("VGPU_ARCH", "gfx1201"), ("VGPU_SVM", "0"), ("LONGSHORE_EVENT_SCOPE", "")], |_| {
        let (stream, cpu) = (Stream::new(amd(0)).unwrap(), Stream::new(Device::cpu()).unwrap());
        let kernel = Kernel::compile(amd(0), &Source::new("k", "LS_KERNEL(k, u64, 1) { *(u64*)args += 1; }")).unwrap();
        let name = format!("cached {}", std::process::id());
        for host in [amd(0).allocate_registered(8).unwrap(), amd(0).open_shared(&name, 8, "").unwrap()] {
            for count in 1..4u64 {
                // SAFETY: the kernel writes the one word, which outlives the wait.
                unsafe { kernel.launch(&stream, Launch::new(1, 1), &host.address_on(amd(0)).unwrap()) }.unwrap();
                cpu.wait(&stream.record().unwrap()).unwrap();
                assert_eq!(cpu.read::<u64>(&host).unwrap(), [count]);
            }
            assert_eq!(host.coherence(), Coherence::NonCoherent);
        }
    });
}
