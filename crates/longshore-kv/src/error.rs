//! Why a transfer was refused, or failed. Each error names the argument at fault.

use longshore_runtime::{Device, Error};

/// What the caller calls a list of slots: `host_indices`, `dst_indices`.
pub(crate) type ListName = &'static str;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum TransferError {
    #[error("{dst}: its rows have {dst_bytes} bytes, but those of {src} have {src_bytes}")]
    UnequalRows { dst: String, dst_bytes: usize, src: String, src_bytes: usize },
    #[error("{dst}: it has a stride of 0, so its bytes cannot be written separately")]
    BroadcastDestination { dst: String },
    #[error("{dst}: the two sides cut a row into segments that do not nest")]
    SegmentsDoNotNest { dst: String },
    #[error("{dst}: a row is scattered over more than {most} strided runs")]
    RowTooScattered { dst: String, most: usize },

    #[error("{dst}: there are {dst_count}, but {src_count} {src}")]
    UnequalLists { dst: ListName, dst_count: usize, src: ListName, src_count: usize },
    #[error("{list}: there are {count}, but one call takes {most} at most")]
    ListTooLong { list: ListName, count: usize, most: usize },
    #[error("stream: it is on {stream}, but the rows are on {rows}")]
    StreamElsewhere { stream: Device, rows: Device },
    #[error("stream: it is capturing a graph, which a transfer cannot be part of")]
    StreamCapturing,

    #[error("{list}: there are no slots to index")]
    NoSlots { list: ListName },
    #[error("{list}[{position}] is {index}, but there are {slots} slots")]
    BadIndex { list: ListName, position: usize, index: i64, slots: u64 },
    #[error("{list} holds {index}, but there are {slots} slots; that row was skipped")]
    SkippedRow { list: ListName, index: i64, slots: u64 },
    #[error(
        "the cache's rows changed while they were saved, and outgrew the pool's reserve; save all those slots again"
    )]
    RowsChanged,
    #[error("an earlier transfer failed: {0}")]
    Earlier(Box<Self>),
    #[error("layers holds {layer}, but the pool has {layers} layers")]
    NoSuchLayer { layer: usize, layers: usize },
    #[error("layer: {layer} is not part of this transfer")]
    LayerNotMoved { layer: usize },
}

impl From<TransferError> for Error {
    fn from(error: TransferError) -> Self {
        use TransferError::*;
        match error {
            Earlier(ref cause) if matches!(**cause, RowsChanged) => Self::Invalid(error.to_string()),
            NoSlots { .. } | BadIndex { .. } | SkippedRow { .. } | Earlier(_) => Self::OutOfRange(error.to_string()),
            NoSuchLayer { .. } | LayerNotMoved { .. } => Self::OutOfRange(error.to_string()),
            _ => Self::Invalid(error.to_string()),
        }
    }
}
