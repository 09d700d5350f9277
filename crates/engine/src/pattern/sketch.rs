//! A rough form of a pattern, which matches every name that the pattern does and perhaps more.

use fancy_regex::{Assertion, Expr};

/// A pattern with choices gets a sketch for each, up to so many. Further choices count as a wildcard.
const MOST_SKETCHES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token {
    Char(char),
    /// Any one character.
    One,
    /// Any run of characters, also an empty one.
    Many,
}

/// Literal text and wildcards, which match a whole name.
#[derive(Clone, Debug, Default)]
pub struct Sketch(pub(super) Vec<Token>);

impl Sketch {
    pub fn push_text(&mut self, text: &str) {
        self.0.extend(text.chars().map(Token::Char));
    }

    /// Adds a wildcard for any text.
    pub fn push_wildcard(&mut self) {
        self.push(Token::Many);
    }

    fn push(&mut self, token: Token) {
        if token != Token::Many || self.0.last() != Some(&Token::Many) {
            self.0.push(token);
        }
    }

    /// Sketches of which at least one matches each name in which `regex` finds something.
    pub fn of_regex(regex: &str) -> Vec<Sketch> {
        let tree = Expr::parse_tree(regex).ok().filter(|tree| !tree.expr.has_descendant_or_self(is_obscure));
        let paths = tree.map_or(vec![Vec::new()], |tree| paths(&tree.expr));
        paths.iter().map(|path| Sketch::of_path(path)).collect()
    }

    fn of_path(path: &[Step]) -> Sketch {
        let mut sketch = Sketch::default();
        if path.first() != Some(&Step::Start) {
            sketch.push_wildcard();
        }
        for step in path {
            if let Step::Token(token) = step {
                sketch.push(*token);
            }
        }
        if path.last() != Some(&Step::End) {
            sketch.push_wildcard();
        }
        sketch
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Token(Token),
    Start,
    End,
}

/// Whether `expr` can end a match before the rest of the regex has had its turn.
fn is_obscure(expr: &Expr) -> bool {
    matches!(expr, Expr::BacktrackingControlVerb(_) | Expr::Absent(_))
}

/// The ways through `expr`.
fn paths(expr: &Expr) -> Vec<Vec<Step>> {
    let anything = || vec![vec![Step::Token(Token::Many)]];
    let paths = match expr {
        Expr::Assertion(Assertion::StartText) => vec![vec![Step::Start]],
        Expr::Assertion(Assertion::EndText) => vec![vec![Step::End]],
        Expr::Empty | Expr::Assertion(_) | Expr::LookAround(..) => vec![Vec::new()],
        Expr::Literal { val, casei: false } => vec![val.chars().map(Token::Char).map(Step::Token).collect()],
        Expr::Any { .. } => vec![vec![Step::Token(Token::One)]],
        Expr::Group(child) => paths(child),
        Expr::Alt(choices) => choices.iter().flat_map(paths).collect(),
        Expr::Repeat { child, lo: 0, hi: 1, .. } => [vec![Vec::new()], paths(child)].concat(),
        Expr::Concat(parts) => parts.iter().fold(vec![Vec::new()], |before, part| {
            let own = paths(part);
            let is_too_many = before.len() * own.len() > MOST_SKETCHES;
            join(before, &if is_too_many { anything() } else { own })
        }),
        _ => anything(),
    };
    if paths.len() > MOST_SKETCHES { anything() } else { paths }
}

/// Each of `before`, followed by each of `after`.
fn join(mut before: Vec<Vec<Step>>, after: &[Vec<Step>]) -> Vec<Vec<Step>> {
    let [only] = after else {
        return before
            .iter()
            .flat_map(|first| after.iter().map(move |second| [&first[..], second].concat()))
            .collect();
    };
    for path in &mut before {
        path.extend(only);
    }
    before
}
