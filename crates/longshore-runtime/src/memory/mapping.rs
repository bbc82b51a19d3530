//! Host memory straight from the kernel.

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use crate::settings::PoolMemory;
use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Zeroed pages, huge where the system allows, which cost nothing until they are touched.
pub(super) struct Mapping {
    base: usize,
    mapped: usize,
    address: usize,
    len: usize,
}

impl Mapping {
    pub fn new(len: usize) -> Result<Self> {
        let refused = |cause: &dyn std::fmt::Display| Error::OutOfMemory(format!("could not map {len} bytes: {cause}"));
        let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let mapped = len.checked_add(slack).ok_or_else(|| refused(&"too large"))?;
        // SAFETY: a new anonymous mapping aliases nothing.
        let base = unsafe { mmap_anonymous(null_mut(), mapped, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) };
        let base = base.map_err(|cause| refused(&cause))? as usize;
        let this = Self { base, mapped, address: base.next_multiple_of(slack), len };
        this.pages().size_as(PoolMemory::HugePages);
        Ok(this)
    }

    pub fn address(&self) -> u64 {
        self.address as u64
    }

    pub fn pages(&self) -> Pages {
        Pages { address: self.address, len: self.len }
    }
}

/// A range of mapped pages, to advise the kernel about.
#[derive(Clone, Copy)]
pub(super) struct Pages {
    pub address: usize,
    pub len: usize,
}

impl Pages {
    /// Leaves the pages out of forked children, which could not use them on a GPU. A fork copies
    /// private pinned pages at once, all of them, and would keep shared ones from being freed.
    pub fn keep_from_children(self) {
        self.advise(Advice::LinuxDontFork);
    }

    /// Sets the size of the pages that are yet to be touched.
    pub fn size_as(self, memory: PoolMemory) {
        self.advise(if memory == PoolMemory::SmallPages { Advice::LinuxNoHugepage } else { Advice::LinuxHugepage });
    }

    /// Asks that untouched pages come from `node`. Where that is full or forbidden, any node serves.
    pub fn prefer_node(self, node: u32) {
        const MPOL_PREFERRED: libc::c_long = 1;
        let mut nodes = vec![0u64; node as usize / 64 + 1];
        nodes[node as usize / 64] = 1 << (node % 64);
        // The kernel reads one bit fewer than it is told.
        let bits = nodes.len() * 64 + 1;
        // SAFETY: a policy changes no contents, and the mask has the bits that are read.
        if unsafe { libc::syscall(libc::SYS_mbind, self.address, self.len, MPOL_PREFERRED, nodes.as_ptr(), bits, 0) }
            != 0
        {
            let cause = std::io::Error::last_os_error();
            tracing::warn!("pinned memory may not lie on its GPU's NUMA node {node}: {cause}");
        }
    }

    /// Advice is a hint: without it everything works, more slowly.
    fn advise(self, advice: Advice) {
        // SAFETY: no advice given here changes any contents.
        let _ = unsafe { madvise(self.address as *mut c_void, self.len, advice) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping's only owner.
        let _ = unsafe { munmap(self.base as *mut c_void, self.mapped) };
    }
}

/// The machine's memory.
pub(crate) fn total_bytes() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram * u64::from(info.mem_unit)
}

/// What could be pinned now without the kernel killing something: the machine's available memory,
/// or the room left in the process's container or job if that is less.
pub fn available_bytes() -> u64 {
    let available = read_or_empty("/proc/meminfo").lines().find_map(|line| {
        line.strip_prefix("MemAvailable:")?.strip_suffix("kB")?.trim().parse::<u64>().ok().map(|kib| kib << 10)
    });
    let room = room_in_groups(Path::new("/sys/fs/cgroup"), &read_or_empty("/proc/self/cgroup"));
    available.unwrap_or_else(total_bytes).min(room.unwrap_or(u64::MAX))
}

fn read_or_empty(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The least room in the control groups that `membership` names, and in those above them.
fn room_in_groups(root: &Path, membership: &str) -> Option<u64> {
    let room = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let limit = match controllers {
            "" => "memory.max",
            "memory" => "memory.limit_in_bytes",
            _ => return None,
        };
        let folders = Path::new(group).ancestors().map(|group| root.join(controllers).join(group));
        let room =
            |at: PathBuf| room_in_container(&read_or_empty(at.join(limit)), &read_or_empty(at.join("memory.stat")));
        folders.filter_map(room).min()
    };
    membership.lines().filter_map(room).min()
}

/// A control group's limit, less what it holds and cannot evict, under either version's names.
fn room_in_container(limit: &str, statistics: &str) -> Option<u64> {
    let value = |name: &str| {
        statistics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<u64>().ok())
    };
    let held = [["total_rss", "anon"], ["total_shmem", "shmem"]]
        .iter()
        .filter_map(|names| names.iter().find_map(|name| value(name)));
    Some(limit.trim().parse::<u64>().ok()?.saturating_sub(held.sum()))
}

/// Refuses what the kernel would grant, only to kill the process when the pages are touched.
pub fn check_fits(argument: &str, len: usize) -> Result<()> {
    let available = available_bytes();
    if len as u64 <= available {
        return Ok(());
    }
    let gib = |bytes: u64| bytes as f64 / f64::from(1 << 30);
    let cause =
        format!("{:.1} GiB of host memory are needed, but {:.1} GiB are available", gib(len as u64), gib(available));
    Err(Error::invalid(argument, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_room_is_its_limit_less_what_it_cannot_evict() {
        assert_eq!(room_in_container("100\n", "anon 30\nfile 50\nshmem 5\nanon_thp 20\n"), Some(65));
        assert_eq!(room_in_container("100\n", "rss 1\nshmem 1\ntotal_rss 30\ntotal_shmem 5\n"), Some(65));
        assert_eq!(room_in_container("max\n", "anon 30\n"), None);
    }

    #[test]
    fn a_limit_counts_wherever_it_stands_above_the_process() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("slurm/job/memory.max", "64"),
            ("slurm/job/step/memory.max", "max"),
            ("slurm/other/memory.max", "1"),
            ("memory/memory.limit_in_bytes", "32"),
        ] {
            let file = root.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).and_then(|()| std::fs::write(file, limit)).unwrap();
        }
        let room = |membership| room_in_groups(root.path(), membership);
        assert_eq!(room("0::/slurm/job/step\n"), Some(64));
        assert_eq!(room("0::/\n"), None);
        // A container sees its own group as the root, though the path is the host's.
        assert_eq!(room("5:cpu:/slurm/other\n4:memory:/docker/1f\n"), Some(32));
    }

    #[test]
    fn pages_prefer_the_node_that_was_asked_for() {
        let Ok(policies) = std::fs::read_to_string("/proc/self/numa_maps") else {
            return eprintln!("skipped: this kernel has no NUMA");
        };
        assert!(!policies.contains("prefer:0"));
        let mapping = Mapping::new(HUGE_PAGE).unwrap();
        mapping.pages().prefer_node(0);
        let policies = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
        assert!(policies.contains(&format!("{:x} prefer:0", mapping.address())), "{policies}");
    }
}
