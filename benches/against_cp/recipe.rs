//! Times four stages in one pass against the slowest of them alone.

use std::fs;

use crate::error::Result;
use crate::jobs::SOURCE;
use crate::timing::{Bench, OUTPUT, print_head, print_row};

const LIMIT: f64 = 1.25;

struct Stage {
    name: &'static str,
    /// The stage's table in a recipe.
    toml: &'static str,
}

/// Together these stages touch every tensor, as the demo's stages do.
const STAGES: [Stage; 4] = [
    Stage { name: "rename", toml: "kind = 'rename'\nto = 'native'" },
    Stage { name: "quanto on attention", toml: "kind = 'quantize'\ninclude = 'attention'" },
    Stage { name: "MXFP8 on w2", toml: "kind = 'quantize'\nformat = 'mxfp8'\ninclude = 'w2'" },
    Stage { name: "DF11 on the rest", toml: "kind = 'compress'\nfor = 'storage'" },
];

/// Returns whether the limit was met.
pub fn table(bench: &Bench) -> Result<bool> {
    let texts = STAGES.map(|stage| format!("[[stage]]\n{}\n", stage.toml));
    // Recipes 0 to 3 hold one stage each, and read what the one before wrote. Recipe 4 holds all the stages.
    let input = |stage: usize| {
        if stage.is_multiple_of(STAGES.len()) { SOURCE.into() } else { format!("before-{stage}") }
    };
    let run =
        |stage, output: &str| bench.forge(&format!("run {} {output} --recipe {stage}.toml", input(stage)));
    for (stage, text) in texts.iter().chain([&texts.concat()]).enumerate() {
        fs::write(bench.path(&format!("{stage}.toml")), text)?;
    }
    for next in 1..STAGES.len() {
        run(next - 1, &input(next))?;
    }
    let [alone @ .., chain] = bench.interleave::<5>(bench.rounds, |stage| run(stage, OUTPUT))?;
    (1..STAGES.len()).for_each(|stage| bench.remove(&input(stage)));

    let slowest = alone.iter().max_by(|a, b| a.seconds().total_cmp(&b.seconds())).ok_or("no stages")?;
    print_head("stage | seconds | over the slowest stage | at most");
    for (Stage { name, .. }, series) in STAGES.iter().zip(&alone) {
        print_row(&format!("{name} | {:.2} | {:.2} | ", series.seconds(), series.over(slowest)), true);
    }
    let seconds = chain.seconds();
    let ratio = chain.over(slowest);
    Ok(print_row(&format!("all four as one recipe | {seconds:.2} | {ratio:.2} | {LIMIT}"), ratio <= LIMIT))
}
