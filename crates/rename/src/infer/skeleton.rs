//! Tells the numbers in a name that count layers or experts from those that are part of a module's name.

use std::collections::{BTreeSet, HashMap};

use ckptforge_engine::names;

/// A name, cut at each number that is an index.
#[derive(Clone)]
pub struct Skeleton {
    /// The texts before, between and after the numbers.
    pub texts: Vec<String>,
    pub numbers: Vec<u32>,
}

/// What lies beneath the segments that have one place in the names, and differ only in their number.
#[derive(Default)]
struct List<'a> {
    numbers: BTreeSet<u32>,
    /// A module that was seen beneath each number.
    modules: HashMap<u32, &'a str>,
    has_blocks: bool,
}

impl List<'_> {
    /// `blocks.0` holds several modules, and `heads.0` has a sibling, while `to_out.0` does neither. A number
    /// that ends a word, as in `h0`, must hold several modules and start at 0, which `attn1` does not.
    fn is_counted(&self, is_whole_segment: bool) -> bool {
        if is_whole_segment {
            self.has_blocks || self.numbers.len() > 1
        } else {
            self.has_blocks && self.numbers.contains(&0)
        }
    }
}

/// A number that ends a segment.
struct Place {
    /// The name up to the number, with `*` for earlier ones.
    list: String,
    digits: std::ops::Range<usize>,
    number: u32,
}

fn places(name: &str) -> Vec<Place> {
    let mut places = Vec::new();
    let mut list = String::new();
    let mut start = 0;
    for segment in name.split('.') {
        let word = segment.trim_end_matches(|letter: char| letter.is_ascii_digit());
        match names::number(&segment[word.len()..]) {
            Some(number) => {
                list += word;
                places.push(Place {
                    list: list.clone(),
                    digits: start + word.len()..start + segment.len(),
                    number,
                });
                list += "*.";
            }
            None => list = format!("{list}{segment}."),
        }
        start += segment.len() + 1;
    }
    places
}

/// The skeleton of each of `names`, which are all the names of one model.
pub fn skeletons(names: &[&str]) -> Vec<Skeleton> {
    let mut lists: HashMap<String, List> = HashMap::new();
    for name in names {
        for Place { list, digits, number } in places(name) {
            let list = lists.entry(list).or_default();
            list.numbers.insert(number);
            let module = names::parent(&name[digits.end..]).unwrap_or_default();
            list.has_blocks |= *list.modules.entry(number).or_insert(module) != module;
        }
    }
    let skeleton = |name: &&str| {
        let mut skeleton = Skeleton { texts: Vec::new(), numbers: Vec::new() };
        let mut start = 0;
        for Place { list, digits, number } in places(name) {
            if lists[&list].is_counted(list.is_empty() || list.ends_with('.')) {
                skeleton.texts.push(name[start..digits.start].into());
                skeleton.numbers.push(number);
                start = digits.end;
            }
        }
        skeleton.texts.push(name[start..].into());
        skeleton
    };
    names.iter().map(skeleton).collect()
}
