//! Finds the few entries of a long list that may match a name, in time that does not grow with the list.
//!
//! The entries' sketches share a trie, which a name walks once. A set of regexes would do the same, but its size is
//! limited, and it has neither look-around nor a key map's placeholders.

use std::collections::HashMap;

use super::sketch::{Sketch, Token};

/// Up to this many regexes, trying each costs less than the trie.
const FEW_REGEXES: usize = 16;

/// The rest of a longer sketch counts as a wildcard, which bounds the memory that an entry takes.
const MOST_TOKENS: usize = 192;

/// The root is no node's child, so its number also stands for "none".
const ROOT: u32 = 0;

struct Node {
    token: Token,
    first_child: u32,
    next_sibling: u32,
}

/// Without a trie, every entry is on every name's shortlist.
#[derive(Default)]
pub struct Shortlist {
    count: usize,
    trie: Option<Trie>,
}

impl Shortlist {
    /// `sketches_of` is called for each of `entries`, unless there are no more than `few`.
    pub fn new<T>(entries: &[T], few: usize, sketches_of: impl Fn(&T) -> Vec<Sketch>) -> Shortlist {
        let trie = (entries.len() > few).then(|| {
            let root = Node { token: Token::One, first_child: ROOT, next_sibling: ROOT };
            let mut trie = Trie { nodes: vec![root], ends: HashMap::new() };
            for (index, entry) in entries.iter().enumerate() {
                for sketch in sketches_of(entry) {
                    trie.insert(&sketch.0, index);
                }
            }
            trie
        });
        Shortlist { count: entries.len(), trie }
    }

    /// For entries that each search a name with a regex.
    pub fn of_regexes<T>(entries: &[T], regex_of: impl Fn(&T) -> &str) -> Shortlist {
        Shortlist::new(entries, FEW_REGEXES, |entry| Sketch::of_regex(regex_of(entry)))
    }

    /// The indices of the entries that may match one of `names`, in order. No other entry does.
    pub fn of<'a, N: IntoIterator<Item = &'a str>>(&self, names: N) -> impl Iterator<Item = usize> + use<N> {
        let mut found = Vec::new();
        let Some(trie) = &self.trie else { return (0..self.count).chain(found) };
        for name in names {
            found.extend(trie.walk(name).iter().filter_map(|node| trie.ends.get(node)).flatten());
        }
        found.sort_unstable();
        found.dedup();
        (0..0).chain(found)
    }
}

struct Trie {
    nodes: Vec<Node>,
    /// The entries whose sketches end at each node.
    ends: HashMap<u32, Vec<usize>>,
}

impl Trie {
    fn token(&self, node: u32) -> Token {
        self.nodes[node as usize].token
    }

    fn children(&self, node: u32) -> impl Iterator<Item = u32> {
        let existing = |node: u32| Some(node).filter(|node| *node != ROOT);
        let first = existing(self.nodes[node as usize].first_child);
        std::iter::successors(first, move |child| existing(self.nodes[*child as usize].next_sibling))
    }

    fn insert(&mut self, tokens: &[Token], entry: usize) {
        let rest = (tokens.len() > MOST_TOKENS).then_some(&Token::Many);
        let mut node = ROOT;
        for &token in tokens.iter().take(MOST_TOKENS).chain(rest) {
            let known = self.children(node).find(|child| self.token(*child) == token);
            node = known.unwrap_or_else(|| {
                let child = self.nodes.len() as u32;
                let next_sibling = std::mem::replace(&mut self.nodes[node as usize].first_child, child);
                self.nodes.push(Node { token, first_child: ROOT, next_sibling });
                child
            });
        }
        self.ends.entry(node).or_default().push(entry);
    }

    /// The nodes that the whole of `name` leads to.
    fn walk(&self, name: &str) -> Vec<u32> {
        let mut reached = Vec::new();
        let mut next = Vec::new();
        self.enter(ROOT, &mut reached);
        for letter in name.chars() {
            for node in reached.drain(..) {
                if self.token(node) == Token::Many {
                    next.push(node);
                }
                for child in self.children(node) {
                    if [Token::Char(letter), Token::One].contains(&self.token(child)) {
                        self.enter(child, &mut next);
                    }
                }
            }
            next.sort_unstable();
            next.dedup();
            std::mem::swap(&mut reached, &mut next);
        }
        reached
    }

    /// Adds `node`, and the wildcards after it, which may match nothing.
    fn enter(&self, node: u32, reached: &mut Vec<u32>) {
        let wildcard = |node: &u32| self.children(*node).find(|child| self.token(*child) == Token::Many);
        reached.extend(std::iter::successors(Some(node), wildcard));
    }
}

#[cfg(test)]
mod tests {
    use fancy_regex::Regex;

    use super::*;

    #[test]
    fn every_regex_that_matches_is_on_the_shortlist() {
        let parts = [
            "a",
            "b",
            "é",
            r"\.",
            ".",
            ".*",
            "a+",
            "b?",
            "(a|bb)",
            "(?:^|b)",
            "[ab]",
            r"\d",
            "^",
            "$",
            r"\b",
            "(?!a)",
            "(?<=a)",
            "(?i:A)",
            "(a|b|1){2}",
            r"(.)\1",
            "|",
            "(?m:$)",
            r"\K",
            "(?>a|ab)",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |parts: &[&str], most: usize| -> String {
            (0..random.usize(..=most)).map(|_| parts[random.usize(..parts.len())]).collect()
        };
        let regexes: Vec<Regex> = (0..300).filter_map(|_| Regex::new(&text(&parts, 7)).ok()).collect();
        let shortlist = Shortlist::of_regexes(&regexes, Regex::as_str);
        let mut passed_over = 0;
        for _ in 0..300 {
            let name = text(&["a", "b", "é", ".", "1", "\n"], 6);
            let listed: Vec<usize> = shortlist.of([name.as_str()]).collect();
            for (_, regex) in regexes.iter().enumerate().filter(|(index, _)| !listed.contains(index)) {
                assert!(!regex.is_match(&name).unwrap(), "{regex} matches {name:?}");
                passed_over += 1;
            }
        }
        assert!(passed_over > 10_000);
    }

    #[test]
    fn a_name_meets_only_its_own_entry_in_a_long_list() {
        let name = |index: usize| format!("model.layers.{}.mlp.experts.{}.up_proj", index / 50, index % 50);
        let forms: [fn(String) -> String; 3] = [
            |name| format!("^{name}$"),
            |name| name.replace('.', r"\.").replace("up_", "(gate|up)_"),
            |name| {
                name.replace("model", ".*")
                    .replace("mlp", r"\w+")
                    .replace("s.", r"s\.")
                    .replace(r".\w", r"\.\w")
            },
        ];
        for form in forms {
            let regexes: Vec<String> = (0..2000).map(|index| form(name(index))).collect();
            let shortlist = Shortlist::of_regexes(&regexes, String::as_str);
            for (index, regex) in regexes.iter().enumerate() {
                assert!(shortlist.of([name(index).as_str()]).eq([index]), "{regex}");
            }
        }
    }

    #[test]
    fn a_sketch_that_is_cut_short_still_matches() {
        let names: Vec<String> = (0..20).map(|index| format!("{}{index}", "a".repeat(300))).collect();
        assert_eq!(Shortlist::of_regexes(&names, String::as_str).of([names[3].as_str()]).count(), 20);
    }
}
