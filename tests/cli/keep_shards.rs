//! `rename --keep-shards`.

use safetensors::{Dtype, SafeTensors};

use crate::support::*;

const FILES: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

/// Two shards whose tensors are in another order than their new names.
fn save_shards(sandbox: &Sandbox, folder: &str) {
    for (file, names) in FILES.iter().zip([["z.a", "z.b", "z.c"], ["a.a", "a.b", "a.c"]]) {
        let tensors = names.map(|name| (name.to_owned(), Tensor::noise(name, Dtype::BF16, &[1001, 1500])));
        sandbox.save(&format!("{folder}/{file}"), &tensors.into());
    }
}

const RENAME: &str = r"--keep-shards --sub \.a$ .last --verify";

/// Where a file's data starts, and the data.
fn data(sandbox: &Sandbox, file: &str) -> (usize, Vec<u8>) {
    let bytes = sandbox.read(file);
    let start = 8 + SafeTensors::read_metadata(&bytes).unwrap().0;
    (start, bytes[start..].to_vec())
}

#[test]
fn each_file_keeps_its_data_at_the_same_place_within_a_block() {
    let sandbox = Sandbox::new();
    save_shards(&sandbox, "src");
    assert!(sandbox.ok(&format!("rename src out {RENAME}"))["cloned_bytes"].is_u64());
    for file in FILES {
        let (old_start, old) = data(&sandbox, &format!("src/{file}"));
        let (new_start, new) = data(&sandbox, &format!("out/{file}"));
        assert!(old == new && old_start % 4096 == new_start % 4096);
    }
    assert_eq!(sandbox.json("out/model.safetensors.index.json")["weight_map"]["z.last"], FILES[0]);
    assert_eq!(sandbox.load("out")["z.last"], sandbox.load("src")["z.a"]);
}

#[test]
fn the_tensors_are_those_of_any_rename() {
    let mut model = llama();
    model.extend([
        ("odd".into(), Tensor::noise("odd", Dtype::U8, &[3])),
        ("empty".into(), Tensor::noise("", Dtype::F32, &[0])),
    ]);
    let sandbox = Sandbox::with(&model);
    sandbox.ok("rename src sharded --max-shard-size 30KB");
    for destination in ["out", "out.safetensors"] {
        let rename = "--to native --param head_dim=16 --unmapped keep --drop layers.0.mlp --force";
        sandbox.ok(&format!("rename sharded {destination} {rename} --keep-shards --verify"));
        sandbox.ok(&format!("rename sharded plain {rename}"));
        assert_eq!(sandbox.load(destination), sandbox.load("plain"));
    }
    sandbox
        .refuses("rename src no --keep-shards --max-shard-size 1MB", &["--keep-shards", "--max-shard-size"]);
    sandbox.refuses("rename src no --keep-shards --overlay", &["--keep-shards", "--overlay"]);
}

/// An XFS image that is mounted at `xfs` in a sandbox.
struct Xfs<'a>(&'a Sandbox);

impl Xfs<'_> {
    fn mount(sandbox: &Sandbox) -> Option<Xfs<'_>> {
        std::fs::File::create(sandbox.path("image")).ok()?.set_len(400 << 20).ok()?;
        let steps = [("mkdir", "xfs"), ("mkfs.xfs", "-q -m reflink=1 image"), ("mount", "-o loop image xfs")];
        let works = |(program, line): (&str, &str)| {
            sandbox.program(program, line).output().is_ok_and(|done| done.status.success())
        };
        steps.into_iter().all(works).then(|| Xfs(sandbox))
    }

    fn free_bytes(&self) -> u64 {
        assert!(self.0.program("sync", "-f xfs").status().unwrap().success());
        let report =
            String::from_utf8(self.0.program("df", "-B1 --output=avail xfs").output().unwrap().stdout)
                .unwrap();
        report.split_whitespace().last().unwrap().parse().unwrap()
    }
}

impl Drop for Xfs<'_> {
    fn drop(&mut self) {
        let _ = self.0.program("umount", "xfs").status();
    }
}

#[test]
fn on_xfs_a_rename_fits_where_no_copy_would() {
    let sandbox = Sandbox::new();
    let Some(xfs) = Xfs::mount(&sandbox) else {
        return say_skipped("mkfs.xfs, and the right to mount a loop device");
    };
    save_shards(&sandbox, "xfs/src");
    sandbox.write("xfs/src/tokenizer.json", "token ".repeat(100_000));
    let source = sandbox.contents("xfs/src");
    let filler = format!("-l {} xfs/filler", xfs.free_bytes() - 8_000_000);
    assert!(sandbox.program("fallocate", &filler).status().unwrap().success());
    assert_says(&sandbox.run("rename xfs/src xfs/copy", 3)["errors"], &["19 MB are needed"]);

    let before = xfs.free_bytes();
    let report = sandbox.ok(&format!("rename xfs/src xfs/out {RENAME}"));
    let size = report["output"]["bytes"].as_u64().unwrap();
    assert!(before.saturating_sub(xfs.free_bytes()) < size / 100);
    assert!(report["cloned_bytes"].as_u64().unwrap() > size / 100 * 99);
    assert_eq!(sandbox.contents("xfs/src"), source);

    // Across file systems the data is copied, to the same bytes.
    assert_says(&sandbox.text(&format!("rename xfs/src out {RENAME}")), &["nothing could be cloned"]);
    assert_eq!(sandbox.contents("out"), sandbox.contents("xfs/out"));

    // A dropped tensor shifts those after it, which are then copied.
    let report = sandbox.ok(&format!("rename xfs/src xfs/less {RENAME} --drop z.b"));
    assert!(
        (1..report["output"]["bytes"].as_u64().unwrap() - 3_000_000)
            .contains(&report["cloned_bytes"].as_u64().unwrap())
    );
}
