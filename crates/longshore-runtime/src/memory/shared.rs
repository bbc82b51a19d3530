//! Host memory that several processes open by name, each for its own GPU.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use sha2::{Digest, Sha256};

use super::mapping::{Pages, check_fits};
use super::register::{fault_in, register, whole_pages};
use super::segment::{Registry, Segment, patiently};
use super::{Buffer, ONE_PIECE};
use crate::kernel::hex;
use crate::settings::{PoolMemory, settings};
use crate::{Device, Error, Result, Vendor, retire};

/// Raised whenever [`Header`], past its first two fields, or the place of the contents changes.
const FORMAT: u64 = 1;
/// Where the contents start: a whole number of pages of any size.
const HEADER_BYTES: usize = 2 << 20;
const SUMMARY_BYTES: usize = 256;

/// The start of a segment. It is complete before the segment can be found, and never changes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    /// A digest of the name. It proves that a filed id has not gone to another segment since.
    name: [u8; 32],
    format: u64,
    len: u64,
    /// A digest of the layout.
    layout: [u8; 32],
    /// The start of its first line, for messages.
    summary: [u8; SUMMARY_BYTES],
}

impl Device {
    /// `len` bytes of host memory, pinned for this GPU and shared with every process of
    /// this user that opens the same `name`, on any device.
    ///
    /// The first caller creates it, zeroed, and callers may come at the same moment. `layout` is any
    /// text that says what the bytes mean; a caller whose `len` or `layout` differs
    /// is refused. The memory is freed when its last user has dropped it or has died.
    ///
    /// What one process's stream has written, another may read once the first has waited for that
    /// stream. Telling it so is up to the callers.
    ///
    /// ROCm counts all of it again for each process, against one limit of about the machine's memory. A process
    /// that cannot register it gets an error, never memory of its own.
    pub fn open_shared(self, name: &str, len: usize, layout: &str) -> Result<Buffer> {
        Shared::open(self, name, layout, "len", len, 0)?.pin(self, 0..len, ONE_PIECE, &|_| ())
    }
}

/// [`Device::open_shared`] in two steps. The further arguments are those of [`registered`](super::registered).
pub struct Shared(Arc<Segment>);

impl Shared {
    /// Its first `len` bytes must fit now. The `room` after them takes memory only as it is pinned, and callers with
    /// the same `layout` must give the same.
    pub fn open(device: Device, name: &str, layout: &str, argument: &str, len: usize, room: usize) -> Result<Self> {
        retire::release_finished(device);
        retire::free_deferred(device);
        let choice = settings()?.pool_memory;
        if choice == PoolMemory::Driver && !device.is_cpu() {
            let cause = "processes cannot share the memory that LONGSHORE_POOL_MEMORY=driver asks for";
            return Err(Error::invalid("name", cause));
        }
        let wanted = Header::new(name, len, layout)?;
        let segment = create_or_attach(name, &wanted, room, argument, device.properties().numa_node)?;
        // Whichever process touches a page first decides its size.
        segment.pages.size_as(choice);
        if !device.is_cpu() {
            segment.pages.keep_from_children();
        }
        Ok(Self(Arc::new(segment)))
    }

    /// `range` starts on a page, and no other that this process has pinned for a GPU shares a page with it.
    pub fn pin(
        &self,
        device: Device,
        range: Range<usize>,
        piece_bytes: usize,
        progress: &dyn Fn(usize),
    ) -> Result<Buffer> {
        let (whole, len) = (self.0.pages, range.len());
        let contents = Pages { address: whole.address + HEADER_BYTES + range.start, len: whole_pages(len) };
        if contents.address + contents.len > whole.address + whole.len {
            return Err(Error::invalid("name", "the shared memory is shorter than its layout says"));
        }
        // SAFETY: the page is in the segment. Others may be using it, and a read gives a shared page its memory.
        let touch = |byte: u64| _ = unsafe { (byte as *const u8).read_volatile() };
        fault_in(device, contents, piece_bytes, touch, &|ready| progress(ready.min(len)))?;
        let buffer = register(device, self.0.clone(), contents, piece_bytes).map_err(|error| match error {
            Error::OutOfMemory(cause) if device.properties().vendor == Some(Vendor::Amd) => {
                Error::OutOfMemory(format!(
                    "could not pin {len} bytes of shared memory: {cause}. ROCm counts it in full for each process, \
                 against one limit of about the machine's memory; share less, or among fewer"
                ))
            }
            other => other,
        })?;
        progress(len);
        buffer.slice(0, len)
    }
}

/// The slow part, faulting and pinning, comes after: nobody waits for it, or misses it if its process dies.
fn create_or_attach(name: &str, wanted: &Header, room: usize, argument: &str, node: Option<u32>) -> Result<Segment> {
    let refused = |cause: io::Error| {
        let message = format!("could not share host memory as {name:?}: {cause}");
        match cause.raw_os_error() {
            Some(libc::ENOMEM) => Error::OutOfMemory(message),
            Some(libc::EINVAL | libc::ENOSPC) => Error::System(format!("{message}; see the limits in `ipcs -lm`")),
            _ => Error::System(message),
        }
    };
    let key = hex(&wanted.name);
    let registry = Registry::open().map_err(refused)?;
    let find = || registry.find(&key, |segment| Header::of(segment).is_some_and(|found| found.name == wanted.name));
    let segment = loop {
        if let Some(found) = find().map_err(refused)? {
            break found;
        }
        // What is lacking here may have just gone to a caller of the same name, who has filed it or is about to.
        if let Err(cause) = check_fits(argument, wanted.len as usize) {
            break find().map_err(refused)?.ok_or(cause)?;
        }
        match create(wanted, room, node) {
            Ok(made) if registry.file(&key, &made).map_err(refused)? => break made,
            Ok(_) => {}
            Err(cause) => break patiently(find).and_then(|found| found.ok_or(cause)).map_err(refused)?,
        }
    };
    Header::of(&segment).map_or(Ok(()), |found| found.check_serves(wanted, name)).map(|()| segment)
}

fn create(header: &Header, room: usize, node: Option<u32>) -> io::Result<Segment> {
    let segment = Segment::create(HEADER_BYTES + whole_pages(header.len as usize + room))?;
    if let Some(node) = node {
        segment.pages.prefer_node(node);
    }
    // SAFETY: the segment is long enough and aligned to a page, and nobody else knows of it yet.
    unsafe { (segment.pages.address as *mut Header).write(*header) };
    Ok(segment)
}

impl Header {
    fn new(name: &str, len: usize, layout: &str) -> Result<Self> {
        if name.is_empty() {
            return Err(Error::invalid("name", "it is empty"));
        }
        let mut summary = [b' '; SUMMARY_BYTES];
        summary.iter_mut().zip(layout.bytes().take_while(|&byte| byte != b'\n')).for_each(|(to, byte)| *to = byte);
        let digest = |text| Sha256::new().chain_update("longshore ").chain_update(text).finalize().into();
        Ok(Self { name: digest(name), format: FORMAT, len: len as u64, layout: digest(layout), summary })
    }

    fn of(segment: &Segment) -> Option<Self> {
        // SAFETY: the segment is long enough and aligned to a page, and any bytes are a `Header`.
        (segment.pages.len >= size_of::<Self>())
            .then(|| unsafe { (segment.pages.address as *const Self).read_volatile() })
    }

    fn check_serves(&self, wanted: &Self, name: &str) -> Result<()> {
        let cause = if self.format != wanted.format {
            format!("by another version of Longshore, in format {}, not {}", self.format, wanted.format)
        } else if bytemuck::bytes_of(self) != bytemuck::bytes_of(wanted) {
            format!("as {}, not as {}", self.shape(), wanted.shape())
        } else {
            return Ok(());
        };
        Err(Error::invalid("name", format!("{name:?} is in use {cause}")))
    }

    fn shape(&self) -> String {
        let summary = String::from_utf8_lossy(&self.summary);
        format!("{} bytes of {} (layout {})", self.len, summary.trim_end(), hex(&self.layout[..4]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(name: &str) -> Result<Buffer> {
        Device::cpu().open_shared(name, 64, "bytes")
    }

    #[test]
    fn another_format_is_refused() {
        let name = format!("format {}", std::process::id());
        let newer = Header { format: FORMAT + 1, ..Header::new(&name, 64, "bytes").unwrap() };
        let _theirs = create_or_attach(&name, &newer, 0, "len", None).unwrap();
        assert!(open(&name).unwrap_err().to_string().ends_with("another version of Longshore, in format 2, not 1"));
    }

    #[test]
    fn an_id_that_has_gone_to_another_segment_is_not_used() {
        let name = format!("stale {}", std::process::id());
        let key = hex(&Header::new(&name, 64, "").unwrap().name);
        let other = Segment::create(2 * HEADER_BYTES).unwrap();
        assert!(Registry::open().unwrap().file(&key, &other).unwrap());
        // SAFETY: both bytes lie in their segments.
        unsafe {
            open(&name).unwrap().host_pointer().unwrap().write(7);
            assert_eq!(((other.pages.address + HEADER_BYTES) as *const u8).read(), 0);
        }
    }
}
