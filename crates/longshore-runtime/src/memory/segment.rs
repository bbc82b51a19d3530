//! System V shared memory, and finding it by a key.
//!
//! A segment is marked for removal as soon as it is made. Linux still lets others attach by its id,
//! and frees it when the last of them has gone, however they went. Unlike a file in `/dev/shm`, it
//! is not limited by the few megabytes that containers give that folder.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;
use rustix::process::geteuid;

use super::mapping::Pages;

const OWNER_ONLY: u16 = 0o600;
/// `SHM_DEST` in `<linux/shm.h>`.
const MARKED_FOR_REMOVAL: u16 = 0o1000;

/// One attachment.
pub(super) struct Segment {
    id: i32,
    pub pages: Pages,
}

impl Segment {
    /// `len` zeroed bytes that only this user can attach.
    pub fn create(len: usize) -> io::Result<Self> {
        // SAFETY: the call takes only numbers.
        let id = unsafe { libc::shmget(libc::IPC_PRIVATE, len, libc::IPC_CREAT | i32::from(OWNER_ONLY)) };
        if id < 0 {
            return Err(io::Error::last_os_error());
        }
        // In this order, since a marked segment with nobody attached is gone at once.
        let segment = Self::attach(id, len);
        // SAFETY: removal takes no buffer.
        unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
        segment
    }

    fn attach(id: i32, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks a free address, so the mapping aliases nothing of ours.
        match unsafe { libc::shmat(id, std::ptr::null(), 0) } as isize {
            -1 => Err(io::Error::last_os_error()),
            address => Ok(Self { id, pages: Pages { address: address as usize, len } }),
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the attachment's only owner.
        unsafe { libc::shmdt(self.pages.address as *const libc::c_void) };
    }
}

/// The size of segment `id`, if it is alive and could have come from [`Segment::create`].
fn size_if_ours(id: i32) -> Option<usize> {
    // SAFETY: the struct is integers, for which zero is valid, and the kernel writes only to it.
    let status = unsafe {
        let mut status: libc::shmid_ds = std::mem::zeroed();
        (libc::shmctl(id, libc::IPC_STAT, &mut status) == 0).then_some(status)
    }?;
    let mode = status.shm_perm.mode as u32 & 0o1777;
    let ours = status.shm_perm.cuid == geteuid().as_raw() && mode == u32::from(OWNER_ONLY | MARKED_FOR_REMOVAL);
    ours.then_some(status.shm_segsz)
}

/// This user's folder of keys, locked. An entry is a symbolic link whose text is a segment's id, so
/// it is never half written. The kernel releases the lock of a process that dies.
pub(super) struct Registry {
    path: PathBuf,
    folder: File,
}

impl Registry {
    pub fn lock() -> io::Result<Self> {
        // An id means something only in its own IPC namespace.
        let (user, namespace) = (geteuid().as_raw(), std::fs::metadata("/proc/self/ns/ipc").map_or(0, |ns| ns.ino()));
        let path = PathBuf::from(format!("/dev/shm/longshore-{user}-{namespace}"));
        Self::lock_at(path.clone()).map_err(|cause| io::Error::other(format!("{}: {cause}", path.display())))
    }

    fn lock_at(path: PathBuf) -> io::Result<Self> {
        match DirBuilder::new().mode(0o700).create(&path) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
            _ => {}
        }
        let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(&path)?;
        let status = folder.metadata()?;
        if status.uid() != geteuid().as_raw() || status.mode() & 0o077 != 0 {
            return Err(io::Error::other("the folder must belong to this user, and be closed to all others"));
        }
        retry_on_intr(|| flock(&folder, FlockOperation::LockExclusive))?;
        Ok(Self { path, folder })
    }

    /// The segment that has the id last filed under `key`. Ids are reused, so it may be another.
    pub fn find(&self, key: &str) -> io::Result<Option<Segment>> {
        let Some((id, len)) = self.look_up(key) else { return Ok(None) };
        match Segment::attach(id, len) {
            // Its last user went just now.
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EIDRM)) => Ok(None),
            attached => attached.map(|segment| (size_if_ours(id) == Some(len)).then_some(segment)),
        }
    }

    /// Files `segment` under `key`, and clears away the entries of segments that are gone.
    pub fn file(&self, key: &str, segment: &Segment) -> io::Result<()> {
        for entry in std::fs::read_dir(&self.path)? {
            let name = entry?.file_name();
            if name.to_str().is_some_and(|name| name == key || self.look_up(name).is_none()) {
                let _ = std::fs::remove_file(self.path.join(name));
            }
        }
        std::os::unix::fs::symlink(segment.id.to_string(), self.path.join(key))
    }

    fn look_up(&self, key: &str) -> Option<(i32, usize)> {
        let id = std::fs::read_link(self.path.join(key)).ok()?.to_str()?.parse().ok()?;
        Some((id, size_if_ours(id)?))
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        // Closing would not unlock it while a child that another thread forked has the descriptor too.
        let _ = flock(&self.folder, FlockOperation::Unlock);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn an_entry_lasts_as_long_as_its_segment() {
        let parent = tempfile::tempdir().unwrap();
        let registry = Registry::lock_at(parent.path().join("keys")).unwrap();
        let segment = Segment::create(4096).unwrap();
        segment.pages.keep_from_children();
        registry.file("old", &segment).unwrap();
        assert_eq!(registry.find("old").unwrap().map(|found| (found.id, found.pages.len)), Some((segment.id, 4096)));
        drop(segment);
        assert!(registry.find("old").unwrap().is_none());

        registry.file("new", &Segment::create(4096).unwrap()).unwrap();
        let names: Vec<_> =
            std::fs::read_dir(&registry.path).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(names, ["new"]);
    }

    #[test]
    fn a_folder_that_others_could_write_is_refused() {
        let parent = tempfile::tempdir().unwrap();
        let (folder, link) = (parent.path().join("keys"), parent.path().join("link"));
        drop(Registry::lock_at(folder.clone()).unwrap());
        std::os::unix::fs::symlink(&folder, &link).unwrap();
        assert!(Registry::lock_at(link).is_err());
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
        assert!(Registry::lock_at(folder).is_err());
    }
}
