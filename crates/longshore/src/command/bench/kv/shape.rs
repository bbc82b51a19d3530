//! The widths of a cache's buffers, and the notation for them: `21x1024/4+132/4,20x1024/128`.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

/// Far above any real model's.
const MAX_LAYERS: usize = 1 << 17;
const MAX_BUFFERS: usize = 2 * MAX_LAYERS;

/// Layers in groups, of which there is at least one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape(Vec<Group>);

/// Layers that are alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub layers: usize,
    /// Of each buffer in a layer.
    pub rows: Vec<Row>,
}

/// A buffer keeps `bytes` for every `tokens` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub bytes: usize,
    pub tokens: usize,
}

impl Row {
    pub fn per_token(bytes: usize) -> Self {
        Self { bytes, tokens: 1 }
    }

    /// Values alone fill whole 16-byte words. What is left over are the scales of quantised ones.
    pub fn has_scales(self) -> bool {
        !self.bytes.is_multiple_of(16)
    }

    /// Saturates, so that an absurd size is refused for want of memory.
    pub fn bytes_for(self, tokens: usize) -> usize {
        self.bytes.saturating_mul(tokens / self.tokens)
    }
}

impl Shape {
    pub fn new(groups: Vec<Group>) -> Result<Self, String> {
        let shape = Self(groups);
        check_layer_count(shape.layer_count())?;
        if shape.rows().nth(MAX_BUFFERS).is_some() {
            return Err(format!("it has more than {MAX_BUFFERS} buffers"));
        }
        let most = shape.most_tokens_in_a_row();
        if let Some(Row { tokens, .. }) = shape.rows().find(|row| !most.is_multiple_of(row.tokens)) {
            return Err(format!("it has rows for {tokens} tokens and for {most}, which is no multiple of that"));
        }
        Ok(shape)
    }

    /// Groups the layers, the commonest first.
    pub fn of_layers(layers: Vec<Vec<Row>>) -> Result<Self, String> {
        let mut counts = BTreeMap::new();
        for rows in layers {
            *counts.entry(rows).or_default() += 1;
        }
        let mut groups: Vec<_> = counts.into_iter().map(|(rows, layers)| Group { layers, rows }).collect();
        groups.sort_by_key(|group| std::cmp::Reverse(group.layers));
        Self::new(groups)
    }

    pub fn groups(&self) -> &[Group] {
        &self.0
    }

    pub fn layer_count(&self) -> usize {
        self.0.iter().map(|group| group.layers).fold(0, usize::saturating_add)
    }

    pub fn layers(&self) -> impl Iterator<Item = &[Row]> {
        self.0.iter().flat_map(|group| std::iter::repeat_n(&group.rows[..], group.layers))
    }

    /// Of every buffer, layer by layer.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.layers().flatten().copied()
    }

    /// Every other row's tokens divide this.
    pub fn most_tokens_in_a_row(&self) -> usize {
        self.rows().map(|row| row.tokens).max().unwrap_or(1)
    }

    pub fn bytes_per_token(&self) -> f64 {
        self.rows().map(|row| row.bytes as f64 / row.tokens as f64).sum()
    }
}

pub fn check_layer_count(count: usize) -> Result<(), String> {
    match count {
        1..=MAX_LAYERS => Ok(()),
        _ => Err(format!("it has {count} attention layers, not 1 to {MAX_LAYERS}")),
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| {
            let positive = text.trim().parse().ok().filter(|&number: &usize| number > 0);
            positive.ok_or_else(|| format!("{text:?} is not a whole number from 1 to {}", usize::MAX))
        };
        let row = |text: &str| {
            let (bytes, tokens) = text.split_once('/').unwrap_or((text, "1"));
            Ok(Row { bytes: number(bytes)?, tokens: number(tokens)? })
        };
        let group = |text: &str| {
            let (layers, rows) =
                text.split_once('x').ok_or_else(|| format!("{text:?} is not LAYERSxBYTES, as in 32x2048+2048"))?;
            Ok(Group { layers: number(layers)?, rows: rows.split('+').map(row).collect::<Result<_, String>>()? })
        };
        Self::new(text.split(',').map(group).collect::<Result<_, String>>()?)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |row: &Row| match row.tokens {
            1 => row.bytes.to_string(),
            tokens => format!("{}/{tokens}", row.bytes),
        };
        let group = |group: &Group| {
            let rows: Vec<_> = group.rows.iter().map(row).collect();
            format!("{}x{}", group.layers, rows.join("+"))
        };
        f.write_str(&self.0.iter().map(group).collect::<Vec<_>>().join(","))
    }
}
