//! Four stages in one pass, against the slowest of them alone.

use std::fs;

use crate::Result;
use crate::jobs::SOURCE;
use crate::timing::{Bench, OUTPUT, print_head, print_row};

const LIMIT: f64 = 1.25;

/// Between them they touch every tensor, as the demo's stages do.
const STAGES: [(&str, &str); 4] = [
    ("rename", "kind = 'rename'\nto = 'native'"),
    ("quanto on attention", "kind = 'quantize'\ninclude = 'attention'"),
    ("MXFP8 on w2", "kind = 'quantize'\nformat = 'mxfp8'\ninclude = 'w2'"),
    ("DF11 on the rest", "kind = 'compress'\nfor = 'storage'"),
];

/// Returns whether the limit was met.
pub fn table(bench: &Bench) -> Result<bool> {
    let texts = STAGES.map(|(_, keys)| format!("[[stage]]\n{keys}\n"));
    // Alone, each stage reads what the one before wrote. The recipe after the last has them all.
    let input = |stage: usize| {
        if stage.is_multiple_of(STAGES.len()) { SOURCE.into() } else { format!("before-{stage}") }
    };
    let run =
        |stage, output: &str| bench.forge(&format!("run {} {output} --recipe {stage}.toml", input(stage)));
    for (stage, text) in texts.iter().chain([&texts.concat()]).enumerate() {
        fs::write(bench.path(&format!("{stage}.toml")), text)?;
    }
    (1..STAGES.len()).try_for_each(|next| run(next - 1, &input(next)).map(drop))?;
    let [alone @ .., chain] = bench.interleave::<5>(bench.pairs, |stage| run(stage, OUTPUT))?;
    (1..STAGES.len()).for_each(|stage| bench.remove(&input(stage)));

    let slowest = alone.iter().max_by(|a, b| a.seconds().total_cmp(&b.seconds())).ok_or("no stages")?;
    print_head("stage | seconds | over the slowest stage | at most");
    for ((name, _), series) in STAGES.iter().zip(&alone) {
        print_row(&format!("{name} | {:.2} | {:.2} | ", series.seconds(), series.over(slowest)), true);
    }
    let (seconds, ratio) = (chain.seconds(), chain.over(slowest));
    Ok(print_row(&format!("all four as one recipe | {seconds:.2} | {ratio:.2} | {LIMIT}"), ratio <= LIMIT))
}
