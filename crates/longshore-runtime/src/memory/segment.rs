//! System V shared memory, and finding it by a key.
//!
//! A segment is marked for removal as soon as it is made. Linux still lets others attach by its id,
//! and frees it when the last of them has gone, however they went. Unlike a file in `/dev/shm`, it
//! is not limited by the few megabytes that containers give that folder.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::mapping::Pages;

const OWNER_ONLY: u16 = 0o600;
/// `SHM_DEST` in `<linux/shm.h>`.
const MARKED_FOR_REMOVAL: u16 = 0o1000;
/// The longest wait for another process, which may have been stopped.
const PATIENCE: Duration = Duration::from_secs(1);

/// One attachment.
pub(super) struct Segment {
    id: i32,
    pub pages: Pages,
}

impl Segment {
    /// `len` zeroed bytes that only this user can attach.
    pub fn create(len: usize) -> io::Result<Self> {
        // Some of it may never be touched, so it is for the caller to see that the rest fits.
        let flags = libc::IPC_CREAT | libc::SHM_NORESERVE | i32::from(OWNER_ONLY);
        // SAFETY: the call takes only numbers.
        let id = unsafe { libc::shmget(libc::IPC_PRIVATE, len, flags) };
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

/// The id and size of the segment that `entry` names, if it is alive. An entry is a symbolic link whose
/// text is the id, so it is never half written.
fn look_up(entry: &Path) -> Option<(i32, usize)> {
    let id = fs::read_link(entry).ok()?.to_str()?.parse().ok()?;
    Some((id, size_if_ours(id)?))
}

/// The segment that has `entry`'s id. Ids are reused, so it may be another than was filed.
fn attach(entry: &Path) -> io::Result<Option<Segment>> {
    let Some((id, len)) = look_up(entry) else { return Ok(None) };
    match Segment::attach(id, len) {
        // Its last user went just now.
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EIDRM)) => Ok(None),
        attached => attached.map(|segment| (size_if_ours(id) == Some(len)).then_some(segment)),
    }
}

/// What `folder` holds: nothing, if it is not there.
fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let listed = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    excusing(ErrorKind::NotFound, listed)
}

/// For a step that another process may have taken first.
fn excusing<T: Default>(kind: ErrorKind, result: io::Result<T>) -> io::Result<T> {
    result.or_else(|cause| if cause.kind() == kind { Ok(T::default()) } else { Err(cause) })
}

/// Tries until there is an answer, or [`PATIENCE`] is spent.
pub(super) fn patiently<T>(mut attempt: impl FnMut() -> io::Result<Option<T>>) -> io::Result<Option<T>> {
    let start = Instant::now();
    loop {
        match attempt()? {
            None if start.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(1)),
            answer => return Ok(answer),
        }
    }
}

/// This user's folder of keys. Its users never wait for each other, so any may stop or die at any point.
///
/// A key belongs to the segment whose entry lies in the folder `KEY.claim`. A claim is drafted elsewhere and
/// renamed into place, which succeeds only where there is none or an empty one, so one of many creators wins.
/// No entry's name is used twice, so whoever clears a stale entry, however late, cannot hit its successor.
///
/// The first release knows no claims, and leaves folders alone. It files an entry named `KEY`, while it has
/// the whole folder locked. So that entry is read here and kept true as well, under a shared lock that keeps
/// out nobody else.
pub(super) struct Registry {
    path: PathBuf,
    folder: File,
    /// False if a process of the first release has stopped with the lock.
    is_locked: bool,
}

impl Registry {
    pub fn open() -> io::Result<Self> {
        // An id means something only in its own IPC namespace.
        let (user, namespace) = (geteuid().as_raw(), fs::metadata("/proc/self/ns/ipc").map_or(0, |ns| ns.ino()));
        let path = PathBuf::from(format!("/dev/shm/longshore-{user}-{namespace}"));
        Self::open_at(path.clone()).map_err(|cause| io::Error::other(format!("{}: {cause}", path.display())))
    }

    fn open_at(path: PathBuf) -> io::Result<Self> {
        excusing(ErrorKind::AlreadyExists, DirBuilder::new().mode(0o700).create(&path))?;
        let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(&path)?;
        let status = folder.metadata()?;
        if status.uid() != geteuid().as_raw() || status.mode() & 0o077 != 0 {
            return Err(io::Error::other("the folder must belong to this user, and be closed to all others"));
        }
        let locked = patiently(|| match flock(&folder, FlockOperation::NonBlockingLockShared) {
            Err(Errno::WOULDBLOCK | Errno::INTR) => Ok(None),
            other => Ok(Some(other?)),
        })?;
        Ok(Self { path, folder, is_locked: locked.is_some() })
    }

    /// The segment of `key`. Ids are reused, so an entry is stale unless `is_keys` accepts its segment.
    pub fn find(&self, key: &str, is_keys: impl Fn(&Segment) -> bool) -> io::Result<Option<Segment>> {
        for entry in entries(&self.claim(key))? {
            match attach(&entry)?.filter(&is_keys) {
                // Its creator may not have got that far.
                Some(segment) => return self.link(key, &segment).map(|()| Some(segment)),
                None => excusing(ErrorKind::NotFound, fs::remove_file(entry))?,
            }
        }
        Ok(attach(&self.path.join(key))?.filter(is_keys))
    }

    /// Files `segment` under `key`, and clears away the entries of segments that are gone. If it returns
    /// false, another process came in between, and it is time to look again.
    pub fn file(&self, key: &str, segment: &Segment) -> io::Result<bool> {
        self.sweep()?;
        let name = format!("{}-{}", segment.id, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
        let draft = self.path.join(&name).with_extension("draft");
        DirBuilder::new().mode(0o700).create(&draft)?;
        let claimed =
            symlink(segment.id.to_string(), draft.join(&name)).and_then(|()| fs::rename(&draft, self.claim(key)));
        let Err(cause) = claimed else { return self.link(key, segment).map(|()| true) };
        let _ = fs::remove_dir_all(draft);
        match cause.kind() {
            // The key is taken, or a sweep took the draft while it was empty.
            ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists | ErrorKind::NotFound => Ok(false),
            _ => Err(cause),
        }
    }

    fn claim(&self, key: &str) -> PathBuf {
        self.path.join(key).with_extension("claim")
    }

    /// Lets the first release find `segment`, which has the claim.
    fn link(&self, key: &str, segment: &Segment) -> io::Result<()> {
        let (entry, id) = (self.path.join(key), PathBuf::from(segment.id.to_string()));
        while !fs::read_link(&entry).is_ok_and(|filed| filed == id) {
            excusing(ErrorKind::NotFound, fs::remove_file(&entry))?;
            excusing(ErrorKind::AlreadyExists, symlink(&id, &entry))?;
        }
        Ok(())
    }

    /// What cannot be cleared now is left for the next time.
    fn sweep(&self) -> io::Result<()> {
        let clear = |entry: &Path| look_up(entry).is_none() && fs::remove_file(entry).is_ok();
        for path in entries(&self.path)? {
            if fs::symlink_metadata(&path).is_ok_and(|status| status.is_dir()) {
                entries(&path).unwrap_or_default().iter().for_each(|entry| _ = clear(entry));
                // Only an empty one goes.
                let _ = fs::remove_dir(path);
            } else if self.is_locked && clear(&path) {
                // A new claim's link may have replaced the stale one just before.
                let claimed = entries(&path.with_extension("claim")).unwrap_or_default();
                if let Some((id, _)) = claimed.iter().find_map(|entry| look_up(entry)) {
                    let _ = symlink(id.to_string(), path);
                }
            }
        }
        Ok(())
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

    fn segment() -> Segment {
        let segment = Segment::create(4096).unwrap();
        segment.pages.keep_from_children();
        segment
    }

    fn found(registry: &Registry, key: &str) -> Option<i32> {
        registry.find(key, |_| true).unwrap().map(|segment| segment.id)
    }

    fn names(registry: &Registry) -> Vec<String> {
        let name = |path: PathBuf| path.file_name().unwrap().to_str().unwrap().to_owned();
        let mut names: Vec<_> = entries(&registry.path).unwrap().into_iter().map(name).collect();
        names.sort();
        names
    }

    #[test]
    fn an_entry_lasts_as_long_as_its_segment() {
        let parent = tempfile::tempdir().unwrap();
        let registry = Registry::open_at(parent.path().join("keys")).unwrap();
        let (old, killed) = (segment(), segment());
        assert!(registry.file("old", &old).unwrap() && registry.file("killed", &killed).unwrap());
        assert_eq!(found(&registry, "old"), Some(old.id));
        // As creators leave them who are killed before the rename.
        fs::rename(registry.claim("killed"), registry.path.join("1-2.draft")).unwrap();
        fs::create_dir(registry.path.join("3-4.draft")).unwrap();
        drop((old, killed));
        assert_eq!(found(&registry, "old"), None);

        assert!(registry.file("new", &segment()).unwrap());
        assert_eq!(names(&registry), ["new", "new.claim"]);
    }

    #[test]
    fn of_two_that_found_nothing_one_gets_the_key() {
        let parent = tempfile::tempdir().unwrap();
        let [slow, fast] = [(); 2].map(|()| Registry::open_at(parent.path().join("keys")).unwrap());
        assert!(slow.file("key", &segment()).unwrap());
        let stale = entries(&slow.claim("key")).unwrap();
        assert_eq!([found(&slow, "key"), found(&fast, "key")], [None, None]);

        let (winner, loser) = (segment(), segment());
        assert!(fast.file("key", &winner).unwrap());
        assert!(fs::remove_file(&stale[0]).is_err(), "one that clears it late must hit nothing");
        assert!(!slow.file("key", &loser).unwrap());
        assert_eq!(found(&slow, "key"), Some(winner.id));
        assert_eq!(names(&slow), ["key", "key.claim"]);
    }

    #[test]
    fn the_first_release_finds_and_is_found() {
        let parent = tempfile::tempdir().unwrap();
        let registry = Registry::open_at(parent.path().join("keys")).unwrap();
        let (theirs, ours) = (segment(), segment());
        let linked = |key| look_up(&registry.path.join(key)).map(|(id, _)| id);
        symlink(theirs.id.to_string(), registry.path.join("theirs")).unwrap();
        assert!(registry.file("ours", &ours).unwrap());
        assert_eq!([found(&registry, "theirs"), linked("ours")], [Some(theirs.id), Some(ours.id)]);

        // As a creator leaves it who is killed after the rename.
        fs::remove_file(registry.path.join("ours")).unwrap();
        assert_eq!([found(&registry, "ours"), linked("ours")], [Some(ours.id); 2]);

        let lock = FlockOperation::NonBlockingLockExclusive;
        assert_eq!(flock(File::open(&registry.path).unwrap(), lock), Err(Errno::WOULDBLOCK));
    }

    #[test]
    fn a_first_release_that_has_stopped_is_passed_and_keeps_its_entries() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("keys");
        drop(Registry::open_at(path.clone()).unwrap());
        let stopped = File::open(&path).unwrap();
        flock(&stopped, FlockOperation::LockExclusive).unwrap();
        // It may replace this at any moment.
        symlink("-1", path.join("theirs")).unwrap();

        let (registry, ours) = (Registry::open_at(path).unwrap(), segment());
        assert!(registry.file("ours", &ours).unwrap());
        assert_eq!(names(&registry), ["ours", "ours.claim", "theirs"]);
    }

    #[test]
    fn a_folder_that_others_could_write_is_refused() {
        let parent = tempfile::tempdir().unwrap();
        let (folder, link) = (parent.path().join("keys"), parent.path().join("link"));
        drop(Registry::open_at(folder.clone()).unwrap());
        symlink(&folder, &link).unwrap();
        assert!(Registry::open_at(link).is_err());
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
        assert!(Registry::open_at(folder).is_err());
    }
}
