//! A pool's format: all that decides what a byte of it means.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use longshore_runtime::{Error, Result};

use super::rows::RowType;
use super::{Cell, Code, Codec, Rows, Span, Tiling};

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

/// One buffer's rows in a pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RowFormat {
    pub bytes: usize,
    /// They cover the row. Only a codec makes more than one.
    pub spans: Vec<Span>,
    row_type: Option<RowType>,
}

/// Two pools of one format keep the same bytes in the same places. Its text is one line, which names
/// every field and stays the same from release to release, so that it can be stored and compared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    pub slots: usize,
    pub layout: Layout,
    /// With one, the pool has a layout of its own.
    pub codec: Option<Codec>,
    /// 1 unless the layout has pages.
    pub page_slots: usize,
    pub layers: Vec<Vec<RowFormat>>,
    /// The caller's own words for what the rows hold.
    pub contents: String,
}

impl Format {
    pub fn describe(layers: &[impl AsRef<[Rows]>], spans_of: impl Fn(&Rows) -> Vec<Span>) -> Vec<Vec<RowFormat>> {
        let describe =
            |rows: &Rows| RowFormat { bytes: rows.row_bytes(), spans: spans_of(rows), row_type: rows.row_type.clone() };
        layers.iter().map(|layer| layer.as_ref().iter().map(describe).collect()).collect()
    }

    pub fn buffers(&self) -> impl Iterator<Item = &RowFormat> {
        self.layers.iter().flatten()
    }

    pub fn spans(&self) -> impl Iterator<Item = &Span> {
        self.buffers().flat_map(|rows| &rows.spans)
    }

    /// What a slot holds, wherever it lies. Exported slots are stored with this text, so it must never change.
    pub fn text_of_a_slot(&self) -> String {
        self.codec.map_or("no codec".into(), |codec| format!("{codec} in format 1")) + &self.text_of_rows()
    }

    fn text_of_rows(&self) -> String {
        let describe = |run: &[Vec<RowFormat>]| {
            let buffers: Vec<_> = run[0].iter().map(RowFormat::to_string).collect();
            format!(", {} layers of ({})", run.len(), buffers.join(", "))
        };
        let contents = (!self.contents.is_empty()).then(|| format!(", holding {}", self.contents.escape_default()));
        self.layers.chunk_by(PartialEq::eq).map(describe).chain(contents).collect()
    }

    /// The layers of each band.
    pub fn bands(&self) -> impl Iterator<Item = &[Vec<RowFormat>]> {
        let bytes = |layer: &Vec<RowFormat>| layer.iter().map(|rows| rows.bytes as u64).fold(0, u64::saturating_add);
        even_parts(&Vec::from_iter(self.layers.iter().map(bytes)), BANDS).into_iter().map(|band| &self.layers[band])
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layout = self.codec.map_or(self.layout.name().into(), |codec| format!("{codec} in format 1"));
        write!(f, "pool format {VERSION}, {} slots, {layout}", self.slots)?;
        if self.page_slots > 1 {
            write!(f, " in pages of {}", self.page_slots)?;
        }
        f.write_str(&self.text_of_rows())
    }
}

impl fmt::Display for RowFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.bytes)?;
        if let Some(RowType { dtype, shape }) = &self.row_type {
            let shape: Vec<_> = shape.iter().map(usize::to_string).collect();
            write!(f, " of {}[{}]", dtype.escape_default(), shape.join(", "))?;
        }
        let span = |span: &Span| match span.code {
            Code::Lossy(Tiling { float, values, .. }) => {
                format!("{} {} in tiles of {values}", span.len / float.bytes, float.name)
            }
            Code::Exact(Cell { tiles }) => format!("{} bfloat16 in cells of {tiles} tiles", span.len / 2),
            _ => format!("{} bytes", span.len),
        };
        match self.spans[..] {
            [Span { code: Code::Plain, .. }] => Ok(()),
            [Span { code: Code::Packed, .. }] => write!(f, " packed in format 1"),
            _ => write!(f, " coded as {}", Vec::from_iter(self.spans.iter().map(span)).join(" and ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use longshore_runtime::Device;

    use super::*;
    use crate::describe::Float;

    /// If this changes, so must `VERSION`.
    #[test]
    fn the_text_of_a_format_is_fixed() {
        let rows = |bytes| Rows::dense(Device::cpu().allocate(bytes).unwrap(), bytes).unwrap();
        let attention = vec![rows(2048).holding("bfloat16", &[8, 128]), rows(4)];
        let layers = [attention.clone(), attention, vec![rows(132).holding_bf16()]];
        let code = |bytes| if bytes > 999 { Code::Packed } else { Code::Plain };
        let layers = Format::describe(&layers, |rows| vec![Span::whole(rows.row_bytes(), code(rows.row_bytes()))]);
        let format =
            Format { slots: 9, layout: Layout::PageMajor, codec: None, page_slots: 4, layers, contents: "a\nb".into() };
        assert_eq!(
            format.to_string(),
            "pool format 1, 9 slots, page_major in pages of 4, \
             2 layers of (2048 bytes of bfloat16[8, 128] packed in format 1, 4 bytes), 1 layers of (132 bytes), holding a\\nb"
        );

        let code = Code::Lossy(Tiling { bits: 4, float: Float::BFLOAT16, values: 64 });
        let spans =
            [(0, 256, code), (256, 16, Code::Plain)].map(|(start, len, code)| Span { start, len, repeats: 2, code });
        let layers = Format::describe(&[[rows(544)]], |_| spans.into());
        assert_eq!(
            Format { codec: Some(Codec::Lossy4), layers, contents: String::new(), ..format }.to_string(),
            "pool format 1, 9 slots, lossy4 in format 1 in pages of 4, \
             1 layers of (544 bytes coded as 128 bfloat16 in tiles of 64 and 16 bytes)"
        );
    }

    #[test]
    fn parts_are_even_and_nest() {
        assert_eq!(even_parts(&[5; 36], 8), [0..4, 4..9, 9..13, 13..18, 18..22, 22..27, 27..31, 31..36]);
        assert_eq!(even_parts(&[5; 36], 2), [0..18, 18..36]);
        assert_eq!(even_parts(&[0, 1, 100, 0, 1], 8), [0..2, 2..5]);
    }
}
