//! A pool's side of the cache: its memory, and where each span of the cache's rows is kept there.

use longshore_runtime::{Device, Error, Result};

use super::PoolOptions;
use super::arrange::Arrangement;
use super::cache::{Cache, Position};
use crate::codec::{Coders, Reserve, ReserveCell};
use crate::describe::Rows;

pub(super) struct Host {
    /// In the order of the cache's buffers. Only a codec cuts one into several.
    pub spans: Vec<Kept>,
    pub slots: usize,
    /// Without the reserve.
    pub bytes: usize,
    pub reserve: Option<ReserveCell>,
    /// Whether the bytes between the rows may be overwritten.
    pub owns_padding: bool,
}

/// One span of one buffer.
pub(super) struct Kept {
    pub part: usize,
    pub position: Position,
    pub in_cache: Rows,
    pub on_host: Rows,
    pub coders: Coders,
}

impl Host {
    pub fn allocate(device: Device, cache: &Cache<'_>, options: &PoolOptions) -> Result<Self> {
        if options.slots == 0 {
            return Err(Error::invalid("slots", "it must be at least 1"));
        }
        let format = options.format(&cache.parts());
        let too_large = || Error::invalid("slots", "the pool would be larger than any memory");
        let (Arrangement { places, bytes, reserve }, owns_padding) = match &options.pages {
            Some(pages) => pages.arrange(&format)?,
            None => (Arrangement::of(&format).ok_or_else(too_large)?, true),
        };
        warn_of_plain_rows(cache, options);
        let room = reserve.as_ref().map_or(0, |(size, _)| size.annex_bytes());
        let (memory, annex) = options.memory(device, &format, bytes, room)?;
        if let Some((size, cell)) = &reserve {
            cell.open(Reserve::new(*size, device, memory.clone(), annex, options.name.is_some())?);
        }
        let reserve = reserve.map(|(_, cell)| cell);

        let buffers = cache.buffers().zip(format.buffers());
        let spans = buffers.flat_map(|(buffer, own)| own.spans.iter().map(move |span| (buffer, span)));
        let spans = spans.zip(places).map(|(((part, position, rows), span), (place, coders))| {
            let in_cache = rows.span(span).expect("a code chooses only spans that can be cut");
            Ok(Kept { part, position, in_cache, on_host: Rows::new(memory.clone(), place)?, coders })
        });
        Ok(Self { spans: spans.collect::<Result<_>>()?, slots: options.slots, bytes, reserve, owns_padding })
    }

    pub fn borrow(cache: &Cache<'_>, host_layers: &[Vec<Rows>]) -> Self {
        let spans = Vec::from_iter(cache.buffers().map(|(part, position @ (layer, n), rows)| Kept {
            part,
            position,
            in_cache: rows.clone(),
            on_host: host_layers[layer][n].clone(),
            coders: Coders::plain(),
        }));
        let slots = spans.iter().map(|span| span.on_host.slots()).min().unwrap_or_default();
        let bytes =
            spans.iter().map(|span| span.on_host.row_bytes().saturating_mul(slots)).fold(0, usize::saturating_add);
        Self { spans, slots, bytes, reserve: None, owns_padding: false }
    }
}

fn warn_of_plain_rows(cache: &Cache<'_>, options: &PoolOptions) {
    let buffers = || cache.buffers().filter(|(.., rows)| rows.row_bytes() > 0);
    let mut plain = buffers().filter_map(|(_, position, rows)| Some((position, options.spans(rows).err()?)));
    if let Some((position, objection)) = plain.next() {
        let (count, all, name) = (1 + plain.count(), buffers().count(), cache.name(position));
        let (option, done) = options.codec.map_or(("packed".into(), "packed"), |codec| (codec.to_string(), "coded"));
        (options.warn)(&format!("{option}: {count} of {all} buffers will not be {done}; {name} {objection}"));
    }
}
