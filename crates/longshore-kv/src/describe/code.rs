//! The names of the ways in which a pool can keep rows. Each way has a folder in `codec/`.

use std::fmt;
use std::str::FromStr;

use longshore_runtime::{Error, Result};

use super::Float;

/// A code that lets a pool hold more slots in the same memory. It prints as `exact`, `lossy8`, `lossy5` or `lossy4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Codec {
    /// Loses nothing: 11.4 bits a value, for bf16 alone. Values that are unlike a model's take more.
    Exact,
    /// **Loses precision**: 8.25 bits a value, with an error of about 0.6%.
    Lossy8,
    /// **Loses precision**: 5.25 bits a value, with an error of about 5%.
    Lossy5,
    /// **Loses precision**: 4.25 bits a value, with an error of about 9%.
    Lossy4,
}

impl Codec {
    const ALL: [Self; 4] = [Self::Exact, Self::Lossy8, Self::Lossy5, Self::Lossy4];

    /// Of a value, without its tile's scale. `None` unless it is lossy.
    pub(crate) fn bits(self) -> Option<usize> {
        match self {
            Self::Exact => None,
            Self::Lossy8 => Some(8),
            Self::Lossy5 => Some(5),
            Self::Lossy4 => Some(4),
        }
    }

    /// Each of them, for `longshore check`.
    #[doc(hidden)]
    pub fn all() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter()
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.bits().map_or("exact".into(), |bits| format!("lossy{bits}")))
    }
}

/// Reads what it prints.
impl FromStr for Codec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = || {
            let names = Self::ALL.map(|codec| format!("\"{codec}\"")).join(", ");
            Error::invalid("codec", format!("expected one of {names}, found {text:?}"))
        };
        Self::ALL.into_iter().find(|codec| codec.to_string() == text).ok_or_else(unknown)
    }
}

/// How a pool keeps some of a row's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Code {
    Plain,
    /// bf16 in 12 bits a value: format 1 of `docs/packing.md`.
    Packed,
    /// Each is format 1 of `docs/codes.md`.
    Exact(Cell),
    Lossy(Tiling),
}

/// The exact code, for one size of cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cell {
    /// The tiles of 64 values that share their spare bits.
    pub tiles: usize,
}

impl Cell {
    /// As many as the narrowest wave can code.
    pub const MOST_TILES: usize = 16;
}

/// A lossy code, for one type and one size of tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    pub bits: usize,
    pub float: Float,
    /// The values that are mixed, and share a scale: 16, 32 or 64.
    pub values: usize,
}

/// The bytes of a row that are kept in one code. The row is `repeats` equal parts, and each has `len` of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    /// In each part.
    pub start: usize,
    pub len: usize,
    pub repeats: usize,
    pub code: Code,
}

impl Span {
    pub fn whole(row_bytes: usize, code: Code) -> Self {
        Self { start: 0, len: row_bytes, repeats: 1, code }
    }

    /// In a row.
    pub fn bytes(&self) -> usize {
        self.len * self.repeats
    }
}
