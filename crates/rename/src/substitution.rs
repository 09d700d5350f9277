//! `--sub REGEX TEMPLATE`.

use ckptforge_engine::limits::NAME_BYTES;
use ckptforge_engine::{Error, PlanContext, RegexBudget, Result, Shortlist, clipped};
use fancy_regex::{Captures, Expander, Regex};

use crate::error::RenameError;
use crate::item::{Item, all_names};

/// So many substitutions that match nothing get a message each, with the nearest name at their turn. The rest share one.
const MOST_REPORTED: usize = 3;

pub struct Substitution<'a> {
    pattern: &'a str,
    template: &'a str,
    regex: Regex,
    expander: Expander,
}

fn bad(regex: &str, template: &str, problem: impl ToString) -> Error {
    Error::rejected(RenameError::BadSubstitution {
        regex: clipped(regex),
        template: clipped(template),
        problem: problem.to_string(),
    })
}

impl<'a> Substitution<'a> {
    pub fn new(pattern: &'a str, template: &'a str, budget: &mut RegexBudget) -> Result<Substitution<'a>> {
        let regex = budget.compile(pattern).map_err(|error| bad(pattern, template, error))?;
        NAME_BYTES.check(template.len()).map_err(|limit| bad(pattern, template, limit))?;
        let expander = match (template.contains('$'), template.contains('\\')) {
            (true, true) => return Err(bad(pattern, template, r"write groups as \1 or as $1, not both")),
            (true, false) => Expander::default(),
            (false, _) => Expander::python(),
        };
        // The template is checked, because a group that does not exist would silently expand to nothing.
        let advice = if regex.capture_names().flatten().next().is_some() {
            r"the regex has named groups, so the template may use only their names, as \g<name> or ${name}"
        } else {
            r"the template names a group that the regex lacks; before a letter, digit or `_`, write \g<1> or ${1}"
        };
        expander.check(template, &regex).map_err(|_| bad(pattern, template, advice))?;
        Ok(Substitution { pattern, template, regex, expander })
    }

    /// The new name, or `None` if the regex does not match.
    fn apply(&self, name: &str) -> Result<Option<String>> {
        let mut has_matched = false;
        let mut added = 0;
        let replaced = self.regex.try_replacen(name, 0, |found: &Captures<str>| {
            has_matched = true;
            // A name that is already too long is refused below, so further matches are not expanded.
            if NAME_BYTES.check(added).is_err() {
                return String::new();
            }
            let text = self.expander.expansion(self.template, found);
            added += text.len();
            text
        });
        let replaced = replaced.map_err(|error| bad(self.pattern, self.template, error))?;
        NAME_BYTES.check(replaced.len()).map_err(|limit| bad(self.pattern, self.template, limit))?;
        Ok(has_matched.then(|| replaced.into_owned()))
    }
}

/// Applies each of `substitutions` in turn, to the names that those before it have left.
pub fn substitute(
    substitutions: &[Substitution],
    items: &mut [Item],
    context: &mut PlanContext,
) -> Result<()> {
    if substitutions.is_empty() || items.is_empty() {
        return Ok(());
    }
    // An item waits for the next substitution that may match it, and skips all those between.
    let shortlist = Shortlist::of_regexes(substitutions, |substitution| substitution.pattern);
    let next_for = |item: &Item, first: usize| {
        let names = item.pieces.iter().map(|piece| piece.name.as_str()).chain([item.name.as_str()]);
        shortlist.of(names).find(|turn| *turn >= first)
    };
    let mut waiting = vec![Vec::new(); substitutions.len()];
    for (index, item) in items.iter().enumerate() {
        if let Some(turn) = next_for(item, 0) {
            waiting[turn].push(index);
        }
    }
    let mut dead = Vec::new();
    for (turn, substitution) in substitutions.iter().enumerate() {
        let mut has_matched = false;
        for index in std::mem::take(&mut waiting[turn]) {
            let item = &mut items[index];
            has_matched |= item.rename(|name| substitution.apply(name))?.len() < item.pieces.len();
            if let Some(next) = next_for(item, turn + 1) {
                waiting[next].push(index);
            }
        }
        if !has_matched {
            dead.push(substitution.pattern);
            if dead.len() <= MOST_REPORTED {
                context.unmatched("--sub", &[substitution.pattern], &all_names(items));
            }
        }
    }
    if dead.len() > MOST_REPORTED {
        context.unmatched("--sub", &dead[MOST_REPORTED..], &all_names(items));
    }
    Ok(())
}
