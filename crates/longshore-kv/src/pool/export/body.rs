//! The blocks of exported bytes. Each is hashed by itself, so that cores can share the work, and so that an export hashes
//! a block while it is still in their cache.

use std::mem::{MaybeUninit, take};

use longshore_runtime::internal::{parallel, vectors};
use longshore_runtime::{Error, Result};
use rayon::prelude::*;

use super::header::{Checksum, Header, Refusal, checksum};
use crate::codec::{Admission, Exporter, Writer};

/// Part of the format. Enough to stream through a page of one buffer, and few enough that slots which hold many buffers
/// stay in the TLB.
const BLOCK_SLOTS: usize = 32;

/// Less than this is not worth waking another core for.
const TASK_BYTES: usize = 256 << 10;

/// Some slots of a pool.
///
/// Whoever makes one vouches that the pool's memory is alive and on the host, and has each of the slots.
pub(super) struct Selection<'a> {
    pub text: &'a str,
    pub spans: &'a [Box<dyn Exporter>],
    pub slots: Vec<i64>,
    /// A slot's bytes in the cache. They only decide how many cores share the work.
    pub slot_bytes: usize,
}

/// Slots that have been measured, so that a binding can have them written to memory of its own.
#[doc(hidden)]
pub struct Export<'a> {
    selection: Selection<'a>,
    block_bytes: Vec<usize>,
    bytes: usize,
}

impl<'a> Selection<'a> {
    fn header(&self) -> Header<'a> {
        Header { text: self.text, slots: self.slots.len() }
    }

    fn blocks(&self) -> usize {
        self.slots.len().div_ceil(BLOCK_SLOTS) * self.spans.len()
    }

    fn block(&self, n: usize) -> (&dyn Exporter, &[i64]) {
        let slots = &self.slots[n / self.spans.len() * BLOCK_SLOTS..];
        (&*self.spans[n % self.spans.len()], &slots[..slots.len().min(BLOCK_SLOTS)])
    }

    /// Does `work` for each block, with its entry of `entries`.
    fn each_block<T: Send>(
        &self,
        entries: &mut [T],
        work: impl Fn(&dyn Exporter, &[i64], &mut T) + Sync,
    ) -> Result<()> {
        let work = |(n, entry): (usize, &mut T)| {
            let (span, slots) = self.block(n);
            work(span, slots, entry)
        };
        match self.slot_bytes.saturating_mul(self.slots.len()) / TASK_BYTES {
            0 | 1 => entries.iter_mut().enumerate().for_each(work),
            tasks => {
                let least = entries.len() / tasks;
                parallel(|| entries.par_iter_mut().enumerate().with_min_len(least).for_each(work))?
            }
        }
        Ok(())
    }

    pub fn measure(self) -> Result<Export<'a>> {
        let mut block_bytes = vectors::zeros(self.blocks())?;
        // SAFETY: as vouched for.
        self.each_block(&mut block_bytes, |span, slots, bytes| *bytes = unsafe { span.measure(slots) })?;
        let frame = self.header().len() + size_of::<Checksum>();
        let bytes = block_bytes.iter().copied().fold(frame, usize::saturating_add).min(isize::MAX as usize);
        Ok(Export { selection: self, block_bytes, bytes })
    }

    /// No slot comes twice. `admit` is asked for some bytes of the pool's reserve, if it has one.
    pub fn import<'r>(&self, data: &[u8], admit: impl FnOnce(u64) -> Result<Option<Admission<'r>>>) -> Result<()> {
        let mut blocks = self.verified_blocks(data)?;
        let spans = (0..self.blocks()).map(|n| self.block(n)).zip(&blocks);
        let admission = admit(spans.map(|((span, slots), block)| span.reserve_bytes(slots.len(), block) as u64).sum())?;
        // SAFETY: as vouched for, and each block has been checked.
        self.each_block(&mut blocks, |span, slots, block| unsafe { span.import(slots, block) })
            .and(admission.map_or(Ok(()), Admission::finish))
    }

    /// All that can refuse `data`.
    fn verified_blocks<'d>(&self, data: &'d [u8]) -> Result<Vec<&'d [u8]>> {
        self.header().expect_in(data)?;
        let misfit = || Refusal::Damaged("its rows do not add up to its length");
        let (header, mut rest) = data.split_at(self.header().len());
        let mut blocks = vectors::with_capacity(self.blocks())?;
        for (span, slots) in (0..self.blocks()).map(|n| self.block(n)) {
            blocks.push(span.check(slots.len(), rest).and_then(|len| rest.split_off(..len)).ok_or_else(misfit)?);
        }
        let stated = Checksum::try_from(rest).map_err(|_| misfit())?;

        let mut sums = vectors::collect(blocks.iter().map(|&block| (block, Checksum::default())))?;
        self.each_block(&mut sums, |_, _, (block, sum)| *sum = checksum(block))?;
        if stated != checksum_of_all(header, sums.iter().map(|&(_, sum)| sum))? {
            return Err(Refusal::Damaged("its rows do not match their checksum").into());
        }
        Ok(blocks)
    }
}

impl Export<'_> {
    /// What [`Self::write`] takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Writes every byte of `data`, unless it fails.
    pub fn write(&self, mut data: &mut [MaybeUninit<u8>]) -> Result<()> {
        assert_eq!(data.len(), self.bytes);
        let header = self.selection.header().to_bytes(self.bytes);
        let mut next = |len: usize| data.split_off_mut(..len).expect("the parts add up to the whole");
        put(next(header.len()), &header);
        let mut blocks = vectors::collect(self.block_bytes.iter().map(|&len| (next(len), None)))?;
        self.selection.each_block(&mut blocks, |span, slots, (block, sum)| {
            // SAFETY: as vouched for.
            *sum = Writer::fill(take(block), |writer| unsafe { span.export(slots, writer) }).map(checksum);
        })?;
        if blocks.iter().any(|(_, sum)| sum.is_none()) {
            return Err(Error::invalid("host_indices", "one of the slots was written while it was exported"));
        }
        put(data, &checksum_of_all(&header, blocks.iter().filter_map(|&(_, sum)| sum))?);
        Ok(())
    }
}

fn put(place: &mut [MaybeUninit<u8>], bytes: &[u8]) {
    place.iter_mut().zip(bytes).for_each(|(place, &byte)| _ = place.write(byte));
}

/// The header's own is among them, so no header passes with another's rows.
fn checksum_of_all(header: &[u8], of_blocks: impl Iterator<Item = Checksum>) -> Result<Checksum> {
    let sums = vectors::collect(header.last_chunk().copied().into_iter().chain(of_blocks))?;
    Ok(checksum(sums.as_flattened()))
}
