//! The shapes of the caches that are timed.

use serde::Deserialize;

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
    pub name: String,
    pub layers: usize,
    /// Of each buffer in a layer.
    pub row_bytes: Vec<usize>,
    pub page_tokens: usize,
    pub is_bf16: bool,
}

#[derive(Deserialize)]
struct Record {
    name: String,
    layers: usize,
    buffers_per_layer: usize,
    row_bytes: usize,
    page_tokens: usize,
    dtype: String,
}

impl Case {
    /// The fixed workloads with these names, or all of them.
    pub fn built_in(names: &[String]) -> Result<Vec<Self>> {
        let case = |Record { name, layers, buffers_per_layer, row_bytes, page_tokens, dtype }| Self {
            name,
            layers,
            row_bytes: vec![row_bytes; buffers_per_layer],
            page_tokens,
            is_bf16: dtype == "bf16",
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

    pub fn token_bytes(&self) -> usize {
        self.layers * self.row_bytes.iter().sum::<usize>()
    }
}
