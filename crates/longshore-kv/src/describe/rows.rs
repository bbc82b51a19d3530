//! Where rows lie.

use std::hash::Hash;

use longshore_runtime::{Buffer, Error, Result};

use super::{Field, Float, Span};

/// `count` things, `stride` bytes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Axis {
    pub count: usize,
    pub stride: isize,
}

/// Where each slot's row lies in a buffer. Strides are in bytes, and may be negative.
///
/// ```
/// # use longshore_kv::RowLayout;
/// // 1,024 slots of 8 heads of 256 bytes, stored as (page of 16 slots, head, slot in page, bytes).
/// RowLayout::new(1024, 8 * 256).slot_stride(256).segments(8, 16 * 256).pages(16, 8 * 16 * 256);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowLayout {
    pub(crate) offset: usize,
    pub(crate) slots: Axis,
    pub(crate) row_bytes: usize,
    /// The slots of a page, and the stride from page to page.
    pub(crate) page: Option<Axis>,
    /// Outermost first.
    pub(crate) segments: Vec<Axis>,
}

impl RowLayout {
    /// `slots` rows of `row_bytes`, one after the other from the buffer's start.
    pub fn new(slots: usize, row_bytes: usize) -> Self {
        let slots = Axis { count: slots, stride: row_bytes as isize };
        Self { offset: 0, slots, row_bytes, page: None, segments: Vec::new() }
    }

    /// Slot 0 starts `offset` bytes into the buffer.
    pub fn offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// A slot starts `stride` bytes after the one before it; with pages, within its page.
    pub fn slot_stride(mut self, stride: isize) -> Self {
        self.slots.stride = stride;
        self
    }

    /// Slots come in pages of `page_slots`, and a page starts `stride` bytes after the one before it.
    pub fn pages(self, page_slots: usize, stride: isize) -> Self {
        Self { page: Some(Axis { count: page_slots, stride }), ..self }
    }

    /// Cuts the row into `count` equal segments, such as heads, that start `stride` bytes apart.
    /// Calling it again cuts each segment in the same way.
    pub fn segments(mut self, count: usize, stride: isize) -> Self {
        self.segments.push(Axis { count, stride });
        self
    }

    /// The bytes of one innermost segment, if the segments divide the row.
    fn segment_bytes(&self) -> Option<usize> {
        let divide = |bytes: usize, axis: &Axis| (bytes.checked_rem(axis.count)? == 0).then(|| bytes / axis.count);
        self.segments.iter().try_fold(self.row_bytes, divide)
    }

    /// A row's axes from its bytes outward, merged wherever one continues the other.
    pub(crate) fn axes(&self) -> Option<Vec<Axis>> {
        let mut axes = vec![Axis { count: self.segment_bytes()?, stride: 1 }];
        for &outer in self.segments.iter().rev().filter(|axis| axis.count > 1) {
            match axes.last_mut() {
                Some(inner) if inner.stride.checked_mul(inner.count as isize) == Some(outer.stride) => {
                    inner.count *= outer.count
                }
                _ => axes.push(outer),
            }
        }
        Some(axes)
    }

    /// Whether two of its bytes are at one address, because of a stride of 0.
    pub(crate) fn is_broadcast(&self) -> bool {
        let mut axes = self.segments.iter().chain([&self.slots]);
        self.row_bytes > 0 && self.slots.count > 0 && axes.any(|axis| axis.stride == 0 && axis.count > 1)
    }

    /// The lowest and one past the highest byte of any row, from the buffer's start.
    fn extent(&self, segment_bytes: usize) -> Option<(i128, i128)> {
        let last = self.slots.count - 1;
        let page = self.page.unwrap_or(Axis { count: self.slots.count, stride: 0 });
        let start = |slot: usize| {
            ((slot / page.count) as i128 * page.stride as i128)
                .saturating_add((slot % page.count) as i128 * self.slots.stride as i128)
        };
        // The extremes are at the ends of the first page, the last whole page, or the last page.
        let last_page = last - last % page.count;
        let corners =
            [0, page.count - 1, last_page.saturating_sub(page.count), last_page.saturating_sub(1), last_page, last];
        let starts = corners.map(|slot| start(slot.min(last)));
        let mut low = starts.into_iter().min()?.checked_add(self.offset as i128)?;
        let mut high = starts.into_iter().max()?.checked_add(self.offset as i128 + segment_bytes as i128)?;
        for axis in &self.segments {
            let reach = (axis.count - 1) as i128 * axis.stride as i128;
            (low, high) = (low.checked_add(reach.min(0))?, high.checked_add(reach.max(0))?);
        }
        Some((low, high))
    }
}

/// What an array library calls a row: `bfloat16`, `[8, 128]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct RowType {
    pub dtype: String,
    pub shape: Vec<usize>,
}

/// A buffer seen as rows, all of which are known to lie within it.
#[derive(Clone, Debug)]
pub struct Rows {
    pub(crate) buffer: Buffer,
    pub(crate) layout: RowLayout,
    pub(crate) is_bf16: bool,
    pub(super) row_type: Option<RowType>,
    fields: Option<Vec<Field>>,
}

impl Rows {
    /// The rows that `layout` describes, or an error if any lies outside `buffer`.
    pub fn new(buffer: Buffer, layout: RowLayout) -> Result<Self> {
        let refuse = |cause: String| Err(Error::invalid("layout", cause));
        if layout.page.is_some_and(|page| page.count == 0) {
            return refuse("a page has no slots".into());
        }
        if isize::try_from(layout.slots.count.max(layout.row_bytes)).is_err() {
            return refuse("its sizes do not fit in 63 bits".into());
        }
        let Some(segment_bytes) = layout.segment_bytes() else {
            return refuse(format!("its segments do not divide a row of {} bytes", layout.row_bytes));
        };
        if layout.slots.count > 0 && layout.row_bytes > 0 {
            let (low, high) = layout.extent(segment_bytes).unwrap_or((i128::MIN, i128::MAX));
            if low < 0 || high > buffer.len() as i128 {
                return refuse(format!("its rows span bytes {low} to {high} of a buffer of {}", buffer.len()));
            }
        }
        Ok(Self { buffer, layout, is_bf16: false, row_type: None, fields: None })
    }

    /// All of `buffer`, as rows of `row_bytes` one after the other.
    pub fn dense(buffer: Buffer, row_bytes: usize) -> Result<Self> {
        if buffer.len().checked_rem(row_bytes) != Some(0) {
            return Err(Error::invalid(
                "row_bytes",
                format!("{row_bytes} does not divide a buffer of {}", buffer.len()),
            ));
        }
        let layout = RowLayout::new(buffer.len() / row_bytes, row_bytes);
        Self::new(buffer, layout)
    }

    /// Says that the rows hold bf16, which a packed pool then packs. It is never wrong to say so.
    pub fn holding_bf16(self) -> Self {
        Self { is_bf16: true, ..self }
    }

    /// Says what a row holds, as torch and numpy name it: `holding("bfloat16", &[8, 128])`. Processes that
    /// share a pool must agree on it, and Python always says it. `bfloat16` implies [`Self::holding_bf16`].
    pub fn holding(self, dtype: &str, shape: &[usize]) -> Self {
        let row_type = Some(RowType { dtype: dtype.into(), shape: shape.into() });
        Self { is_bf16: dtype == "bfloat16", row_type, ..self }
    }

    /// Says which bytes a [`Codec`](super::Codec) may change, and as what type: `"512 float8_e4m3fn, 16 bytes, 64 bfloat16"`.
    ///
    /// The fields repeat to the row's end. Each is coded by itself, so give each head, or at least each token, its
    /// own. `bytes` stay as they are, and that word alone says so of the whole row. Without this, the fields are
    /// the last axis of what the rows are [`Self::holding`].
    pub fn made_of(self, fields: &str) -> Result<Self> {
        Ok(Self { fields: Some(Field::parse_all(fields, self.row_bytes())?), ..self })
    }

    /// The fields that repeat to make up a row, or why they are not known.
    pub(crate) fn fields(&self) -> Result<Vec<Field>, String> {
        let (float, values) = match (&self.fields, &self.row_type) {
            _ if self.row_bytes() == 0 => return Ok(Vec::new()),
            (Some(fields), _) => return Ok(fields.clone()),
            (None, Some(RowType { dtype, shape })) => {
                (Float::named(dtype).ok_or_else(|| format!("holds {dtype}"))?, shape.last().copied().unwrap_or(1))
            }
            (None, None) if self.is_bf16 => (Float::BFLOAT16, self.row_bytes() / 2),
            (None, None) => return Err("is not said to hold values of any type".into()),
        };
        match values.saturating_mul(float.bytes) {
            bytes if self.row_bytes().is_multiple_of(bytes) => Ok(vec![Field { bytes, float: Some(float) }]),
            _ => Err(format!("has rows of {} bytes, which are no heads of {values} {}", self.row_bytes(), float.name)),
        }
    }

    /// Only that span of each row. `None` if the row has a gap within one of the parts that repeat.
    pub(crate) fn span(&self, span: &Span) -> Option<Self> {
        if span.bytes() == self.row_bytes() {
            return Some(self.clone());
        }
        let (mut segments, period) = (self.layout.axes()?, self.row_bytes() / span.repeats);
        let run = segments.first_mut().filter(|run| run.count.is_multiple_of(period))?;
        *run = Axis { count: run.count / period, stride: period as isize };
        segments.reverse();
        let (offset, row_bytes) = (self.layout.offset + span.start, span.bytes());
        Some(Self { layout: RowLayout { offset, row_bytes, segments, ..self.layout }, ..self.none_of(0) })
    }

    /// Equal for two views of the same bytes in the same order. `None` if there are no bytes.
    pub(crate) fn identity(&self) -> Option<impl Eq + Hash + use<>> {
        let RowLayout { offset, slots, row_bytes, page, .. } = self.layout;
        (slots.count > 0 && row_bytes > 0)
            .then(|| (self.buffer.address() + offset as u64, slots, page, self.layout.axes()))
    }

    /// No rows of `row_bytes`, in the same buffer.
    pub(crate) fn none_of(&self, row_bytes: usize) -> Self {
        Self {
            buffer: self.buffer.clone(),
            layout: RowLayout::new(0, row_bytes),
            is_bf16: false,
            row_type: None,
            fields: None,
        }
    }

    pub(crate) fn dtype(&self) -> Option<&str> {
        self.row_type.as_ref().map(|row_type| &*row_type.dtype)
    }

    /// The memory that the rows lie in.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// How many rows there are.
    pub fn slots(&self) -> usize {
        self.layout.slots.count
    }

    /// The bytes of one row.
    pub fn row_bytes(&self) -> usize {
        self.layout.row_bytes
    }

    /// Where slot 0 starts in the buffer.
    pub fn offset(&self) -> usize {
        self.layout.offset
    }

    /// The bytes from one slot to the next; with pages, within a page.
    pub fn slot_stride(&self) -> isize {
        self.layout.slots.stride
    }

    /// If slots come in pages: the slots of one, and the bytes from one to the next.
    pub fn pages(&self) -> Option<(usize, isize)> {
        self.layout.page.map(|page| (page.count, page.stride))
    }
}
