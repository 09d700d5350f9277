//! From a definition to a map that is known to run in every direction.

use std::collections::BTreeSet;

use ckptforge_engine::limits::{self, Exceeded};
use ckptforge_engine::{is_plain_name, parse_value};
use indexmap::IndexMap;
use serde_json::Value;

use super::definition::{self, Definition, Dialect, Group, Number};
use super::template::Template;
use super::{Cell, Form, KeyMap, Rule, builtin};

impl KeyMap {
    /// Whether a map's contents are a table, and not literal pairs.
    pub fn is_table(contents: &Value) -> bool {
        contents["dialect"].is_object()
            || contents["group"].is_array()
            || contents["extends"].as_str().and_then(builtin::text).is_some()
    }

    pub fn new(name: &str, contents: &Value) -> Result<KeyMap, String> {
        let mut definition = define(contents)?;
        check_limits(&definition).map_err(|limit| format!("it has {limit}"))?;
        inherit(&mut definition.dialect)?;
        if let Some(recipe) =
            definition.config.iter().find(|recipe| !definition.dialect.contains_key(&recipe.dialect))
        {
            return Err(format!("a [[config]] is for `{}`, which is no dialect", recipe.dialect));
        }
        let templates = |texts: &[String]| {
            texts
                .iter()
                .map(|text| Template::new(text, &definition.placeholders))
                .collect::<Result<Vec<_>, _>>()
        };
        let (carry, never_carry) = (templates(&definition.carry)?, templates(&definition.never_carry)?);
        let mut rules = Vec::new();
        for (group, number) in definition.group.iter().zip(1..) {
            for (rule, row) in group.rules.iter().zip(1..) {
                rules.push(
                    compile(rule, group, &definition)
                        .map_err(|problem| format!("group {number}, rule {row}: {problem}"))?,
                );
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
            ..
        } = definition;
        let map = KeyMap {
            name: name.into(),
            about,
            dialects,
            extends,
            model_types,
            params_keys,
            not_for,
            params,
            rules,
            carry,
            never_carry,
            config,
        };
        if map.dialects.len() < 2 || map.rules.is_empty() {
            return Err("it needs two [dialect.NAME] tables or more, and a [[group]] of rules".into());
        }
        Ok(map)
    }
}

fn define(contents: &Value) -> Result<Definition, String> {
    let mut definition: Definition = parse_value(contents)?;
    if let Some(base) = &definition.extends {
        let base = builtin::contents(base)
            .ok_or_else(|| format!("it extends `{base}`, which is no built-in map"))?;
        definition.extend(define(&base)?);
    }
    Ok(definition)
}

fn check_limits(definition: &Definition) -> Result<(), Exceeded> {
    limits::DIALECTS.check(definition.dialect.len())?;
    let rules: usize = definition.group.iter().map(|group| group.rules.len()).sum();
    limits::RULES.check(rules + definition.carry.len() + definition.never_carry.len())?;
    definition.placeholders.values().map(definition::Names::as_slice).try_for_each(|choices| {
        limits::CHOICES.check(choices.len())?;
        choices.iter().try_for_each(|choice| limits::NAME_BYTES.check(choice.len()))
    })
}

/// Gives each dialect what it leaves unsaid from the one that it is like.
fn inherit(dialects: &mut IndexMap<String, Dialect>) -> Result<(), String> {
    for index in 0..dialects.len() {
        if dialects[index].file.as_ref().is_some_and(|file| !is_plain_name(file)) {
            return Err("a dialect's `file` must be a plain name, such as `model`".into());
        }
        let Some(like) = dialects[index].like.clone() else { continue };
        let earlier = dialects.get_full(&like).filter(|(at, ..)| *at < index);
        let parent = earlier
            .ok_or_else(|| format!("a dialect is like `{like}`, which is not one of those before it"))?
            .2
            .clone();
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

fn compile(rule: &definition::Rule, group: &Group, map: &Definition) -> Result<Rule, String> {
    if let Some(unknown) =
        rule.cells.keys().chain(group.prefix.keys()).find(|key| !map.dialect.contains_key(*key))
    {
        return Err(format!("`{unknown}` is neither a dialect nor one of stack, count, sizes and axis"));
    }
    let parts = rule.cells.values().map(|cell| cell.0.name.as_slice().len()).max().unwrap_or(1);
    let sizes = rule.sizes.clone().unwrap_or(vec![Number::Given(1); parts]);
    if sizes.len() != parts {
        return Err(format!("it has {} sizes for {parts} parts", sizes.len()));
    }
    let cell = |dialect: &String| {
        let prefix = entry_for(&group.prefix, dialect, &map.dialect).map_or("", String::as_str);
        entry_for(&rule.cells, dialect, &map.dialect)
            .map(|cell| compile_cell(&cell.0, prefix, parts, rule, map))
            .transpose()
    };
    let cells: Vec<Option<Cell>> = map.dialect.keys().map(cell).collect::<Result<_, _>>()?;

    // Only then can every name be filled in from any other.
    let mut placeholders = cells
        .iter()
        .flatten()
        .flat_map(|cell| cell.spellings.iter().flatten().map(move |template| (cell, template)))
        .map(|(cell, template)| {
            let mut own = template.placeholders();
            let is_consistent = rule.stack.as_deref().is_some_and(|stack| own.remove(stack))
                != (cell.form.is_stacked || rule.stack.is_none());
            (&template.text, own, is_consistent)
        });
    let (first, expected, _): (_, BTreeSet<&str>, _) =
        placeholders.clone().next().ok_or("it has no names")?;
    if let Some((text, ..)) = placeholders.find(|(_, own, is_consistent)| *own != expected || !is_consistent)
    {
        return Err(format!(
            "`{text}` and `{first}` have different placeholders; if one of them is a stack, name its placeholder with `stack`"
        ));
    }
    Ok(Rule { cells, sizes, axis: rule.axis, stack: rule.stack.clone(), count: rule.count.clone() })
}

fn compile_cell(
    cell: &definition::Cell,
    prefix: &str,
    parts: usize,
    rule: &definition::Rule,
    map: &Definition,
) -> Result<Cell, String> {
    let templates = |names: &definition::Names| {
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
        return Err(format!(
            "a cell and each of its aliases must have one name, or one for each of the {parts} parts"
        ));
    }
    let is_stacked =
        rule.stack.as_ref().is_some_and(|stack| !spellings[0][0].placeholders().contains(stack.as_str()));
    if rule.stack.as_ref().is_some_and(|stack| map.placeholders.contains_key(stack)) {
        return Err("the placeholder of a `stack` must be a number".into());
    }
    if cell.flat && (!is_stacked || rule.count.is_none()) {
        return Err("`flat` is for a stacked cell, in a rule with a `count`".into());
    }
    if cell.heads.is_some() && cell.rope.is_none() {
        return Err("`heads` goes with `rope`".into());
    }
    let rope = cell.rope.clone().map(|size| (size, cell.heads.clone()));
    let form = Form {
        rope,
        swaps_halves: cell.swap_halves,
        is_joined: count < parts,
        is_transposed: cell.transpose,
        is_stacked,
        is_flat: cell.flat,
    };
    Ok(Cell { spellings, form })
}
