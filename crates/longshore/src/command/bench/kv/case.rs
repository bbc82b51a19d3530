//! The caches that are timed.

use serde::Deserialize;

use super::contents::KvDtype;
use super::shape::{Row, Shape};
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
    pub name: String,
    pub shape: Shape,
    pub page_tokens: usize,
    pub dtype: KvDtype,
    /// The warning, if the shape is a guess.
    pub guess: Option<String>,
}

#[derive(Deserialize)]
struct Record {
    name: String,
    layers: usize,
    buffers_per_layer: usize,
    row_bytes: usize,
    page_tokens: usize,
    dtype: KvDtype,
}

impl Case {
    /// Named after `stem`, with pages of at least `page_tokens` that hold whole rows.
    pub fn new(stem: &str, shape: Shape, page_tokens: usize, dtype: KvDtype) -> Self {
        let page_tokens = page_tokens.checked_next_multiple_of(shape.most_tokens_in_a_row()).unwrap_or(usize::MAX);
        Self { name: format!("{stem}-p{page_tokens}"), shape, page_tokens, dtype, guess: None }
    }

    /// The fixed workloads with these names, or all of them.
    pub fn built_in(names: &[String]) -> Result<Vec<Self>> {
        let case = |Record { name, layers, buffers_per_layer, row_bytes, page_tokens, dtype }| Self {
            name,
            shape: Shape::of_layers(vec![vec![Row::per_token(row_bytes); buffers_per_layer]; layers])
                .expect("cases.csv is within the limits"),
            page_tokens,
            dtype,
            guess: None,
        };
        let records = csv::Reader::from_reader(include_str!("cases.csv").as_bytes()).into_deserialize();
        let all: Vec<_> = records.map(|record| record.map(case).expect("cases.csv is well-formed")).collect();
        let find = |name: &String| {
            let known = || all.iter().map(|case| case.name.as_str()).collect::<Vec<_>>().join(", ");
            let unknown = || Error::invalid("--case", format!("there is no {name:?}; the cases are {}", known()));
            all.iter().find(|case| case.name == *name).cloned().ok_or_else(unknown)
        };
        if names.is_empty() { Ok(all) } else { names.iter().map(find).collect() }
    }

    /// Engines move compressed rows, and an indexer's with their scales, only by the page. Then a slot is a page.
    pub fn slot_tokens(&self) -> usize {
        if self.shape.rows().any(|row| row.tokens > 1 || row.has_scales()) { self.page_tokens } else { 1 }
    }

    pub fn page_slots(&self) -> usize {
        self.page_tokens / self.slot_tokens()
    }

    pub fn page_bytes(&self) -> usize {
        self.shape.rows().map(|row| row.bytes_for(self.page_tokens)).fold(0, usize::saturating_add)
    }
}
