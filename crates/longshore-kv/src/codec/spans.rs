//! Cutting a row into the spans that a codec takes, and those that stay plain.

use super::exact;
use crate::describe::{Cell, Code, Codec, Field, Float, Rows, Sides, Span, Tiling, strands};

/// A field is as many of a lossy code's largest tiles as fit, and then smaller ones: a head of 80 is 64 and 16. So no
/// tile has values of two heads, or of two tokens.
const TILE_VALUES: [usize; 3] = [64, 32, 16];

/// A lane of a kernel moves a tile's values in groups of this many.
const GROUP_VALUES: usize = 8;

/// The spans of `rows`, or why all must stay plain, although the caller has not said so.
pub(super) fn spans(codec: Codec, rows: &Rows) -> Result<Vec<Span>, String> {
    let fields = rows.fields()?;
    let Some(float) = fields.iter().filter_map(|field| field.float).max_by_key(|float| float.bytes) else {
        return Ok(vec![Span::whole(rows.row_bytes(), Code::Plain)]);
    };
    match codec.bits() {
        Some(bits) if 8 * float.bytes <= bits => Err(format!("holds {}, which is as small already", float.name)),
        Some(bits) => join(rows, &fields, TILE_VALUES[2], |field| lossy_parts(bits, field)),
        None if !fields.iter().any(is_bf16) => Err(format!("holds {}, not bfloat16", float.name)),
        None => exact_spans(rows, &fields),
    }
}

fn is_bf16(field: &Field) -> bool {
    field.float == Some(Float::BFLOAT16)
}

/// Nothing is lost where a tile has values of two heads, so a row of bf16 alone is one field, if it lies in one piece.
fn exact_spans(rows: &Rows, fields: &[Field]) -> Result<Vec<Span>, String> {
    let parts = |field: Field| {
        let coded = if is_bf16(&field) { field.bytes - field.bytes % exact::TILE_BYTES } else { 0 };
        vec![(coded, Code::Exact(Cell { tiles: 1 })), (field.bytes - coded, Code::Plain)]
    };
    let join = |fields: &[Field]| join(rows, fields, exact::TILE_BYTES / 2, parts);
    let whole = fields.iter().all(is_bf16).then(|| Field { bytes: rows.row_bytes(), ..fields[0] });
    let mut spans = whole.and_then(|whole| join(&[whole]).ok()).map_or_else(|| join(fields), Ok)?;
    for span in &mut spans {
        let all = span.bytes() / exact::TILE_BYTES;
        if let Code::Exact(cell) = &mut span.code {
            cell.tiles = (1..=Cell::MOST_TILES).rfind(|&tiles| all.is_multiple_of(tiles)).unwrap_or(1);
        }
    }
    Ok(spans)
}

/// Makes spans of the fields' `parts`, each a length and a code. The code's smallest tile has `least` values.
fn join(
    rows: &Rows,
    fields: &[Field],
    least: usize,
    parts: impl Fn(Field) -> Vec<(usize, Code)>,
) -> Result<Vec<Span>, String> {
    let repeats = rows.row_bytes() / fields.iter().map(|field| field.bytes).sum::<usize>();
    let mut spans = Vec::<Span>::new();
    for (len, code) in fields.iter().flat_map(|&field| parts(field)).filter(|&(len, _)| len > 0) {
        match spans.last_mut() {
            Some(last) if last.code == code => last.len += len,
            last => {
                let start = last.map_or(0, |last| last.start + last.len);
                spans.push(Span { start, len, repeats, code });
            }
        }
    }
    match spans[..] {
        [Span { code: Code::Plain, .. }] => return Err(format!("has fewer than {least} values in a head")),
        [Span { code, .. }] => spans = vec![Span::whole(rows.row_bytes(), code)],
        _ => {}
    }
    spans.iter().try_for_each(|span| check(rows, span)).map(|()| spans)
}

/// The length and code of each part of a field, largest tiles first. Some parts are empty.
fn lossy_parts(bits: usize, Field { bytes: mut left, float }: Field) -> Vec<(usize, Code)> {
    let mut parts = Vec::new();
    if let Some(float) = float.filter(|float| 8 * float.bytes > bits) {
        for tiling in TILE_VALUES.map(|values| Tiling { bits, float, values }) {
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
    let (tile, group) = match span.code {
        Code::Exact(_) => (exact::TILE_BYTES, GROUP_VALUES * Float::BFLOAT16.bytes),
        Code::Lossy(tiling) => (tiling.raw_bytes(), GROUP_VALUES * tiling.float.bytes),
        Code::Plain | Code::Packed => return Ok(()),
    };
    match strands(Sides { dst: &own, src: &own }, "").as_deref() {
        Ok([strand]) if !strand.segment_columns.is_multiple_of(tile as u64) => Err(scattered()),
        Ok([strand]) if strand.src.alignment_bits().is_multiple_of(group as u64) => Ok(()),
        Ok([_]) => Err(format!("has heads that are not aligned to {group} bytes")),
        _ => Err(scattered()),
    }
}
