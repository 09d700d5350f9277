//! The changes that can be made to one field of a JSON document.

use std::fmt;

use fastrand::Rng;
use serde_json::{Value, json};

/// Values that loaders know, by key. A change to one of them is harder to notice than a change to nonsense.
const KNOWN_VALUES: [(&str, &[&str]); 13] = [
    ("quant_method", &["compressed-tensors", "fp8", "modelopt", "quanto", "gptq", "awq", "bitsandbytes"]),
    (
        "format",
        &[
            "float-quantized",
            "int-quantized",
            "pack-quantized",
            "mxfp8-quantized",
            "mxfp4-pack-quantized",
            "nvfp4-pack-quantized",
            "dense",
            "float8_e5m2",
            "nvfp4",
        ],
    ),
    ("quantization_status", &["initialized", "frozen"]),
    ("type", &["int", "float"]),
    ("strategy", &["tensor", "channel", "group", "tensor_group", "block", "token"]),
    ("scale_dtype", &["torch.uint8", "torch.float8_e4m3fn", "torch.float32"]),
    ("quant_algo", &["FP8", "MXFP8", "MXFP4", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"]),
    ("kept_format", &["nvfp4", "mxfp4_e8m0k32"]),
    ("fmt", &["e4m3", "e5m2"]),
    ("activation_scheme", &["dynamic", "static"]),
    ("scale_fmt", &["float", "ue8m0"]),
    ("weights", &["qfloat8_e4m3fn", "qfloat8_e5m2", "qint8", "qint4", "qint2", "none"]),
    ("activations", &["qint8"]),
];

/// The keys and indexes that lead to a field.
pub type Path = Vec<String>;

#[derive(Clone, Debug)]
pub enum Change {
    Remove,
    Set(Value),
    /// Gives the field of an object another key.
    Rename,
    /// Exchanges two entries of a list.
    Swap(usize, usize),
    Append(Value),
}

impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Change::Remove => write!(formatter, "removed"),
            Change::Set(value) => write!(formatter, "set to {value}"),
            Change::Rename => write!(formatter, "renamed"),
            Change::Swap(..) => write!(formatter, "reordered"),
            Change::Append(value) => write!(formatter, "extended by {value}"),
        }
    }
}

/// Every field beneath `value`, the containers too.
pub fn fields(value: &Value) -> Vec<(Path, &Value)> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(entries) => entries.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(entries) => {
            entries.iter().enumerate().map(|(at, child)| (at.to_string(), child)).collect()
        }
        _ => Vec::new(),
    };
    let mut found = Vec::new();
    for (key, child) in children {
        found.push((vec![key.clone()], child));
        for (mut path, inner) in fields(child) {
            path.insert(0, key.clone());
            found.push((path, inner));
        }
    }
    found
}

/// The changes to try on the field `key`. `intruder` is a module that a list of names must not gain.
pub fn changes(key: &str, value: &Value, intruder: &str, random: &mut Rng) -> Vec<Change> {
    let mut changes = vec![Change::Remove];
    let mut values = Vec::new();
    match value {
        Value::Null => values.push(json!(random.u32(2..200))),
        Value::Bool(flag) => values.push(json!(!flag)),
        Value::Number(number) => {
            let number = number.as_u64().unwrap();
            values.extend([number * 2, number / 2, number + 1, number.saturating_sub(1)].map(Value::from));
        }
        Value::String(text) => {
            let known = KNOWN_VALUES.iter().filter(|(known, _)| *known == key);
            values.extend(known.flat_map(|(_, values)| *values).map(|known| json!(known)));
            values.push(json!(format!("{}{text}", random.uppercase())));
        }
        Value::Array(entries) => {
            values.push(json!([]));
            changes.extend(swap(entries, random));
            match entries.last() {
                Some(Value::String(_)) => changes.push(Change::Append(intruder.into())),
                Some(last) => changes.push(Change::Append(last.clone())),
                None => {}
            }
        }
        Value::Object(_) => {
            values.push(json!({}));
            changes.push(Change::Rename);
        }
    }
    changes.extend(values.into_iter().filter(|other| other != value).map(Change::Set));
    changes
}

/// A swap of two entries that differ, if the list has any.
fn swap(entries: &[Value], random: &mut Rng) -> Option<Change> {
    let first = random.choice(0..entries.len())?;
    let others: Vec<usize> = (0..entries.len()).filter(|at| entries[*at] != entries[first]).collect();
    Some(Change::Swap(first, random.choice(others)?))
}

impl Change {
    /// A copy of `document` with this change at `path`.
    pub fn applied(&self, document: &Value, path: &[String]) -> Value {
        let mut changed = document.clone();
        let (key, outer) = path.split_last().unwrap();
        let parent = outer.iter().fold(&mut changed, |value, key| child(value, key));
        match (self, parent) {
            (Change::Remove, Value::Array(entries)) => drop(entries.remove(key.parse().unwrap())),
            (Change::Remove, Value::Object(entries)) => drop(entries.shift_remove(key)),
            (Change::Rename, Value::Object(entries)) => {
                let value = entries.shift_remove(key).unwrap();
                entries.insert(format!("x{key}"), value);
            }
            (Change::Remove | Change::Rename, _) => {}
            (Change::Set(value), parent) => *child(parent, key) = value.clone(),
            (Change::Swap(a, b), parent) => child(parent, key).as_array_mut().unwrap().swap(*a, *b),
            (Change::Append(value), parent) => child(parent, key).as_array_mut().unwrap().push(value.clone()),
        }
        changed
    }
}

fn child<'a>(value: &'a mut Value, key: &str) -> &'a mut Value {
    match value {
        Value::Array(entries) => &mut entries[key.parse::<usize>().unwrap()],
        object => &mut object[key],
    }
}
