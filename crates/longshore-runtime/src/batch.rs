//! Many copies for the copy engine, each checked against its buffers and cut where a registration ends.

use longshore_driver::{RawCopy, RawStridedCopy};

use crate::{Buffer, Error, MemoryKind, Result, Stream, racy, vectors};

/// `len` bytes to copy, by their offsets in two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct CopyRange {
    pub dst: usize,
    pub src: usize,
    pub len: usize,
}

impl CopyRange {
    /// The first `len` bytes of both.
    pub fn first(len: usize) -> Self {
        Self { dst: 0, src: 0, len }
    }
}

/// Repeats a range `rows` times, each a pitch further than the one before it. No pitch is less than the range's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Repeat {
    pub rows: usize,
    pub dst_pitch: usize,
    pub src_pitch: usize,
}

/// Copies for one stream, which may run in any order among themselves.
pub struct CopyBatch<'a> {
    stream: &'a Stream,
    plain: Vec<RawCopy>,
    strided: Vec<RawStridedCopy>,
    /// A driver's own batch does not take ordinary host memory, and faults on pinned memory that has another address
    /// on the device.
    goes_singly: bool,
}

impl<'a> CopyBatch<'a> {
    /// A batch of none.
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, plain: Vec::new(), strided: Vec::new(), goes_singly: false }
    }

    /// Adds one range.
    pub fn add(&mut self, dst: &Buffer, src: &Buffer, mut range: CopyRange) -> Result<()> {
        self.check(dst, src, range)?;
        while range.len > 0 {
            let len = range.len.min(dst.unbroken_from(range.dst)).min(src.unbroken_from(range.src));
            vectors::push(&mut self.plain, raw(dst, src, CopyRange { len, ..range }))?;
            range = CopyRange { dst: range.dst + len, src: range.src + len, len: range.len - len };
        }
        Ok(())
    }

    /// Adds evenly spaced ranges, as one strided copy where they lie in one registration.
    pub fn add_strided(&mut self, dst: &Buffer, src: &Buffer, first: CopyRange, repeat: Repeat) -> Result<()> {
        let Repeat { rows, dst_pitch, src_pitch } = repeat;
        if !(1..=dst_pitch.min(src_pitch)).contains(&first.len) {
            return Err(Error::invalid("len", format!("a row has from 1 byte to a pitch, not {}", first.len)));
        }
        let row = |n: usize| CopyRange {
            dst: first.dst.saturating_add(n.saturating_mul(dst_pitch)),
            src: first.src.saturating_add(n.saturating_mul(src_pitch)),
            ..first
        };
        self.check(dst, src, row(rows.saturating_sub(1)))?;
        let can_stride = !self.stream.device().is_cpu() && i32::try_from(dst_pitch.max(src_pitch)).is_ok();
        let mut done = 0;
        while done < rows {
            let next = row(done);
            let fitting = |buffer: &Buffer, at: usize, pitch: usize| {
                buffer.unbroken_from(at).checked_sub(first.len).map_or(0, |rest| rest / pitch + 1)
            };
            let together = (rows - done).min(fitting(dst, next.dst, dst_pitch)).min(fitting(src, next.src, src_pitch));
            if can_stride && together > 1 {
                let copy = RawStridedCopy { first: raw(dst, src, next), rows: together, dst_pitch, src_pitch };
                vectors::push(&mut self.strided, copy)?;
                done += together;
            } else {
                self.add(dst, src, next)?;
                done += 1;
            }
        }
        Ok(())
    }

    /// Queues what has been added, and is then empty.
    ///
    /// # Safety
    /// The buffers stay alive until the stream has passed this call, even if it fails.
    pub unsafe fn queue(&mut self) -> Result<()> {
        let (plain, strided) = (std::mem::take(&mut self.plain), std::mem::take(&mut self.strided));
        if self.stream.device().is_cpu() {
            for copy in plain {
                // SAFETY: both ranges lie in host buffers, as was checked; they may overlap.
                unsafe { racy::copy(copy.dst, copy.src, copy.bytes) };
            }
            return Ok(());
        }
        // SAFETY: the ranges lie in the buffers, which the caller keeps alive.
        self.stream.device().call(|driver| unsafe {
            if plain.len() > 1 && !self.goes_singly {
                driver.copy_batch(&plain, self.stream.raw)?;
            } else {
                plain.iter().try_for_each(|&copy| driver.copy(copy, self.stream.raw))?;
            }
            strided.iter().try_for_each(|&copy| driver.copy_strided(copy, self.stream.raw))
        })
    }

    fn check(&mut self, dst: &Buffer, src: &Buffer, range: CopyRange) -> Result<()> {
        for (name, buffer, offset) in [("dst", dst, range.dst), ("src", src, range.src)] {
            check_reach(self.stream, name, buffer)?;
            buffer.check_range(offset, range.len)?;
            self.goes_singly |= buffer.kind() == MemoryKind::Host || buffer.has_two_addresses();
        }
        Ok(())
    }
}

fn raw(dst: &Buffer, src: &Buffer, range: CopyRange) -> RawCopy {
    RawCopy { dst: dst.address() + range.dst as u64, src: src.address() + range.src as u64, bytes: range.len }
}

pub(crate) fn check_reach(stream: &Stream, name: &str, buffer: &Buffer) -> Result<()> {
    if buffer.kind() == MemoryKind::Device && buffer.device() != stream.device() {
        let cause = format!("it is on {}, but the stream is on {}", buffer.device(), stream.device());
        return Err(Error::invalid(name, cause));
    }
    buffer.check_inherited()
}
