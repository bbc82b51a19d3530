//! A pool's format: all that decides what a byte of it means.

use std::fmt;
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
    /// A slot's rows of all layers lie together, so a page is one run. Saves are fastest this way.
    #[default]
    PageFirst,
    /// Each buffer of each layer lies by itself, as on the GPU.
    LayerFirst,
}

impl Layout {
    const ALL: [Self; 2] = [Self::PageFirst, Self::LayerFirst];

    fn name(self) -> &'static str {
        match self {
            Self::PageFirst => "page_first",
            Self::LayerFirst => "layer_first",
        }
    }
}

/// Reads `page_first` or `layer_first`.
impl FromStr for Layout {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = || {
            let names = Self::ALL.map(|layout| format!("{:?}", layout.name()));
            Error::invalid("layout", format!("expected {}, found {text:?}", names.join(" or ")))
        };
        Self::ALL.into_iter().find(|layout| layout.name() == text).ok_or_else(unknown)
    }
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
            Format { slots: 9, layout: Layout::LayerFirst, layers, contents: "a\nb".into() }.to_string(),
            "pool format 1, 9 slots, layer_first, 2 layers of (2048 bytes of bfloat16[8, 128] packed in format 1, \
             4 bytes), 1 layers of (132 bytes), holding a\\nb"
        );
    }
}
