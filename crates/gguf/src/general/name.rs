//! A model's id, such as `meta-llama/Llama-3.2-1B-Instruct`, taken apart by GGUF's naming convention.

use std::sync::LazyLock;

use indexmap::IndexSet;
use regex::RegexSet;

/// A field that the id does not have is empty.
#[derive(Debug, Default, PartialEq)]
pub struct ModelName<'a> {
    pub organization: &'a str,
    /// The id without the organisation.
    pub full: &'a str,
    pub basename: String,
    pub finetune: String,
    pub version: String,
    pub size_label: String,
}

/// What a word between hyphens is.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Version,
    /// A number format, such as `Q4_K` or `bf16`.
    Format,
    Size,
    /// A size as a word, such as `mini`.
    SizeWord,
    Finetune,
    /// Part of the basename if it comes before all else, and otherwise of the fine-tune.
    Other,
}

const PATTERNS: [(Role, &str); 5] = [
    (Role::Version, r"(v|iter)?[0-9]+(\.[0-9]+)*"),
    (Role::Format, r"i?q[0-9](_[a-z0-9_])*|b?fp?(16|32)"),
    (Role::Size, r"(a|[0-9]+x)?[0-9]+([._][0-9]+)?[kmbt][0-9]?"),
    (Role::SizeWord, "small|mini|medium|large|x?xl"),
    (Role::Finetune, "chat|instruct|vision|lora"),
];

const UNITS: [(char, f64); 4] = [('K', 1e3), ('M', 1e6), ('B', 1e9), ('T', 1e12)];

static WORDS: LazyLock<RegexSet> = LazyLock::new(|| {
    RegexSet::new(PATTERNS.map(|(_, pattern)| format!("(?i-u)^({pattern})$")))
        .expect("valid built-in regexes")
});

impl<'a> ModelName<'a> {
    /// `parameters` tells a size from a context length, such as `128k`. It is 0 if it is not known.
    pub fn parse(id: &'a str, parameters: u64) -> ModelName<'a> {
        // With a space, it is a title and no id.
        if id.contains(' ') {
            return ModelName { full: id, ..ModelName::default() };
        }
        let (owner, full) = id.split_once('/').unwrap_or(("", id));
        let organization = if owner.starts_with('.') { "" } else { owner };
        let texts = full.split('-').filter(|text| !text.is_empty());
        let mut words: Vec<_> = texts.enumerate().map(|(at, text)| word(text, at == 0, parameters)).collect();
        let has_size = words.iter().any(|(role, _)| *role == Role::Size);
        for (role, _) in words.iter_mut().filter(|(role, _)| *role == Role::SizeWord) {
            *role = if has_size { Role::Other } else { Role::Size };
        }

        // The basename is the leading words and the versions among them, as in `Llama-3-Taiwan`.
        let is_name =
            |(role, text): &(Role, String)| *role == Role::Other && text.starts_with(char::is_alphabetic);
        let leading = words.iter().take_while(|word| is_name(word) || word.0 == Role::Version).count();
        let mut end = leading;
        if leading == words.len() {
            end = words.iter().rposition(is_name).map_or(0, |last| last + 1);
        }
        let (basename, rest) = words.split_at(end);
        let texts_of = |roles: &[Role]| -> Vec<&str> {
            rest.iter().filter(|(role, _)| roles.contains(role)).map(|(_, text)| text.as_str()).collect()
        };
        let sizes: IndexSet<&str> = texts_of(&[Role::Size]).into_iter().collect();
        let mut name = ModelName {
            organization,
            full,
            basename: String::new(),
            finetune: texts_of(&[Role::Finetune, Role::Other]).join("-"),
            version: texts_of(&[Role::Version]).join("-"),
            size_label: Vec::from_iter(sizes).join("-"),
        };
        // An id with nothing but a basename does not follow the convention.
        if rest.iter().any(|(role, _)| *role != Role::Format) {
            name.basename = basename.iter().map(|(_, text)| text.as_str()).collect::<Vec<_>>().join("-");
        }
        name
    }
}

/// The role of a word, and its usual spelling.
fn word(text: &str, is_first: bool, parameters: u64) -> (Role, String) {
    match WORDS.matches(text).iter().next().map(|index| PATTERNS[index].0) {
        Some(role @ (Role::Version | Role::Format)) => (role, text.into()),
        Some(Role::Size) if !is_first => size(text, parameters),
        Some(role) if !is_first => (role, text.into()),
        _ => (Role::Other, text.into()),
    }
}

/// Spells `1b7` and `1_7b` as `1.7B`. A number far from the count of `parameters` is taken for a context length.
fn size(text: &str, parameters: u64) -> (Role, String) {
    let text = text.replace('_', ".");
    let (whole, after) = text.split_at(text.rfind(char::is_alphabetic).unwrap_or_default());
    let (unit, tenths) = after.split_at(1);
    let number = if tenths.is_empty() { whole.into() } else { format!("{whole}.{tenths}") };
    let unit = unit.to_uppercase();
    let scale = UNITS.iter().find(|(letter, _)| unit.starts_with(*letter)).map_or(1.0, |(_, scale)| *scale);
    let is_far = |value: f64| (value * scale - parameters as f64).abs() > parameters as f64 * 0.875;
    if parameters > 0 && number.parse().is_ok_and(is_far) {
        (Role::Finetune, number + &unit.to_lowercase())
    } else {
        (Role::Size, number + &unit)
    }
}

/// Makes spaces of hyphens, and capitalises each word that has no capital and is no number or version.
pub fn title(id: &str) -> String {
    let capitalised = |word: &str| {
        let is_number = |text: &str| text.starts_with(|first: char| first.is_ascii_digit());
        let is_version = word.strip_prefix('v').is_some_and(|rest| {
            rest.split('.').all(|part| is_number(part) && part.bytes().all(|digit| digit.is_ascii_digit()))
        });
        if is_number(word) || is_version || word.contains(char::is_uppercase) {
            return word.to_owned();
        }
        let runs = word.split_inclusive(|character: char| !character.is_alphabetic());
        runs.flat_map(|run| run.chars().take(1).flat_map(char::to_uppercase).chain(run.chars().skip(1)))
            .collect()
    };
    id.replace('-', " ").split_whitespace().map(capitalised).collect::<Vec<_>>().join(" ")
}

/// A count to two digits or more, with its unit: `1.2B`, `135M`.
pub fn rounded_count(count: u64) -> String {
    let (unit, scale) = UNITS.into_iter().rfind(|(_, scale)| count as f64 > *scale).unwrap_or(UNITS[0]);
    let scaled = count as f64 / scale;
    let decimals = match scaled.round_ties_even() {
        ..1.0 => 2,
        ..10.0 => 1,
        _ => 0,
    };
    format!("{scaled:.decimals$}{unit}")
}
