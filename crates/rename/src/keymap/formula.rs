//! Formulas over a checkpoint's names and shapes, such as `x_embedder.weight[0] / attention_head_dim`.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use serde_json::Value;

use super::definition::Names;
use super::error::FormulaError;
use super::outline::Outline;
use super::template::{Captures, Template};

/// A product, or two products with `==` between them.
pub struct Formula {
    pub text: String,
    left: Product,
    right: Option<Product>,
}

/// Terms that are multiplied and divided from left to right.
struct Product {
    first: Term,
    rest: Vec<(Operator, Term)>,
}

#[derive(Clone, Copy)]
enum Operator {
    Times,
    /// A division, which must be exact.
    Over,
}

enum Term {
    Number(u64),
    /// A key of the config.
    Key(String),
    /// The size of a tensor along an axis.
    Side(Template, usize),
    /// The square root of such a size, which must be exact.
    Root(Template, usize),
    /// Whether there is a tensor or module of this name.
    Has(Template),
    Lacks(Template),
    /// How many numbered blocks a module has.
    Blocks(Template),
    /// The numbers for which a name with one placeholder is a tensor's.
    Numbers(Template),
}

/// What a formula is evaluated on.
pub struct Scope<'a> {
    pub outline: &'a Outline,
    /// The values of the formula's placeholders.
    pub captures: &'a Captures,
    pub key: &'a dyn Fn(&str) -> Option<u64>,
}

type Declared = IndexMap<String, Names>;

impl Formula {
    /// Operators have a space on each side, since tensors have names such as `all_x_embedder.2-1.weight`.
    pub fn new(text: &str, declared: &Declared) -> Result<Formula, FormulaError> {
        let words: Vec<&str> = text.split_whitespace().collect();
        let mut sides = words.splitn(2, |word| *word == "==");
        let product = |words| Product::new(words, text, declared);
        let left = product(sides.next().unwrap_or_default())?;
        let right = sides.next().map(product).transpose()?;
        Ok(Formula { text: text.into(), left, right })
    }

    fn terms(&self) -> impl Iterator<Item = &Term> {
        [&self.left].into_iter().chain(&self.right).flat_map(Product::terms)
    }

    /// The keys of the config that the formula reads.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.terms().filter_map(|term| if let Term::Key(key) = term { Some(key.as_str()) } else { None })
    }

    /// Fails unless each placeholder that the formula needs a value for is one of `known`.
    pub fn check_placeholders(&self, known: &BTreeSet<&str>) -> Result<(), FormulaError> {
        let mut needed = self.terms().filter_map(Term::template_to_fill).flat_map(Template::placeholders);
        match needed.find(|name| !known.contains(name)) {
            Some(name) => Err(FormulaError::Placeholder { name: name.into(), text: self.text.clone() }),
            None => Ok(()),
        }
    }

    /// Returns `None` if a tensor or key is missing, or a division leaves a remainder.
    pub fn evaluate(&self, scope: &Scope) -> Option<Value> {
        let left = self.left.evaluate(scope)?;
        match &self.right {
            Some(right) => Some((left == right.evaluate(scope)?).into()),
            None => Some(left),
        }
    }

    /// Whether the formula has a value, and that is not `false`.
    pub fn holds(&self, scope: &Scope) -> bool {
        self.evaluate(scope).is_some_and(|value| value != false)
    }
}

impl Product {
    fn new(words: &[&str], text: &str, declared: &Declared) -> Result<Product, FormulaError> {
        let malformed = || FormulaError::Malformed(text.into());
        let (first, rest) = words.split_first().ok_or_else(malformed)?;
        let step = |pair: &[&str]| match pair {
            ["*", term] => Ok((Operator::Times, Term::new(term, declared)?)),
            ["/", term] => Ok((Operator::Over, Term::new(term, declared)?)),
            _ => Err(malformed()),
        };
        let rest = rest.chunks(2).map(step).collect::<Result<_, _>>()?;
        Ok(Product { first: Term::new(first, declared)?, rest })
    }

    fn terms(&self) -> impl Iterator<Item = &Term> {
        [&self.first].into_iter().chain(self.rest.iter().map(|(_, term)| term))
    }

    fn evaluate(&self, scope: &Scope) -> Option<Value> {
        self.rest.iter().try_fold(self.first.evaluate(scope)?, |value, (operator, term)| {
            let left = value.as_u64()?;
            let right = term.evaluate(scope)?.as_u64()?;
            let result = match operator {
                Operator::Times => left.checked_mul(right),
                Operator::Over => left.checked_div(right).filter(|_| left.is_multiple_of(right)),
            };
            result.map(Value::from)
        })
    }
}

impl Term {
    fn new(word: &str, declared: &Declared) -> Result<Term, FormulaError> {
        let unknown = || FormulaError::UnknownTerm(word.into());
        let template = |name: &str| Template::new(name, declared);
        let side = |text: &str| -> Result<(Template, usize), FormulaError> {
            let (name, axis) =
                text.strip_suffix(']').and_then(|text| text.rsplit_once('[')).ok_or_else(unknown)?;
            Ok((template(name)?, axis.parse().map_err(|_| unknown())?))
        };
        if let Ok(number) = word.parse() {
            return Ok(Term::Number(number));
        }
        if word.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') {
            return Ok(Term::Key(word.into()));
        }
        match word.strip_suffix(')').and_then(|call| call.split_once('(')) {
            None => side(word).map(|(name, axis)| Term::Side(name, axis)),
            Some(("sqrt", inner)) => side(inner).map(|(name, axis)| Term::Root(name, axis)),
            Some(("has", name)) => Ok(Term::Has(template(name)?)),
            Some(("lacks", name)) => Ok(Term::Lacks(template(name)?)),
            Some(("blocks", name)) => Ok(Term::Blocks(template(name)?)),
            Some(("numbers", name)) => {
                let name = template(name)?;
                if name.placeholders().len() == 1 { Ok(Term::Numbers(name)) } else { Err(unknown()) }
            }
            Some(_) => Err(unknown()),
        }
    }

    fn template_to_fill(&self) -> Option<&Template> {
        match self {
            Term::Side(name, _) | Term::Root(name, _) => Some(name),
            Term::Has(name) | Term::Lacks(name) | Term::Blocks(name) => Some(name),
            Term::Number(_) | Term::Key(_) | Term::Numbers(_) => None,
        }
    }

    fn evaluate(&self, Scope { outline, captures, key }: &Scope) -> Option<Value> {
        let side = |name: &Template, axis: usize| outline.shape(&name.fill(captures))?.get(axis).copied();
        let value = match self {
            Term::Number(number) => (*number).into(),
            Term::Key(name) => key(name)?.into(),
            Term::Side(name, axis) => side(name, *axis)?.into(),
            Term::Root(name, axis) => {
                let size = side(name, *axis)?;
                Some(size.isqrt()).filter(|root| root * root == size)?.into()
            }
            Term::Has(name) => outline.has(&name.fill(captures)).into(),
            Term::Lacks(name) => (!outline.has(&name.fill(captures))).into(),
            Term::Blocks(name) => outline.blocks(&name.fill(captures))?.into(),
            Term::Numbers(name) => {
                let number = |tensor| name.matches(tensor)?.pop_first()?.1.parse::<u32>().ok();
                Value::from_iter(outline.names().filter_map(number).collect::<BTreeSet<_>>())
            }
        };
        Some(value)
    }
}
