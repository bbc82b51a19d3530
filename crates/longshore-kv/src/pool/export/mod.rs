//! A pool's slots as bytes that can be stored, and back. `docs/export.md` describes the format.

mod body;
mod header;

use std::collections::HashMap;

use longshore_runtime::internal::{before_host_reads, interrupt, vectors};
use longshore_runtime::{Buffer, Coherence, Device, Error, MemoryKind, Result, Stream};

use self::body::{Export, Selection};
use super::HostPool;
use super::host::Kept;
use crate::codec::{Exporter, Reserve};
use crate::describe::{Format, Indices};
use crate::error::TransferError;

const LIST: &str = "host_indices";

/// What a pool's slots hold, wherever they lie.
pub(super) struct Contents {
    text: String,
    spans: Vec<Box<dyn Exporter>>,
    slot_bytes: usize,
    /// What the spans lie in.
    memory: Vec<Buffer>,
}

impl Contents {
    pub fn new(format: &Format, kept: &[Kept]) -> Self {
        let (mut spans, mut memory, mut bytes_by_code) = (Vec::new(), Vec::new(), HashMap::new());
        for Kept { in_cache, on_host, coders, .. } in kept.iter().filter(|kept| kept.in_cache.row_bytes() > 0) {
            let before = bytes_by_code.entry(coders.loader.code()).or_insert(0);
            spans.push(coders.loader.exporter(on_host, *before as u64));
            *before += in_cache.row_bytes();
            memory.push(on_host.buffer().clone());
        }
        memory.dedup_by_key(|buffer| (buffer.address(), buffer.len()));
        Self { text: format.text_of_a_slot(), spans, slot_bytes: bytes_by_code.values().sum(), memory }
    }
}

impl HostPool {
    /// These slots as bytes that can be stored: their rows as the pool keeps them, with the rows' shapes, types and code,
    /// and a checksum. The bytes do not depend on the pool's size, layout or pages, and later releases will read them.
    ///
    /// It first waits for `stream`, so it sees the saves that are queued there. Wait yourself for those of other streams:
    /// a slot that is written meanwhile is exported as a mix of rows, under a checksum that holds.
    pub fn export_slots<'a>(&self, host_indices: impl Into<Indices<'a>>, stream: &Stream) -> Result<Vec<u8>> {
        let export = self.begin_export(host_indices, stream)?;
        let mut data = vectors::with_capacity(export.bytes())?;
        export.write(&mut data.spare_capacity_mut()[..export.bytes()])?;
        // SAFETY: they have all been written.
        unsafe { data.set_len(export.bytes()) };
        Ok(data)
    }

    /// [`Self::export_slots`], for a binding that has memory of its own for the bytes.
    #[doc(hidden)]
    pub fn begin_export<'a>(&self, host_indices: impl Into<Indices<'a>>, stream: &Stream) -> Result<Export<'_>> {
        self.select(&host_indices.into(), stream)?.measure()
    }

    /// Puts exported slots into as many slots of this pool, which has the same rows and code as the one that they came
    /// from. Bytes that are damaged, cut short or of another format are refused, and nothing is written. So is a
    /// slot that comes twice.
    ///
    /// It first waits for `stream`, so loads that are queued there get the old rows. Wait yourself for other streams'
    /// transfers of these slots. When it returns, a load on any stream gets the new rows.
    pub fn import_slots<'a>(&self, host_indices: impl Into<Indices<'a>>, data: &[u8], stream: &Stream) -> Result<()> {
        let selection = self.select(&host_indices.into(), stream)?;
        let mut sorted = vectors::collect(selection.slots.iter().copied())?;
        sorted.sort_unstable();
        match sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(Error::invalid(LIST, format!("it has slot {} twice", pair[0]))),
            None => selection
                .import(data, |bytes| self.reserve().map(|reserve| reserve.admit(bytes, || Ok(bytes))).transpose()),
        }
    }

    /// Returns once the CPU may read and write the slots.
    fn select(&self, indices: &Indices<'_>, stream: &Stream) -> Result<Selection<'_>> {
        let Contents { text, spans, slot_bytes, memory } = &self.contents;
        Indices::check_len(LIST, indices.len())?;
        for buffer in memory {
            buffer.address_on(Device::cpu()).map_err(|cause| Error::invalid("host_layers", cause))?;
        }
        if !self.device().is_cpu() && stream.device() != self.device() {
            return Err(TransferError::StreamElsewhere { stream: stream.device(), rows: self.device() }.into());
        }
        if stream.is_capturing()? {
            return Err(TransferError::StreamCapturing.into());
        }
        if indices.is_reachable_by_gpu() || memory.iter().any(|buffer| buffer.kind() != MemoryKind::Host) {
            interrupt::synchronize(stream)?;
        }
        // A save that skipped a row has left an older one in its slot.
        self.watchlist.check()?;
        self.reserve().map_or(Ok(()), Reserve::catch_up)?;
        if let Some(buffer) = memory.iter().find(|buffer| buffer.coherence() == Coherence::NonCoherent) {
            before_host_reads(stream, buffer)?;
        }
        Ok(Selection { text, spans, slots: indices.read(LIST, self.slots as u64, stream)?, slot_bytes: *slot_bytes })
    }
}
