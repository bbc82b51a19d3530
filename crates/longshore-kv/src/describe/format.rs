//! A pool's format: all that decides what a byte of it means.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use longshore_runtime::{Error, Result};

use super::Rows;
use super::rows::RowType;

/// Raised whenever a pool of some format would put a byte elsewhere, or the text of a format changes.
const VERSION: u32 = 1;

/// The order of a pool's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// A slot's rows of all layers lie together.
    #[default]
    PageFirst,
    /// Each buffer of each layer lies by itself, as on the GPU.
    LayerFirst,
    /// Page, then layer, then slot, so that some layers of a page are one long run. The copy engine can then
    /// carry a load layer by layer, which spares a running model most.
    ///
    /// Where a page is one slot, the layers are cut into eight bands instead, each of which is `PageFirst` by
    /// itself. Slots that follow each other are then one run in each band.
    PageMajor,
}

impl Layout {
    const ALL: [Self; 3] = [Self::PageFirst, Self::LayerFirst, Self::PageMajor];

    fn name(self) -> &'static str {
        match self {
            Self::PageFirst => "page_first",
            Self::LayerFirst => "layer_first",
            Self::PageMajor => "page_major",
        }
    }
}

/// Reads `page_first`, `layer_first` or `page_major`.
impl FromStr for Layout {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = || {
            let [first, second, third] = Self::ALL.map(Self::name);
            Error::invalid("layout", format!("expected {first:?}, {second:?} or {third:?}, found {text:?}"))
        };
        Self::ALL.into_iter().find(|layout| layout.name() == text).ok_or_else(unknown)
    }
}

/// The bands of [`Layout::PageMajor`].
pub(crate) const BANDS: u64 = 8;

/// Cuts layers into `parts` of about equal bytes, or into fewer. The first has no more than its share, unless it
/// is one layer, and a cut into half as many parts is made of whole parts of this one.
pub(crate) fn even_parts(layer_bytes: &[u64], parts: u64) -> Vec<Range<usize>> {
    let total = layer_bytes.iter().map(|&bytes| u128::from(bytes)).sum::<u128>().max(1);
    let (mut ranges, mut so_far, mut last) = (Vec::<Range<usize>>::new(), 0, 0);
    for (layer, &bytes) in layer_bytes.iter().enumerate() {
        so_far += u128::from(bytes);
        let part = (so_far * u128::from(parts)).div_ceil(total).max(1);
        match ranges.last_mut().filter(|_| part == last) {
            Some(range) => range.end += 1,
            None => ranges.push(layer..layer + 1),
        }
        last = part;
    }
    ranges
}

/// How a pool keeps a buffer's rows. Each has a folder in `codec/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    Plain,
    /// bf16 in 12 bits a value: format 1 of `docs/packing.md`.
    Packed,
}

/// One buffer's rows in a pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RowFormat {
    pub bytes: usize,
    pub code: Code,
    row_type: Option<RowType>,
}

/// Two pools of one format keep the same bytes in the same places. Its text is one line, which names
/// every field and stays the same from release to release, so that it can be stored and compared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    pub slots: usize,
    pub layout: Layout,
    /// 1 unless the layout has pages.
    pub page_slots: usize,
    pub layers: Vec<Vec<RowFormat>>,
    /// The caller's own words for what the rows hold.
    pub contents: String,
}

impl Format {
    pub fn describe(layers: &[impl AsRef<[Rows]>], code_of: impl Fn(&Rows) -> Code) -> Vec<Vec<RowFormat>> {
        let describe =
            |rows: &Rows| RowFormat { bytes: rows.row_bytes(), code: code_of(rows), row_type: rows.row_type.clone() };
        layers.iter().map(|layer| layer.as_ref().iter().map(describe).collect()).collect()
    }

    pub fn buffers(&self) -> impl Iterator<Item = &RowFormat> {
        self.layers.iter().flatten()
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pool format {VERSION}, {} slots, {}", self.slots, self.layout.name())?;
        if self.page_slots > 1 {
            write!(f, " in pages of {}", self.page_slots)?;
        }
        for run in self.layers.chunk_by(PartialEq::eq) {
            let buffers: Vec<_> = run[0].iter().map(RowFormat::to_string).collect();
            write!(f, ", {} layers of ({})", run.len(), buffers.join(", "))?;
        }
        if self.contents.is_empty() { Ok(()) } else { write!(f, ", holding {}", self.contents.escape_default()) }
    }
}

impl fmt::Display for RowFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.bytes)?;
        if let Some(RowType { dtype, shape }) = &self.row_type {
            let shape: Vec<_> = shape.iter().map(usize::to_string).collect();
            write!(f, " of {}[{}]", dtype.escape_default(), shape.join(", "))?;
        }
        match self.code {
            Code::Plain => Ok(()),
            Code::Packed => write!(f, " packed in format 1"),
        }
    }
}

#[cfg(test)]
mod tests {
    use longshore_runtime::Device;

    use super::*;

    /// If this changes, so must `VERSION`.
    #[test]
    fn the_text_of_a_format_is_fixed() {
        let rows = |bytes| Rows::dense(Device::cpu().allocate(bytes).unwrap(), bytes).unwrap();
        let attention = vec![rows(2048).holding("bfloat16", &[8, 128]), rows(4)];
        let layers = [attention.clone(), attention, vec![rows(132).holding_bf16()]];
        let layers = Format::describe(&layers, |rows| if rows.row_bytes() > 999 { Code::Packed } else { Code::Plain });
        assert_eq!(
            Format { slots: 9, layout: Layout::PageMajor, page_slots: 4, layers, contents: "a\nb".into() }.to_string(),
            "pool format 1, 9 slots, page_major in pages of 4, \
             2 layers of (2048 bytes of bfloat16[8, 128] packed in format 1, 4 bytes), 1 layers of (132 bytes), holding a\\nb"
        );
    }

    #[test]
    fn parts_are_even_and_nest() {
        assert_eq!(even_parts(&[5; 36], 8), [0..4, 4..9, 9..13, 13..18, 18..22, 22..27, 27..31, 31..36]);
        assert_eq!(even_parts(&[5; 36], 2), [0..18, 18..36]);
        assert_eq!(even_parts(&[0, 1, 100, 0, 1], 8), [0..2, 2..5]);
    }
}
