//! What `longshore bench kv` prints.

use std::fmt;

use serde::Serialize;

use super::Case;
use crate::Device;
use crate::kv::Carrier;

#[derive(Serialize)]
pub struct Report {
    device: String,
    device_name: String,
    link: Rates,
    pub results: Vec<Measured>,
    #[serde(skip)]
    quota_was_asked: bool,
}

#[derive(Serialize)]
pub struct Rates {
    load_gb_per_s: f64,
    save_gb_per_s: f64,
}

#[derive(Serialize)]
pub struct Carriers {
    load_carrier: String,
    save_carrier: String,
}

#[derive(Serialize)]
pub struct Measured {
    case: String,
    layers: usize,
    /// Of the shape's first group of layers.
    row_bytes: Vec<usize>,
    /// As `--shape` takes it.
    shape: String,
    bytes_per_token: f64,
    guess: Option<String>,
    /// Whether `layers` and `row_bytes` say all that `shape` does.
    #[serde(skip)]
    is_plain: bool,
    page_tokens: usize,
    tokens: usize,
    block_quota: Option<u32>,
    #[serde(flatten)]
    rates: Rates,
    #[serde(flatten)]
    carriers: Carriers,
    #[serde(flatten)]
    coding: Coding,
}

#[derive(Serialize)]
pub struct Coding {
    /// Bytes delivered over bytes on the link, for a pool that is packed or has a codec.
    pub packing_ratio: Option<f64>,
    pub codec: Option<String>,
    /// The bytes of the pool's slots over the memory that it takes.
    pub memory_ratio: Option<f64>,
    pub error: Option<f64>,
}

impl Report {
    pub fn new(device: Device, link: Rates, quota_was_asked: bool) -> Self {
        Self {
            device: device.to_string(),
            device_name: device.properties().name.clone(),
            link,
            results: Vec::new(),
            quota_was_asked,
        }
    }
}

impl Rates {
    pub fn new(bytes: usize, load_seconds: f64, save_seconds: f64) -> Self {
        Self { load_gb_per_s: bytes as f64 / 1e9 / load_seconds, save_gb_per_s: bytes as f64 / 1e9 / save_seconds }
    }
}

impl Carriers {
    pub fn new(load: Carrier, save: Carrier) -> Self {
        Self { load_carrier: load.to_string(), save_carrier: save.to_string() }
    }
}

impl Measured {
    pub fn new(
        case: &Case,
        tokens: usize,
        block_quota: Option<u32>,
        rates: Rates,
        carriers: Carriers,
        coding: Coding,
    ) -> Self {
        let shape = &case.shape;
        Self {
            case: case.name.clone(),
            layers: shape.layer_count(),
            row_bytes: shape.groups()[0].rows.iter().map(|row| row.bytes).collect(),
            shape: shape.to_string(),
            bytes_per_token: shape.bytes_per_token(),
            guess: case.guess.clone(),
            is_plain: shape.groups().len() == 1 && shape.most_tokens_in_a_row() == 1,
            page_tokens: case.page_tokens,
            tokens,
            block_quota,
            rates,
            carriers,
            coding,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Rates { load_gb_per_s: link_in, save_gb_per_s: link_out } = self.link;
        let on_cpu = self.device == "cpu";
        let link = if on_cpu { "one large memcpy on one core" } else { "one large pinned copy" };
        writeln!(f, "KV transfer on {} ({})", self.device, self.device_name)?;
        writeln!(f, "The link, {link}: {link_in:.1} GB/s in, {link_out:.1} GB/s out\n")?;
        let width = self.results.iter().map(|result| result.case.len()).max().unwrap_or_default();
        let coding = self.results.first().map(|result| &result.coding);
        let codec = coding.and_then(|coding| coding.codec.as_ref());
        let packed = match codec {
            Some(_) => "   holds   error",
            None => coding.and_then(|coding| coding.packing_ratio).map_or("", |_| "  packed"),
        };
        writeln!(
            f,
            "{:width$}  layers  row bytes  tokens  quota  load GB/s  of link  save GB/s  of link{packed}  carried by",
            "case"
        )?;
        for Measured { case, layers, row_bytes, is_plain, tokens, block_quota, rates, carriers, coding, .. } in
            &self.results
        {
            let rows = row_bytes.iter().map(usize::to_string).collect::<Vec<_>>().join("+");
            let rows = if *is_plain { &rows } else { "see below" };
            let quota = block_quota.map_or("-".into(), |quota| quota.to_string());
            let Rates { load_gb_per_s: load, save_gb_per_s: save } = rates;
            write!(f, "{case:width$}  {layers:>6}  {rows:>9}  {tokens:>6}  {quota:>5}")?;
            let ratio = match coding.memory_ratio.zip(coding.error) {
                Some((ratio, error)) => format!("  {ratio:>5.3}x  {:>5.2}%", 100.0 * error),
                None => coding.packing_ratio.map_or(String::new(), |ratio| format!("  {ratio:>5.3}x")),
            };
            write!(f, "  {load:>9.1}  {:>7.2}  {save:>9.1}  {:>7.2}{ratio}", load / link_in, save / link_out)?;
            writeln!(f, "  {}, {}", carriers.load_carrier, carriers.save_carrier)?;
        }
        if let Some(Measured { shape, bytes_per_token, .. }) = self.results.iter().find(|result| !result.is_plain) {
            writeln!(f, "\nThe shape is {shape}: {bytes_per_token} bytes a token.")?;
        }
        if on_cpu && self.quota_was_asked {
            writeln!(f, "\nThe CPU has no block quota.")?;
        }
        match codec.filter(|codec| codec.starts_with("lossy")) {
            Some(codec) => writeln!(f, "\n{codec} loses precision. Every byte that it does not code came back right."),
            None => writeln!(f, "\nEvery byte came back right."),
        }
    }
}
