//! Writes rules as a key map's TOML.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ckptforge_engine::Result;
use ckptforge_formats::conventions::deepseek;
use serde_json::Value;

use super::generalize::{MEMBER, Rule};
use super::link::Stacking;
use super::sample::{Sample, Subject};
use super::view::RowOrder;
use crate::keymap::{Facts, builtin};

/// What the map calls the dialects of A and B.
pub const DIALECTS: [&str; 2] = ["a", "b"];

/// The built-in map whose `[params]` say where a config states the size and the number of heads.
const PARAMS_MAP: &str = "llama";

fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

fn list<T>(entries: &[T], show: impl Fn(&T) -> String) -> String {
    format!("[{}]", entries.iter().map(show).collect::<Vec<_>>().join(", "))
}

/// The numbers that rules take from a config, so that the map serves models with other heads.
struct Params {
    facts: Vec<Facts>,
    /// The ways to find each param that a config may give.
    known: Value,
    used: BTreeMap<&'static str, Vec<String>>,
    warnings: Vec<String>,
}

impl Params {
    fn ways(&self, name: &str) -> Vec<String> {
        serde_json::from_value(self.known[name].clone()).unwrap_or_default()
    }

    /// The param's value in each copy.
    fn values(&self, name: &str) -> Vec<Option<usize>> {
        self.facts.iter().map(|facts| self.ways(name).iter().find_map(|way| facts.evaluate(way))).collect()
    }

    /// Refers to the param `name` for `value`, unless a config gives it another value.
    fn refer(&mut self, name: &'static str, value: usize) -> String {
        let values = self.values(name);
        let mut ways = self.ways(name);
        if values.contains(&None) {
            ways.push(value.to_string());
        }
        if values.iter().flatten().any(|stated| *stated != value)
            || self.used.get(name).is_some_and(|used| *used != ways)
        {
            self.warnings.push(format!(
                "some rules fix {name} at {value}, so the map does not serve a model with another"
            ));
            return value.to_string();
        }
        if values.contains(&None) {
            self.warnings.push(format!(
                "where no config gives {name}, the map takes it to be {value}; for a model with another, pass --param {name}=N"
            ));
        }
        self.used.insert(name, ways);
        quoted(name)
    }

    /// Shares of q, k and v follow the numbers of heads, if a config has those in this proportion.
    fn sizes(&mut self, shares: &[usize]) -> String {
        let stated = |name| self.values(name).into_iter().flatten().next();
        if let ([query, key, value], Some(heads), Some(kv_heads)) =
            (shares, stated("heads"), stated("kv_heads"))
            && key == value
            && query.checked_mul(kv_heads) == key.checked_mul(heads)
            && query != key
        {
            let kv_heads = self.refer("kv_heads", kv_heads);
            return format!("[{}, {kv_heads}, {kv_heads}]", self.refer("heads", heads));
        }
        list(shares, usize::to_string)
    }
}

pub fn map(rules: &[Rule], subjects: &[Subject; 2], warnings: &mut Vec<String>) -> Result<String> {
    let facts =
        subjects.iter().map(|subject| Facts::new(subject.model, BTreeMap::new())).collect::<Result<_>>()?;
    let known = builtin::contents(PARAMS_MAP).unwrap_or_default()["params"].take();
    let mut params = Params { facts, known, used: BTreeMap::new(), warnings: Vec::new() };
    let scale = |sample: &Sample| scale_spelling(sample, subjects);
    let renamed = rules.iter().filter(|rule| rule.names[0] != rule.names[1]).flat_map(|rule| &rule.examples);
    let scales = [0, 1]
        .map(|side| renamed.clone().filter(|sample| sample.side == side).find_map(|sample| scale(sample)));
    // A rule would give these the scales of its dialect, where they have the same ones on both sides.
    let is_carried = |rule: &&Rule| {
        let is_odd = |sample: &&Sample| {
            scale(sample).zip(scales[sample.side]).is_some_and(|(own, usual)| own != usual)
        };
        rule.names[1..] == rule.names[..1]
            && rule.arrangement == Default::default()
            && rule.examples.iter().any(is_odd)
    };
    let (carried, rules): (Vec<&Rule>, Vec<&Rule>) = rules.iter().partition(is_carried);
    let rules: String = rules.iter().map(|rule| format!("    {},\n", row(rule, &mut params))).collect();

    let mut text = format!("about = {}\n", quoted("Inferred from two copies of one model"));
    if !carried.is_empty() {
        text += &format!("carry = {}\n", list(&carried, |rule| quoted(&rule.names[0])));
    }
    if !params.used.is_empty() {
        text += "\n[params]\n";
    }
    for (name, ways) in &params.used {
        text += &format!("{name} = {}\n", list(ways, |way| quoted(way)));
    }
    for ((dialect, subject), scale) in DIALECTS.iter().zip(subjects).zip(scales) {
        text += &format!("\n[dialect.{dialect}]\n");
        if let Some(scale) = scale {
            text += &format!("scale = {}\n", quoted(scale));
        }
        if subject.is_folder {
            text += &format!("file = {}\n", quoted(subject.model.naming.base()));
        }
    }
    params.warnings.sort();
    params.warnings.dedup();
    warnings.append(&mut params.warnings);
    Ok(format!("{text}\n[[group]]\nrules = [\n{rules}]\n"))
}

/// The `scale` of a dialect that has this weight, if it is quantised in a layout with two spellings.
fn scale_spelling(sample: &Sample, subjects: &[Subject; 2]) -> Option<&'static str> {
    let layout = subjects[sample.side].model.weights[sample.name].quantized()?.layout;
    Some(if deepseek::twins_of(layout)?.scale == layout { "scale" } else { "weight_scale_inv" })
}

fn row(rule: &Rule, params: &mut Params) -> String {
    let Rule { names, examples, arrangement, shares } = rule;
    let mut keys = Vec::new();
    if arrangement.stacking != Stacking::Neither {
        keys.push(format!("stack = {}", quoted(MEMBER)));
    }
    if shares.iter().any(|share| *share != 1) {
        keys.push(format!("sizes = {}", params.sizes(shares)));
    }
    if shares.len() > 1 && arrangement.axis != 0 {
        keys.push(format!("axis = {}", arrangement.axis));
    }

    let mut form = Vec::new();
    match arrangement.order {
        RowOrder::Kept => {}
        RowOrder::SwappedHalves => form.push("swap-halves = true".into()),
        RowOrder::Rope(head) => form.push(format!("rope = {}", params.refer("head_dim", head))),
    }
    if arrangement.is_interleaved {
        form.push("interleave = true".into());
    }
    if arrangement.is_transposed {
        form.push("transpose = true".into());
    }
    if arrangement.is_reshaped {
        let [whole, part] = [0, 1].map(|at| examples[at].shape());
        form.push(format!(
            "reshape = {{ from = {}, to = {} }}",
            any_size(part, whole),
            any_size(whole, part)
        ));
    }
    let whole = quoted(&names[0]);
    let mut cells = [
        if form.is_empty() { whole } else { format!("{{ name = {whole}, {} }}", form.join(", ")) },
        if names.len() == 2 { quoted(&names[1]) } else { list(&names[1..], |name| quoted(name)) },
    ];
    cells.rotate_left(examples[0].side);
    keys.extend(DIALECTS.iter().zip(cells).map(|(dialect, cell)| format!("{dialect} = {cell}")));
    format!("{{ {} }}", keys.join(", "))
}

/// `shape` with 0 for the first sides that `other` has too, and -1 for the largest of the rest.
fn any_size(shape: &[usize], other: &[usize]) -> String {
    let shared = shape.iter().zip(other).take_while(|(own, other)| own == other).count();
    let largest =
        (shared..shape.len()).filter(|axis| shape[*axis] > 1).min_by_key(|axis| Reverse(shape[*axis]));
    let side = |axis: &usize| match *axis {
        axis if axis < shared => "0".into(),
        axis if Some(axis) == largest => "-1".into(),
        axis => shape[axis].to_string(),
    };
    list(&Vec::from_iter(0..shape.len()), side)
}
