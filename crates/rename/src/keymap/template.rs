//! A name with placeholders, which matches whole names and can be filled in again.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::limits::{NAME_BYTES, WILDCARDS};
use ckptforge_engine::{Shortlist, Sketch, names};
use indexmap::IndexMap;

use super::definition::Names;
use super::error::TemplateError;
use super::index::Linear;

/// Most names fail a template at its last few letters, so up to this many are faster tried in turn.
pub const FEW_TEMPLATES: usize = 256;

/// What each placeholder stands for.
pub type Captures = BTreeMap<String, String>;

#[derive(Clone)]
enum Token {
    Literal(String),
    Placeholder(String, Kind),
}

#[derive(Clone)]
enum Kind {
    Number(Linear),
    Segment,
    Segments,
    Choice(Vec<String>),
}

impl Kind {
    /// Whether it can match one name in more than one way.
    fn is_wildcard(&self) -> bool {
        match self {
            Kind::Number(_) => false,
            Kind::Segment | Kind::Segments => true,
            Kind::Choice(choices) => {
                let mut sorted = Vec::from_iter(choices);
                sorted.sort();
                sorted.windows(2).any(|pair| pair[1].starts_with(pair[0]))
            }
        }
    }
}

#[derive(Clone)]
pub struct Template {
    pub text: String,
    tokens: Vec<Token>,
}

impl Template {
    /// Parses a name such as `layers.{n}.mlp`. A placeholder that is not in `declared` matches a number.
    pub fn new(text: &str, declared: &IndexMap<String, Names>) -> Result<Template, TemplateError> {
        NAME_BYTES.check(text.len()).map_err(|limit| TemplateError::TooLong { text: text.into(), limit })?;
        let mut tokens = Vec::new();
        let mut rest = text;
        while let Some((literal, opened)) = rest.split_once('{') {
            let (inner, after) =
                opened.split_once('}').ok_or_else(|| TemplateError::Unclosed(text.into()))?;
            rest = after;
            let bad_name = || TemplateError::BadName { name: inner.into(), text: text.into() };
            let (name, linear) = Linear::parse(inner).ok_or_else(bad_name)?;
            let kind = match declared.get(name) {
                None => Kind::Number(linear),
                Some(_) if linear != Linear::IDENTITY => return Err(TemplateError::NotANumber(name.into())),
                Some(Names::Many(choices)) => Kind::Choice(choices.clone()),
                Some(Names::One(glob)) if glob == "*" => Kind::Segment,
                Some(Names::One(glob)) if glob == "**" => Kind::Segments,
                Some(_) => return Err(TemplateError::BadDeclaration(name.into())),
            };
            tokens.extend([Token::Literal(literal.into()), Token::Placeholder(name.into(), kind)]);
        }
        tokens.push(Token::Literal(rest.into()));
        let wildcards =
            tokens.iter().filter(|token| matches!(token, Token::Placeholder(_, kind) if kind.is_wildcard()));
        WILDCARDS
            .check(wildcards.count())
            .map_err(|limit| TemplateError::TooManyWildcards { text: text.into(), limit })?;
        if tokens.iter().any(|token| matches!(token, Token::Literal(literal) if literal.contains('*'))) {
            return Err(TemplateError::Star(text.into()));
        }
        Ok(Template { text: text.into(), tokens })
    }

    pub fn placeholders(&self) -> BTreeSet<&str> {
        self.tokens
            .iter()
            .filter_map(
                |token| if let Token::Placeholder(name, _) = token { Some(name.as_str()) } else { None },
            )
            .collect()
    }

    pub fn sketch(&self) -> Sketch {
        let mut sketch = Sketch::default();
        for token in &self.tokens {
            match token {
                Token::Literal(literal) => sketch.push_text(literal),
                Token::Placeholder(..) => sketch.push_wildcard(),
            }
        }
        sketch
    }

    pub fn matches(&self, name: &str) -> Option<Captures> {
        // Names differ most at their ends, so this rejects most of them cheaply.
        if matches!(self.tokens.last(), Some(Token::Literal(end)) if !name.ends_with(end)) {
            return None;
        }
        let mut found = Vec::new();
        match_from(&self.tokens, name, &mut found)
            .then(|| found.into_iter().map(|(name, value)| (name.into(), value.into_owned())).collect())
    }

    /// Whether the arithmetic on each of these `captures` gives a number that a name can have.
    pub fn can_fill(&self, captures: &Captures) -> bool {
        self.tokens.iter().all(|token| match token {
            Token::Placeholder(name, Kind::Number(linear)) if *linear != Linear::IDENTITY => {
                captures.get(name).is_none_or(|value| computed(*linear, value).is_some())
            }
            _ => true,
        })
    }

    /// Whether some value of `placeholder` would give a negative number.
    pub fn subtracts_from(&self, placeholder: &str) -> bool {
        self.tokens.iter().any(|token| match token {
            Token::Placeholder(name, Kind::Number(linear)) => {
                name == placeholder && (linear.factor < 0 || linear.offset < 0)
            }
            _ => false,
        })
    }

    /// `captures` must have every placeholder.
    pub fn fill(&self, captures: &Captures) -> String {
        let text = |token: &Token| match token {
            Token::Literal(literal) => literal.clone(),
            Token::Placeholder(name, Kind::Number(linear)) if *linear != Linear::IDENTITY => {
                computed(*linear, &captures[name]).unwrap_or(u32::MAX).to_string()
            }
            Token::Placeholder(name, _) => captures[name].clone(),
        };
        self.tokens.iter().map(text).collect()
    }
}

/// A list of templates of any length.
pub struct Templates {
    pub all: Vec<Template>,
    shortlist: Shortlist,
}

impl Templates {
    pub fn new<'a>(
        texts: impl IntoIterator<Item = &'a String>,
        declared: &IndexMap<String, Names>,
    ) -> Result<Templates, TemplateError> {
        let all: Vec<_> =
            texts.into_iter().map(|text| Template::new(text, declared)).collect::<Result<_, _>>()?;
        Ok(Templates {
            shortlist: Shortlist::new(&all, FEW_TEMPLATES, |template| vec![template.sketch()]),
            all,
        })
    }

    /// The index of each template that matches, with its captures.
    pub fn matching(&self, name: &str) -> impl Iterator<Item = (usize, Captures)> {
        self.shortlist.of([name]).filter_map(move |index| Some((index, self.all[index].matches(name)?)))
    }

    pub fn any_matches(&self, name: &str) -> bool {
        self.matching(name).next().is_some()
    }
}

fn computed(linear: Linear, value: &str) -> Option<u32> {
    linear.apply(value.parse().ok()?)
}

/// Whether `tokens` match all of `text`, with backtracking. On success, `found` has gained their captures.
fn match_from<'a>(tokens: &'a [Token], text: &'a str, found: &mut Vec<(&'a str, Cow<'a, str>)>) -> bool {
    let (name, kind) = match tokens.first() {
        None => return text.is_empty(),
        Some(Token::Literal(literal)) => {
            return text.strip_prefix(literal).is_some_and(|rest| match_from(&tokens[1..], rest, found));
        }
        Some(Token::Placeholder(name, kind)) => (name.as_str(), kind),
    };
    let mut take = |len: usize| {
        let (spelt, rest) = text.split_at(len);
        let value = match kind {
            Kind::Number(linear) if *linear != Linear::IDENTITY => {
                let Some(value) = names::number(spelt).and_then(|number| linear.invert(number)) else {
                    return false;
                };
                Cow::Owned(value.to_string())
            }
            _ => Cow::Borrowed(spelt),
        };
        let agrees = found.iter().all(|(known, earlier)| *known != name || *earlier == value);
        if len == 0 || !agrees {
            return false;
        }
        found.push((name, value));
        let is_match = match_from(&tokens[1..], rest, found);
        if !is_match {
            found.pop();
        }
        is_match
    };
    let mut segment_ends = text.match_indices('.').map(|(dot, _)| dot).chain([text.len()]);
    match kind {
        Kind::Number(_) => {
            let digits = text.bytes().take_while(u8::is_ascii_digit).count();
            names::number(&text[..digits]).is_some() && take(digits)
        }
        Kind::Segment => {
            (1..=segment_ends.next().unwrap_or(0)).rev().filter(|len| text.is_char_boundary(*len)).any(take)
        }
        Kind::Segments => segment_ends.any(take),
        Kind::Choice(choices) => {
            choices.iter().filter(|choice| text.starts_with(*choice)).any(|choice| take(choice.len()))
        }
    }
}
