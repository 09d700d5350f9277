//! What the GPU commands do with no GPU. `tests/interop/test_gpu.py` runs them on a stand-in driver.

use crate::support::*;

#[test]
fn with_no_device_they_fail_and_never_fall_back() {
    let sandbox = Sandbox::with(&llama());
    for line in ["gpu-check", "verify src --against src --device cuda"] {
        // Where there is a driver, this hides its devices.
        let output = sandbox.command(line).env("CUDA_VISIBLE_DEVICES", "-1").output().unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(3), 0));
        assert_says(&String::from_utf8_lossy(&output.stderr), &["error: ", "CUDA driver"]);
    }
}

#[test]
fn a_wrong_official_ptx_is_bad_input() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("other.ptx", ".version 8.2\n.visible .entry decode(.param .u64 only) { ret; }");
    for file in ["absent.ptx", "other.ptx", "src", "src/model.safetensors"] {
        sandbox.refuses(&format!("gpu-check --official-ptx {file}"), &[file, "dfloat11 package"]);
    }
    sandbox.refuses("verify src --official-ptx other.ptx", &["needs --device cuda"]);
}
