//! Bad values in the input, as every device reports them.

use longshore_runtime::{Error, Result};

/// The length of a status: the number of unique ids, then a fault's kind, place, value and limit,
/// and a word for Longshore's own use. `Status` in `unique.cuh` is the same.
pub const STATUS_WORDS: usize = 6;

/// In order of precedence, except that among bad ids the first in the batch counts. `Fault` in
/// `unique.cuh` has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    BadBase = 1,
    BadGroup,
    BadFirstOffset,
    BadLastOffset,
    FallingOffset,
    GroupWithoutSamples,
    NegativeId,
    IdPastTable,
    KeyOverflow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fault {
    pub kind: Kind,
    /// The feature of an id or of a group, or else the entry at fault.
    pub place: usize,
    pub value: i64,
    /// The largest valid id, the value that was expected, or the entry before.
    pub limit: i64,
}

impl Fault {
    pub fn status(self) -> [i64; STATUS_WORDS] {
        [0, self.kind as i64, self.place as i64, self.value, self.limit, 0]
    }
}

/// The number of unique ids in a status, or the error that it holds.
pub fn read_status(status: &[i64]) -> Result<usize> {
    use Kind::*;
    let unknown = || Error::invalid("status", "it was not written by this operator");
    let &[unique, kind, place, value, limit, _] = status else { return Err(unknown()) };
    if kind == 0 {
        return usize::try_from(unique).map_err(|_| unknown());
    }
    let kinds = [
        BadBase,
        BadGroup,
        BadFirstOffset,
        BadLastOffset,
        FallingOffset,
        GroupWithoutSamples,
        NegativeId,
        IdPastTable,
        KeyOverflow,
    ];
    let kind = kinds.into_iter().find(|&known| known as i64 == kind).ok_or_else(unknown)?;
    Err(Fault { kind, place: place as usize, value, limit }.into())
}

impl From<Fault> for Error {
    fn from(Fault { kind, place, value, limit }: Fault) -> Self {
        let bad_id = |cause: String| Self::OutOfRange(format!("indices: feature {place} has id {value}, {cause}"));
        match kind {
            Kind::BadBase => Self::invalid(
                "hash_size_cumsum",
                format!("entry {place} is {value}, below {limit}; it must not be negative, or fall"),
            ),
            Kind::BadGroup => Self::invalid(
                "hash_size_offsets",
                format!("entry {place} is {value}; groups must run in order from 0 to the {limit} features"),
            ),
            Kind::BadFirstOffset => Self::invalid("offsets", format!("it starts at {value}, not at 0")),
            Kind::BadLastOffset => Self::invalid("offsets", format!("it ends at {value}, but there are {limit} ids")),
            Kind::FallingOffset => {
                Self::invalid("offsets", format!("it falls from {limit} to {value} at entry {place}"))
            }
            Kind::GroupWithoutSamples => Self::invalid(
                "batch_sizes",
                format!(
                    "the table of feature {place} has ids, but that feature's group has no samples to deal them to"
                ),
            ),
            Kind::NegativeId => bad_id(format!("which is negative; its ids run from 0 to {limit}")),
            Kind::IdPastTable => bad_id(format!("but its table has {} rows", i128::from(limit) + 1)),
            Kind::KeyOverflow => {
                bad_id(format!("whose key overflows the index type; the largest that fits is {limit}"))
            }
        }
    }
}
