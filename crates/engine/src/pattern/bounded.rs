//! Regexes from files and flags, compiled only if they are cheap enough.

use ckptforge_store::limits::{BACKTRACKS, Exceeded, REGEX_BYTES, REGEX_COST, REGEX_LIST_COST};
use fancy_regex::{Expr, Regex, RegexBuilder};

// Costs are in units of one literal character. Every regex has the base cost, and each class or `.` adds its own.
const BASE_COST: u64 = 100;
const CLASS_COST: u64 = 1000;
const ANY_COST: u64 = 10;

#[derive(Debug, thiserror::Error)]
pub enum RegexError {
    #[error(transparent)]
    Syntax(#[from] fancy_regex::Error),
    #[error(transparent)]
    Limit(#[from] Exceeded),
}

/// The cost of the regexes of one list, which are all in memory together.
#[derive(Default)]
pub struct RegexBudget {
    spent: u64,
}

impl RegexBudget {
    /// Whether a regex that is within its own limit might no longer fit.
    pub fn is_nearly_spent(&self) -> bool {
        self.spent + BASE_COST + REGEX_COST.most > REGEX_LIST_COST.most
    }

    pub fn compile(&mut self, regex: &str) -> Result<Regex, RegexError> {
        let cost = cost(&parse(regex)?);
        REGEX_COST.check(cost)?;
        self.spent += BASE_COST + cost;
        REGEX_LIST_COST.check(self.spent)?;
        Ok(RegexBuilder::new(regex).backtrack_limit(BACKTRACKS.most as usize).build()?)
    }
}

pub(super) fn parse(regex: &str) -> Result<Expr, RegexError> {
    REGEX_BYTES.check(regex.len())?;
    Ok(Expr::parse_tree(regex)?.expr)
}

fn cost(expr: &Expr) -> u64 {
    match expr {
        Expr::Delegate { .. } => CLASS_COST,
        Expr::Any { .. } => ANY_COST,
        // Subroutine calls are expanded, and can recurse without end. Python's syntax has none to support.
        Expr::SubroutineCall(_) => u64::MAX,
        Expr::Repeat { child, lo, hi, .. } => {
            let copies = if *hi == usize::MAX { lo } else { hi.max(lo) };
            cost(child).saturating_mul((*copies).max(1) as u64)
        }
        _ => expr.children_iter().map(cost).fold(1, u64::saturating_add),
    }
}
