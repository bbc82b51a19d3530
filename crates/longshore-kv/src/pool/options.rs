//! How a pool is made, and where its memory comes from.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use longshore_runtime::internal::{ONE_PIECE, Shared, check_fits, registered};
use longshore_runtime::{Buffer, Device, Error, Result};

use super::pages::{Pages, check_has_no_overflow};
use crate::codec::{self, Annex, ReserveSize};
use crate::describe::{Code, Codec, Format, Layout, Rows, Span};
use crate::plan::Carrier;

type Progress = Arc<dyn Fn(usize, usize) + Send + Sync>;

/// How a [`HostPool`](super::HostPool) is made.
#[derive(Clone)]
pub struct PoolOptions {
    pub(super) slots: usize,
    pub(super) page_slots: usize,
    pub(super) host_layers: Option<Vec<Vec<Rows>>>,
    pub(super) pages: Option<Pages>,
    layout: Layout,
    pub(super) block_quota: Option<u32>,
    pub(super) carrier: Option<Carrier>,
    pub(super) is_packed: bool,
    pub(super) codec: Option<Codec>,
    progress: Option<Progress>,
    pub(super) warn: fn(&str),
    piece_bytes: usize,
    pub(super) name: Option<String>,
    contents: String,
}

impl PoolOptions {
    /// A page-first pool of `slots` slots.
    pub fn new(slots: usize) -> Self {
        Self {
            slots,
            page_slots: 1,
            host_layers: None,
            pages: None,
            layout: Layout::default(),
            block_quota: None,
            carrier: None,
            is_packed: false,
            codec: None,
            progress: None,
            warn: |message| tracing::warn!("{message}"),
            piece_bytes: ONE_PIECE,
            name: None,
            contents: String::new(),
        }
    }

    /// A pool in memory that the caller has laid out, and pinned if the cache is on a GPU. `host_layers` has the
    /// cache's shape, and no byte between its rows is ever written. It has no layout, code or name of ours.
    ///
    /// Rows that lie side by side travel in one copy only if they are rows of the same [`Rows::buffer`].
    pub fn over(host_layers: Vec<Vec<Rows>>) -> Self {
        Self { host_layers: Some(host_layers), ..Self::new(0) }
    }

    /// Slots usually come in aligned runs of this many, which [`Layout::PageMajor`] keeps together. Any
    /// indices are valid.
    pub fn page_slots(self, page_slots: usize) -> Self {
        Self { page_slots, ..self }
    }

    /// The order of the pool's bytes.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// No kernel of a transfer uses more than this many blocks. The default is `LONGSHORE_BLOCK_QUOTA`. With
    /// neither, a kernel that crosses the link uses 4 on NVIDIA and 32 on AMD, and the others any number.
    pub fn block_quota(self, blocks: u32) -> Self {
        Self { block_quota: Some(blocks), ..self }
    }

    /// Uses [`Carrier::Kernel`] or [`Carrier::CopyEngine`] wherever it can be used, even where the other is
    /// faster. The default is `LONGSHORE_CARRIER`. [`Transfer::carrier`](crate::Transfer::carrier) tells what a transfer took.
    pub fn carrier(self, carrier: Carrier) -> Self {
        Self { carrier: Some(carrier), ..self }
    }

    /// Keeps rows that are [`Rows::holding_bf16`](crate::Rows::holding_bf16) in 12 bits a value, without
    /// loss, so that they cross the link faster. Other rows, and those that are not aligned multiples of
    /// 128 bytes, stay plain, and a warning says why.
    pub fn packed(self, packed: bool) -> Self {
        Self { is_packed: packed, ..self }
    }

    /// Keeps rows of bf16, fp16 or fp8 in fewer bits, so that more slots fit in the same memory and cross the link
    /// faster. **Each but [`Codec::Exact`] loses precision.** [`Rows::made_of`] says which bytes may be coded. Rows that
    /// the codec cannot take stay plain, and a warning says why.
    ///
    /// With [`Codec::Exact`], values that do not shrink overflow into a reserve, which grows if it must. A save of more
    /// than about a fiftieth of the pool waits for its stream, to find what it needs.
    ///
    /// Whatever the layout, each page is then one run of bytes, with all that its slots hold.
    pub fn codec(self, codec: Codec) -> Self {
        Self { codec: Some(codec), ..self }
    }

    /// Shares the pool's memory with this user's other processes, such as tensor-parallel ranks that
    /// hold the same MLA cache. The first to give this name creates it, and later ones attach, each
    /// for its own GPU. One whose slots, layout or rows differ is refused. The memory is freed when
    /// the last has gone, even by SIGKILL.
    ///
    /// A process may load what another has saved once that [`Transfer`](crate::Transfer) is done. Telling it so is up
    /// to the callers.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Keeps the pool in the caller's `memory`, which is pinned if the cache is on a GPU, as pages that start `stride`
    /// bytes apart. Whatever the layout, each has its [`PageFormat`](super::PageFormat), so it can be stored as it
    /// lies. The slots start as what the memory holds, and no byte between the pages is ever written.
    pub fn pages(self, memory: Buffer, stride: usize) -> Self {
        Self { pages: Some(Pages { memory, stride }), ..self }
    }

    /// What the rows hold, in any words, such as a model's name. Processes that share a pool must give the same text.
    pub fn contents(self, contents: impl Into<String>) -> Self {
        Self { contents: contents.into(), ..self }
    }

    /// Hears the bytes pinned so far and the bytes in all while the pool is made.
    pub fn on_progress(self, progress: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(progress)), ..self }
    }

    /// Lets a binding warn in its own way.
    #[doc(hidden)]
    pub fn on_warning(self, warn: fn(&str)) -> Self {
        Self { warn, ..self }
    }

    /// Lets a test cross registrations without gigabytes.
    #[doc(hidden)]
    pub fn piece_bytes(self, piece_bytes: usize) -> Self {
        Self { piece_bytes, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let ours = [
            ("layout", self.layout != Layout::default()),
            ("packed", self.is_packed),
            ("codec", self.codec.is_some()),
            ("name", self.name.is_some()),
            ("pages", self.pages.is_some()),
        ];
        if let Some((option, _)) = ours.into_iter().find(|&(_, is_set)| is_set && self.host_layers.is_some()) {
            return Err(Error::invalid(option, "a pool over the caller's memory cannot have it"));
        }
        if self.is_packed && self.codec.is_some() {
            return Err(Error::invalid("codec", "a packed pool cannot have one"));
        }
        if self.pages.is_some() {
            check_has_no_overflow(self)?;
            if self.name.is_some() {
                return Err(Error::invalid("name", "a pool in the caller's pages cannot have one"));
            }
        }
        if self.page_slots == 0 && self.host_layers.is_none() {
            return Err(Error::invalid("page_slots", "it must be at least 1"));
        }
        Ok(())
    }

    /// The error says why `rows` stay plain against the caller's wish.
    pub(super) fn spans(&self, rows: &Rows) -> Result<Vec<Span>, String> {
        codec::spans(self.codec, self.is_packed, rows)
    }

    pub(super) fn format(&self, layers: &[impl AsRef<[Rows]>]) -> Format {
        let spans_of =
            |rows: &Rows| self.spans(rows).unwrap_or_else(|_| vec![Span::whole(rows.row_bytes(), Code::Plain)]);
        let layout = if self.codec.is_some() || self.pages.is_some() { Layout::PageMajor } else { self.layout };
        Format {
            slots: self.slots,
            layout,
            codec: self.codec,
            page_slots: if layout == Layout::PageMajor { self.page_slots } else { 1 },
            layers: Format::describe(layers, spans_of),
            contents: self.contents.clone(),
        }
    }

    /// The pool's `bytes`, and an annex that can give it `room` more.
    pub(super) fn memory(&self, device: Device, format: &Format, bytes: usize, room: usize) -> Result<(Buffer, Annex)> {
        let progress = |ready| self.progress.iter().for_each(|progress| progress(ready, bytes));
        let Some(name) = &self.name else {
            let annex = |device, range: Range<usize>| {
                check_room_to_grow(range.len())?;
                registered(device, "reserve", range.len(), ONE_PIECE, &|_| ())
            };
            let memory = match &self.pages {
                Some(pages) => pages.memory.clone(),
                None => registered(device, "slots", bytes, self.piece_bytes, &progress)?,
            };
            return Ok((memory, Box::new(annex)));
        };
        // It is shared as the pool is, so that it outlives whichever process first needed it.
        let start = if room > 0 { bytes.next_multiple_of(ReserveSize::ALIGNMENT) } else { bytes };
        let shared = Shared::open(device, name, &format.to_string(), "slots", bytes, start - bytes + room)?;
        let memory = shared.pin(device, 0..bytes, self.piece_bytes, &progress)?;
        let annex = move |device, range: Range<usize>| {
            check_room_to_grow(range.len())?;
            shared.pin(device, start + range.start..start + range.end, ONE_PIECE, &|_| ())
        };
        Ok((memory, Box::new(annex)))
    }
}

/// A lack of room is `OutOfMemory` here, since no argument is to blame.
fn check_room_to_grow(bytes: usize) -> Result<()> {
    check_fits("the pool's reserve cannot grow", bytes).map_err(|error| Error::OutOfMemory(error.to_string()))
}

impl fmt::Debug for PoolOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolOptions")
            .field("slots", &self.slots)
            .field("layout", &self.layout)
            .field("packed", &self.is_packed)
            .field("codec", &self.codec)
            .finish_non_exhaustive()
    }
}
