//! Cutting a row into the spans that a lossy code takes, and those that stay plain.

use crate::describe::{Code, Codec, Field, Rows, Sides, Span, Tiling, strands};

/// A field is as many of the largest tiles as fit, and then smaller ones: a head of 80 is 64 and 16. So no tile has
/// values of two heads, or of two tokens.
const TILE_VALUES: [usize; 3] = [64, 32, 16];

/// A lane of a kernel moves a tile's values in groups of this many.
const GROUP_VALUES: usize = 8;

/// The spans of `rows`, or why all must stay plain, although the caller has not said so.
pub(in crate::codec) fn spans(codec: Codec, rows: &Rows) -> Result<Vec<Span>, String> {
    let fields = rows.fields()?;
    let Some(float) = fields.iter().filter_map(|field| field.float).max_by_key(|float| float.bytes) else {
        return Ok(vec![Span::whole(rows.row_bytes(), Code::Plain)]);
    };
    if 8 * float.bytes <= codec.bits() {
        return Err(format!("holds {}, which is as small already", float.name));
    }

    let repeats = rows.row_bytes() / fields.iter().map(|field| field.bytes).sum::<usize>();
    let mut spans = Vec::<Span>::new();
    for (len, code) in fields.iter().flat_map(|&field| cut(codec, field)).filter(|&(len, _)| len > 0) {
        match spans.last_mut() {
            Some(last) if last.code == code => last.len += len,
            last => {
                let start = last.map_or(0, |last| last.start + last.len);
                spans.push(Span { start, len, repeats, code });
            }
        }
    }
    match spans[..] {
        [Span { code: Code::Plain, .. }] => return Err("has fewer than 16 values in a head".into()),
        [Span { code, .. }] => spans = vec![Span::whole(rows.row_bytes(), code)],
        _ => {}
    }
    spans.iter().try_for_each(|span| check(rows, span)).map(|()| spans)
}

/// The length and the code of each of a field's parts, some of which are empty.
fn cut(codec: Codec, Field { bytes: mut left, float }: Field) -> Vec<(usize, Code)> {
    let mut parts = Vec::new();
    if let Some(float) = float.filter(|float| 8 * float.bytes > codec.bits()) {
        for tiling in TILE_VALUES.map(|values| Tiling { bits: codec.bits(), float, values }) {
            parts.push((left - left % tiling.raw_bytes(), Code::Lossy(tiling)));
            left %= tiling.raw_bytes();
        }
    }
    parts.push((left, Code::Plain));
    parts
}

/// A coded span must be one strand, of whole tiles, whose groups are aligned.
fn check(rows: &Rows, span: &Span) -> Result<(), String> {
    let scattered = || "has gaps within its heads, or rows with more than one stride".to_string();
    let own = rows.span(span).ok_or_else(scattered)?;
    let Code::Lossy(tiling) = span.code else { return Ok(()) };
    let group = GROUP_VALUES * tiling.float.bytes;
    match strands(Sides { dst: &own, src: &own }, "").as_deref() {
        Ok([strand]) if !strand.segment_columns.is_multiple_of(tiling.raw_bytes() as u64) => Err(scattered()),
        Ok([strand]) if strand.src.alignment_bits().is_multiple_of(group as u64) => Ok(()),
        Ok([_]) => Err(format!("has heads that are not aligned to {group} bytes")),
        _ => Err(scattered()),
    }
}
