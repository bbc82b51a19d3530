//! The fields of a language model, wherever its file nests them and whichever name it gives them.

use serde_json::{Map, Value};

/// Far above any real layer count, head count or width. Products of three cannot overflow.
const MAX_FIELD: usize = 1 << 17;

/// Where a multimodal model keeps its language model.
const NESTS: [&str; 4] = ["thinker_config", "text_config", "llm_config", "language_config"];
/// Objects that hold more of the language model's own fields.
const SECTIONS: [&str; 3] = ["attn_config", "sparse_attention_config", "compress_rates"];

#[derive(Default)]
pub struct Config {
    fields: Map<String, Value>,
    /// The family's values for the fields that a file leaves out.
    pub defaults: Map<String, Value>,
    /// Of the file and of each model that it nests, the outermost first.
    pub model_types: Vec<String>,
}

impl Config {
    pub fn new(mut fields: Map<String, Value>) -> Self {
        let model_type = |fields: &Map<_, Value>| Some(fields.get("model_type")?.as_str()?.to_owned());
        let mut model_types = Vec::from_iter(model_type(&fields));
        for name in NESTS {
            if let Some(Value::Object(mut nested)) = fields.remove(name) {
                nested.extend(fields.remove_entry("is_encoder_decoder").filter(|(_, is)| is == true));
                model_types.extend(model_type(&nested));
                fields = nested;
            }
        }
        for name in SECTIONS {
            if let Some(Value::Object(mut section)) = fields.remove(name) {
                section.extend(fields);
                fields = section;
            }
        }
        if let Some(Value::Object(mut linear)) = fields.remove("linear_attn_config") {
            fields.extend(linear.remove_entry("full_attn_layers"));
        }
        Self { fields, defaults: Map::new(), model_types }
    }

    /// The first of a field's `names` that is not null. As in transformers, a null overrides the default.
    pub fn first<'a>(&self, names: &[&'a str]) -> Option<(&'a str, &Value)> {
        let source =
            if names.iter().any(|&name| self.fields.contains_key(name)) { &self.fields } else { &self.defaults };
        names.iter().find_map(|&name| Some((name, source.get(name).filter(|value| !value.is_null())?)))
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.first(&[name]).map(|(_, value)| value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        self.get(name)?.as_bool()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }

    pub fn list<'a>(&self, names: &[&'a str]) -> Option<(&'a str, &[Value])> {
        self.first(names).and_then(|(name, value)| Some((name, &value.as_array()?[..])))
    }

    /// A layer's entry in a list with one for each.
    pub fn of_layer(&self, name: &str, layer: usize) -> Option<&Value> {
        self.get(name)?.get(layer)
    }

    pub fn optional(&self, names: &[&str]) -> Result<Option<usize>, String> {
        self.first(names).map(|(name, value)| whole(name, value, 1)).transpose()
    }

    pub fn required(&self, names: &[&str]) -> Result<usize, String> {
        self.optional(names)?.ok_or_else(|| match names.iter().find(|&&name| self.fields.contains_key(name)) {
            // The parser turns the last two into the first.
            Some(name) => format!("{name} is null, NaN or infinite"),
            None => format!("it has no {}", names.join(" or ")),
        })
    }

    /// A field that may be 0.
    pub fn count(&self, name: &str) -> Result<Option<usize>, String> {
        self.get(name).map(|value| whole(name, value, 0)).transpose()
    }
}

pub fn whole(name: &str, value: &Value, least: usize) -> Result<usize, String> {
    let fits = |number: &f64| number.fract() == 0.0 && (least as f64..=MAX_FIELD as f64).contains(number);
    let number = value.as_f64().filter(fits).map(|number| number as usize);
    number.ok_or_else(|| format!("{name} is {value}, not a whole number from {least} to {MAX_FIELD}"))
}
