//! Finds a model's weights by the names that an adapter gives them.

use std::cell::OnceCell;
use std::collections::HashMap;

use crate::changes::Parameter;
use crate::spellings::{Address, SPELLINGS};

/// Weights by their spellings. A spelling that two weights share leads to neither.
type Table<'a> = HashMap<String, Option<&'a str>>;

pub(crate) struct Index<'a> {
    dotted: Table<'a>,
    underscored: OnceCell<Table<'a>>,
}

impl<'a> Index<'a> {
    /// Each entry is a spelling, and the name of the weight that it stands for.
    pub fn new(entries: impl IntoIterator<Item = (String, &'a str)>) -> Index<'a> {
        let entries = entries.into_iter().map(|(spelling, weight)| (spelling, Some(weight)));
        Index { dotted: table(entries), underscored: OnceCell::new() }
    }

    pub fn find(&self, address: &Address, parameter: Parameter) -> Option<&'a str> {
        match parameter {
            Parameter::Weight => {
                SPELLINGS.weight_endings.iter().find_map(|ending| self.find_ending(address, ending))
            }
            Parameter::Bias => self.find_ending(address, ".bias"),
            Parameter::Itself => self.find_ending(address, ""),
        }
    }

    /// The weight whose name is `address` and then `ending`.
    pub fn find_ending(&self, address: &Address, ending: &str) -> Option<&'a str> {
        let spell = |text: &str| if address.is_underscored { text.replace('.', "_") } else { text.into() };
        let names = if address.is_underscored {
            let respell = |(spelling, weight): (&String, &Option<&'a str>)| (spell(spelling), *weight);
            self.underscored.get_or_init(|| table(self.dotted.iter().map(respell)))
        } else {
            &self.dotted
        };
        let find = |module: &str| {
            let mut name = spell(&format!("{module}{ending}"));
            let mut respellings = SPELLINGS.respellings.iter();
            loop {
                if let Some(weight) = names.get(&name) {
                    return *weight;
                }
                let (old, new) = respellings.next()?;
                name = name.replace(&spell(old), &spell(new));
            }
        };
        // What looks like a component's prefix may be the model's own, as `transformer.` is in GPT-2.
        find(&address.whole).or_else(|| find(address.within_component()))
    }
}

fn table<'a>(entries: impl Iterator<Item = (String, Option<&'a str>)>) -> Table<'a> {
    let mut table = Table::new();
    for (spelling, weight) in entries {
        let known = table.entry(spelling).or_insert(weight);
        if *known != weight {
            *known = None;
        }
    }
    table
}
