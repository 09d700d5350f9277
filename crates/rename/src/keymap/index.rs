//! Arithmetic on the number in a name, such as `{layer+1}`, `{2*layer-1}` or `{3-level}`.

use std::sync::LazyLock;

use fancy_regex::Regex;

/// The number in a name is `factor` times the placeholder's value, plus `offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Linear {
    pub factor: i64,
    pub offset: i64,
}

impl Linear {
    pub const IDENTITY: Linear = Linear { factor: 1, offset: 0 };

    /// Reads what stands between braces, and returns the placeholder's name too.
    pub fn parse(text: &str) -> Option<(&str, Linear)> {
        Linear::parse_falling(text).or_else(|| Linear::parse_rising(text))
    }

    /// Reads a number that counts down, such as `3-level`.
    fn parse_falling(text: &str) -> Option<(&str, Linear)> {
        let (start, subtracted) = text.split_once('-')?;
        let start: u32 = start.trim_end().parse().ok()?;
        let (name, Linear { factor, offset }) = Linear::parse_rising(subtracted.trim_start())?;
        let is_name = !name.starts_with(|letter: char| letter.is_ascii_digit());
        (is_name && offset == 0).then_some((name, Linear { factor: -factor, offset: start.into() }))
    }

    fn parse_rising(text: &str) -> Option<(&str, Linear)> {
        static SYNTAX: LazyLock<Regex> = LazyLock::new(|| {
            let factor = "[1-9][0-9]{0,5}";
            let syntax =
                format!(r"^(?:({factor}) *\* *)?(\w+)(?: *\* *({factor}))?(?: *([+-]) *([0-9]{{1,9}}))?$");
            Regex::new(&syntax).expect("a valid regex")
        });
        let found = SYNTAX.captures(text).ok()??;
        let number = |group: usize| found.get(group).and_then(|digits| digits.as_str().parse::<i64>().ok());
        let sign = if found.get(4).is_some_and(|sign| sign.as_str() == "-") { -1 } else { 1 };
        let factor = number(1).or(number(3)).unwrap_or(1);
        let is_doubled = number(1).and(number(3)).is_some();
        let linear = Linear { factor, offset: sign * number(5).unwrap_or(0) };
        Some((found.get(2)?.as_str(), linear)).filter(|_| !is_doubled)
    }

    /// The number in the name. Returns `None` if it would be negative or too large.
    pub fn apply(self, value: u32) -> Option<u32> {
        (self.factor * i64::from(value) + self.offset).try_into().ok()
    }

    /// The value that gives `number`, if there is one.
    pub fn invert(self, number: u32) -> Option<u32> {
        let scaled = i64::from(number) - self.offset;
        (scaled / self.factor).try_into().ok().filter(|_| scaled % self.factor == 0)
    }

    /// As a map spells it, braces included. The factor must be positive.
    pub fn spell(self, name: &str) -> String {
        let factor = if self.factor == 1 { String::new() } else { format!("{}*", self.factor) };
        let offset = if self.offset == 0 { String::new() } else { format!("{:+}", self.offset) };
        format!("{{{factor}{name}{offset}}}")
    }
}
