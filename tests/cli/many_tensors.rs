//! Models with very many small tensors.

use safetensors::Dtype;

use crate::support::{Sandbox, model_of, report_of};

fn expert_weight(index: usize) -> String {
    let projection = ["gate", "up", "down"][index % 3];
    format!("model.layers.{}.mlp.experts.{}.{projection}_proj.weight", index / 750, index % 750 / 3)
}

/// Small tensors are written several at a time, unless a block is too small to hold two.
#[test]
fn tensors_that_are_written_together_get_the_bytes_that_they_get_alone() {
    let sandbox = Sandbox::with(&model_of((0..1500).map(expert_weight), &[4, 32]));
    for (number, job) in ["cast --dtype f16", "quantize", "quantize --format nvfp4"].into_iter().enumerate() {
        sandbox.ok(&format!("{job} src together{number}"));
        let mut alone = sandbox.command(&format!("{job} src alone{number}"));
        alone.env("CKPTFORGE_BLOCK_BYTES", "64");
        report_of(alone, 0);
        assert_eq!(
            sandbox.contents(&format!("together{number}")),
            sandbox.contents(&format!("alone{number}"))
        );
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_weight_takes_little_memory_however_many_tensors_store_it() {
    const WEIGHTS: usize = 21_000;
    const FIXED_KIB: usize = 12 << 10;
    const BYTES_FOR_EACH: usize = 1400;
    let weights = Vec::from_iter((0..WEIGHTS).map(|index| (expert_weight(index), Dtype::BF16, vec![2, 32])));
    let sandbox = Sandbox::new();
    sandbox.save_sparse("model.safetensors", &weights);
    // A child's peak RSS starts at that of the tests' process, so the limit is on what it may allocate, in KiB.
    let limit = FIXED_KIB + WEIGHTS * BYTES_FOR_EACH / 1024;
    sandbox.write("limited.sh", format!("ulimit -d {limit} && exec \"$@\""));
    for (format, tensors) in [("quanto", 4), ("nvfp4", 3)] {
        let mut command = sandbox.program("sh", "limited.sh");
        command.arg(env!("CARGO_BIN_EXE_ckptforge"));
        command.args(["quantize", "model.safetensors", format, "--format", format, "--threads", "1"]);
        assert_eq!(report_of(command, 0)["output"]["tensors"], WEIGHTS * tensors);
    }
}
