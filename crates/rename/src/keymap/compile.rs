//! From a definition to a map that is known to run in every direction.

use std::sync::OnceLock;

use ckptforge_engine::limits::{self, Exceeded};
use ckptforge_engine::{Config, is_plain_name, is_side_json, parse_value};
use indexmap::IndexMap;
use serde_json::Value;

use super::builtin_texts;
use super::definition::{self, Definition, Dialect, Group, Interleave, Names, Number, Prefix, Side};
use super::error::{MapError, RuleError};
use super::formula::Formula;
use super::shape_config::Section;
use super::sharing::Sharing;
use super::table::{Cell, Form, KeyMap, Rope, Rule};
use super::template::{Template, Templates};

impl KeyMap {
    /// Whether a map's contents are a table, and not literal pairs.
    pub fn is_table(contents: &Value) -> bool {
        contents["dialect"].is_object()
            || contents["group"].is_array()
            || contents["extends"].as_str().and_then(builtin_texts::text).is_some()
    }

    pub fn new(name: &str, contents: &Value) -> Result<KeyMap, MapError> {
        let mut definition = define(contents)?;
        check_limits(&definition).map_err(MapError::Limit)?;
        inherit(&mut definition.dialect)?;
        let index_of = |table: &'static str, dialect: &String| {
            let missing = || MapError::NoSuchDialect { table, dialect: dialect.clone() };
            definition.dialect.get_index_of(dialect).ok_or_else(missing)
        };
        for recipe in &definition.config {
            index_of("a [[config]]", &recipe.dialect)?;
        }
        for section in &definition.shape_config {
            index_of("a [[shape-config]]", &section.dialect)?;
        }
        if let Some(own) = &definition.own_config {
            index_of("[own-config]", &own.dialect)?;
            if !is_side_json(&own.file) || own.file == Config::FILE {
                return Err(MapError::OwnConfigFile);
            }
        }
        let sharing = match definition.ranks.take() {
            Some(ranks) => {
                let dialect = index_of("[ranks]", &ranks.dialect)?;
                Some(Sharing::new(ranks, dialect, &definition.placeholders)?)
            }
            None => None,
        };
        let templates = |texts: &[String]| Templates::new(texts, &definition.placeholders);
        let requires = templates(&definition.requires)?;
        let carry = templates(&definition.carry)?;
        let never_carry = templates(&definition.never_carry)?;
        let mut rules = Vec::new();
        for (group, number) in definition.group.iter().zip(1..) {
            for prefix in group.prefix.as_slice() {
                for (rule, row) in group.rules.iter().zip(1..) {
                    let compiled = compile(rule, group, prefix, &definition);
                    rules.push(compiled.map_err(|problem| MapError::Rule {
                        group: number,
                        rule: row,
                        problem,
                    })?);
                }
            }
        }
        let Definition {
            about,
            extends,
            model_types,
            params_keys,
            not_for,
            params,
            dialect: dialects,
            config,
            shape_config,
            own_config,
            ..
        } = definition;
        let map = KeyMap {
            name: name.into(),
            about,
            shortlists: dialects.iter().map(|_| OnceLock::new()).collect(),
            dialects,
            extends,
            model_types,
            params_keys,
            not_for,
            params,
            rules,
            requires,
            carry,
            never_carry,
            config,
            shape_config: shape_config.into_iter().map(Section::new).collect::<Result<_, _>>()?,
            own_config,
            sharing,
        };
        if map.dialects.len() < 2 || map.rules.is_empty() {
            return Err(MapError::TooSmall);
        }
        Ok(map)
    }
}

fn define(contents: &Value) -> Result<Definition, MapError> {
    let mut definition: Definition = parse_value(contents)?;
    if let Some(base) = &definition.extends {
        let base = builtin_texts::contents(base).ok_or_else(|| MapError::UnknownBase(base.clone()))?;
        definition.extend(define(&base)?);
    }
    Ok(definition)
}

fn check_limits(definition: &Definition) -> Result<(), Exceeded> {
    limits::DIALECTS.check(definition.dialect.len())?;
    // Each rule of a group has its own copy of the group's conditions.
    let compiled = |group: &Group| {
        let terms = group.when.values().flat_map(Names::as_slice).flat_map(|text| text.split_whitespace());
        group.rules.len().saturating_mul(group.prefix.as_slice().len()).saturating_mul(1 + terms.count())
    };
    let rules = definition.group.iter().map(compiled).fold(0, usize::saturating_add);
    limits::RULES.check(rules)?;
    let formulas =
        definition.shape_config.iter().flat_map(|section| section.measured.values().chain(&section.when));
    let terms = formulas.flat_map(Names::as_slice).flat_map(|text| text.split_whitespace());
    let keys = definition
        .shape_config
        .iter()
        .map(|section| section.open.len() + section.assumed.len() + section.values.len());
    limits::RULES.check(terms.count() + keys.sum::<usize>() + definition.requires.len())?;
    let shared = definition.ranks.iter().flat_map(|ranks| {
        ranks.split.iter().map(|split| &split.names).chain([&ranks.dealt, &ranks.plain]).map(Vec::len)
    });
    let pairs = definition.own_config.as_ref().map_or(0, |own| own.pairs.len());
    limits::RULES.check(
        rules + shared.sum::<usize>() + pairs + definition.carry.len() + definition.never_carry.len(),
    )?;
    for choices in definition.placeholders.values().map(Names::as_slice) {
        limits::CHOICES.check(choices.len())?;
        for choice in choices {
            limits::NAME_BYTES.check(choice.len())?;
        }
    }
    Ok(())
}

/// Fills in the options that a dialect omits from the dialect that its `like` names.
fn inherit(dialects: &mut IndexMap<String, Dialect>) -> Result<(), MapError> {
    for index in 0..dialects.len() {
        if dialects[index].file.as_ref().is_some_and(|file| !is_plain_name(file)) {
            return Err(MapError::FileNotPlain);
        }
        let Some(like) = dialects[index].like.clone() else { continue };
        let Some(earlier) = dialects.get_index_of(&like).filter(|at| *at < index) else {
            return Err(MapError::UnknownLike(like));
        };
        let parent = dialects[earlier].clone();
        let dialect = &mut dialects[index];
        dialect.scale = dialect.scale.or(parent.scale);
        dialect.file = dialect.file.take().or(parent.file);
        dialect.optional_prefixes.extend(parent.optional_prefixes);
    }
    Ok(())
}

/// The entry of `dialect` in `row`, or of the nearest dialect that it is like.
fn entry_for<'a, T>(
    row: &'a IndexMap<String, T>,
    dialect: &str,
    dialects: &IndexMap<String, Dialect>,
) -> Option<&'a T> {
    row.get(dialect).or_else(|| entry_for(row, dialects[dialect].like.as_ref()?, dialects))
}

fn compile(
    rule: &definition::Rule,
    group: &Group,
    prefix: &Prefix,
    map: &Definition,
) -> Result<Rule, RuleError> {
    let mut dialects = rule.cells.keys().chain(prefix.keys()).chain(group.when.keys());
    if let Some(unknown) = dialects.find(|key| !map.dialect.contains_key(*key)) {
        return Err(RuleError::UnknownKey(unknown.clone()));
    }
    let parts = rule.cells.values().map(|cell| cell.0.name.as_slice().len()).max().unwrap_or(1);
    let sizes = rule.sizes.clone().unwrap_or(vec![Number::Given(1); parts]);
    if sizes.len() != parts {
        return Err(RuleError::SizeCount { sizes: sizes.len(), parts });
    }
    let cell = |dialect: &String| {
        let prefix = entry_for(prefix, dialect, &map.dialect).map_or("", String::as_str);
        let when = entry_for(&group.when, dialect, &map.dialect).map_or(&[][..], Names::as_slice);
        entry_for(&rule.cells, dialect, &map.dialect)
            .map(|cell| compile_cell(&cell.0, prefix, when, parts, rule, map))
            .transpose()
    };
    let cells: Vec<Option<Cell>> = map.dialect.keys().map(cell).collect::<Result<_, _>>()?;

    check_placeholders(&cells, rule.stack.as_deref())?;
    Ok(Rule { cells, sizes, axis: rule.axis, stack: rule.stack.clone(), count: rule.count.clone() })
}

/// All names of a rule must have the same placeholders, so that each can be filled in from any other.
/// The exception is the `stack` placeholder, which the names of a stacked cell must lack.
fn check_placeholders(cells: &[Option<Cell>], stack: Option<&str>) -> Result<(), RuleError> {
    let cells = || cells.iter().flatten();
    let first = cells().flat_map(Cell::templates).next().ok_or(RuleError::NoNames)?;
    let mut expected = first.placeholders();
    if let Some(stack) = stack {
        expected.remove(stack);
    }
    for cell in cells() {
        let needs_stack = stack.is_some() && !cell.form.is_stacked;
        for template in cell.templates() {
            let mut own = template.placeholders();
            let has_stack = stack.is_some_and(|stack| own.remove(stack));
            if own != expected || has_stack != needs_stack {
                return Err(RuleError::Placeholders {
                    name: template.text.clone(),
                    first: first.text.clone(),
                });
            }
        }
    }
    Ok(())
}

fn compile_cell(
    cell: &definition::Cell,
    prefix: &str,
    when: &[String],
    parts: usize,
    rule: &definition::Rule,
    map: &Definition,
) -> Result<Cell, RuleError> {
    let templates = |names: &Names| {
        names
            .as_slice()
            .iter()
            .map(|name| Template::new(&format!("{prefix}{name}"), &map.placeholders))
            .collect()
    };
    let spellings: Vec<Vec<Template>> =
        [&cell.name].into_iter().chain(&cell.aliases).map(templates).collect::<Result<_, _>>()?;
    let count = spellings[0].len();
    if count == 0 || ![1, parts].contains(&count) || spellings.iter().any(|names| names.len() != count) {
        return Err(RuleError::NameCount { parts });
    }
    let is_stacked =
        rule.stack.as_ref().is_some_and(|stack| !spellings[0][0].placeholders().contains(stack.as_str()));
    if rule.stack.as_ref().is_some_and(|stack| map.placeholders.contains_key(stack)) {
        return Err(RuleError::StackNotNumber);
    }
    if cell.flat && (!is_stacked || rule.count.is_none()) {
        return Err(RuleError::MisplacedFlat);
    }
    if cell.heads.is_some() && cell.rope.is_none() {
        return Err(RuleError::HeadsWithoutRope);
    }
    if rule
        .stack
        .as_ref()
        .is_some_and(|stack| spellings.iter().flatten().any(|name| name.subtracts_from(stack)))
    {
        return Err(RuleError::NegativeStack);
    }
    if cell.interleave != Interleave::default() && count == parts {
        return Err(RuleError::MisplacedInterleave);
    }
    let is_sound = |shape: &Vec<Side>| {
        let negative: Vec<&Side> = shape.iter().filter(|side| matches!(side, Side::Given(..0))).collect();
        matches!(negative[..], [] | [Side::Given(-1)]) && limits::RANK.check(shape.len()).is_ok()
    };
    if cell.reshape.as_ref().is_some_and(|reshape| !is_sound(&reshape.from) || !is_sound(&reshape.to)) {
        return Err(RuleError::BadReshape);
    }
    let rope = cell.rope.clone().map(|head_size| Rope { head_size, heads: cell.heads.clone() });
    let form = Form {
        rope,
        swaps_halves: cell.swap_halves,
        is_joined: count < parts,
        interleave: cell.interleave.clone(),
        is_transposed: cell.transpose,
        reshape: cell.reshape.clone(),
        is_stacked,
        is_flat: cell.flat,
    };
    let mut conditions = Vec::new();
    for text in when {
        let condition = Formula::new(text, &map.placeholders)?;
        condition.check_placeholders(&spellings[0][0].placeholders())?;
        conditions.push(condition);
    }
    Ok(Cell { spellings, conditions, form })
}
