use std::sync::Arc;

use safetensors::Dtype;

use crate::hub_mock::{COMMIT, Fault, Hub};
use crate::support::*;

const TOKEN: &str = "made-up-for-this-test";

fn small() -> (Sandbox, Hub) {
    let sandbox = Sandbox::with(&llama());
    let hub = Hub::serving(&sandbox, "src");
    (sandbox, hub)
}

#[test]
fn a_model_on_the_hub_converts_to_the_same_bytes_as_its_folder() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("src/chat template.jinja", "chat");
    sandbox.write("src/empty.txt", "");
    sandbox.ok("rename src sharded --max-shard-size 80kB");
    let hub = Hub::serving(&sandbox, "sharded");
    for name in [".gitattributes", "onnx/model.onnx", "../outside"] {
        hub.state().files.insert(name.into(), Arc::new(b"other".into()));
    }
    for (command, source) in [
        ("quantize", "hf://org/model".into()),
        ("compress", format!("hf://org/model@{COMMIT}/")),
        ("rename", "hf://org/model@refs/pr/1/model.safetensors.index.json".into()),
    ] {
        sandbox.ok(&format!("{command} sharded local --force"));
        hub.run(&sandbox, &format!("{command} {source} remote --force --verify"), 0);
        assert_eq!(sandbox.contents("remote"), sandbox.contents("local"));
        let requests = std::mem::take(&mut hub.state().requests);
        assert_eq!(requests.iter().filter(|request| request.path.contains("/revision/")).count(), 1);
    }
    assert_eq!(sandbox.list(""), ["local", "remote", "sharded", "src"]);
}

#[test]
fn planning_fetches_headers_and_a_conversion_fetches_each_byte_once() {
    let mut model = llama();
    model.insert("model.big.weight".into(), Tensor::noise("big", Dtype::U8, &[30_000_001]));
    let sandbox = Sandbox::with(&model);
    let hub = Hub::serving(&sandbox, "src");
    for line in ["inspect hf://org/model", "compress hf://org/model out --dry-run"] {
        assert_eq!(hub.run(&sandbox, line, 0)["input"], sandbox.ok("inspect src")["input"]);
        assert!(hub.take_fetched() < 4096);
    }
    hub.run(&sandbox, "rename hf://org/model/model.safetensors out.safetensors --threads 2", 0);
    let resolved = hub.resolver_calls(".safetensors");
    assert_eq!((resolved, sandbox.load("out.safetensors")), (1, model));
    assert!((30_000_000..30_500_000).contains(&hub.take_fetched()));
}

#[test]
fn a_subfolder_serves_as_source_as_shapes_and_to_verify_against() {
    let (sandbox, hub) = small();
    let files = std::mem::take(&mut hub.state().files);
    hub.state().files = files.into_iter().map(|(name, bytes)| (format!("encoder/{name}"), bytes)).collect();
    assert_says(
        &hub.run(&sandbox, "inspect hf://org/model", 2)["errors"],
        &["is meant: encoder/; name the one"],
    );
    hub.run(&sandbox, "compress hf://org/model/encoder df11", 0);
    hub.run(&sandbox, "verify df11 --against hf://org/model/encoder", 0);
    sandbox.write("recipes/back.toml", "[[stage]]\nkind = 'decompress'\nshapes = 'hf://org/model/encoder'");
    hub.take_fetched();
    hub.run(&sandbox, "run df11 back --recipe recipes/back.toml", 0);
    assert!(hub.take_fetched() > 0);
    assert_eq!(sandbox.load("back"), llama());
}

#[test]
fn an_overlay_can_have_its_base_on_the_hub_and_an_output_there_can_be_verified() {
    let (sandbox, hub) = small();
    sandbox.ok("quantize src direct");
    hub.run(&sandbox, "quantize hf://org/model overlay --overlay --verify", 0);
    hub.run(&sandbox, "apply hf://org/model overlay applied", 0);
    assert_eq!(sandbox.contents("applied"), sandbox.contents("direct"));
    Hub::serving(&sandbox, "direct").run(&sandbox, "verify hf://org/model --against src", 0);
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let (sandbox, hub) = small();
    sandbox.write("hf/token", "saved\n");
    for (variable, sent) in [(TOKEN, TOKEN), ("", "saved")] {
        let mut command = hub.command(&sandbox, "rename hf://org/model out --force --json");
        let output = command.env("HF_TOKEN", variable).output().unwrap();
        let requests = std::mem::take(&mut hub.state().requests);
        assert!(output.status.success() && requests.iter().any(|request| request.is_to_cdn));
        for request in requests {
            assert_eq!(request.authorization, (!request.is_to_cdn).then(|| format!("Bearer {sent}")));
        }
        let written = [output.stdout, output.stderr, sandbox.read("out/ckptforge.json")].concat();
        assert!(!String::from_utf8_lossy(&written).contains(sent));
    }
    hub.state().faults =
        Box::new(|request| request.is_to_cdn.then_some(Fault::Answer(500, "retry-after: 0")));
    for token in [TOKEN.into(), format!("{TOKEN}\nsecond line")] {
        let mut command = hub.command(&sandbox, "inspect hf://org/model");
        command.env("HF_TOKEN", token);
        let errors = report_of(command, 3)["errors"].to_string();
        assert!(!errors.contains(TOKEN) && !errors.contains("secret"), "{errors}");
    }
}

#[test]
fn passing_faults_are_tried_again() {
    let (sandbox, hub) = small();
    let mut at_hub = vec![
        Fault::Answer(429, r#"ratelimit: "api";r=0;t=0"#),
        Fault::Answer(503, "retry-after: 0"),
        Fault::HalfABody,
    ];
    // Taken from the end, at every other request. The 403 is a signed address that has expired.
    let mut at_cdn = vec![Fault::HalfABody, Fault::HangUp, Fault::Answer(403, "server: mock")];
    let mut seen = 0;
    hub.state().faults = Box::new(move |request| {
        seen += usize::from(request.is_to_cdn);
        if request.is_to_cdn { at_cdn.pop_if(|_| seen % 2 == 0) } else { at_hub.pop() }
    });
    hub.run(&sandbox, "rename hf://org/model out --threads 1", 0);
    assert_eq!(sandbox.load("out"), llama());
    assert!(hub.state().requests.iter().filter(|request| request.is_to_cdn).count() >= 5);
}

#[test]
fn an_outage_ends_the_run_and_the_next_goes_on_unless_the_weights_have_changed() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("rename src sharded --max-shard-size 80kB");
    let line = "rename hf://org/model out --max-shard-size 80kB --threads 1 --force";
    for (changed, is_resumed) in [("tokenizer.json", true), ("model-00001-of-00003.safetensors", false)] {
        let hub = Hub::serving(&sandbox, "sharded");
        hub.state().faults = Box::new(|request| {
            let is_data = request.range.is_some_and(|(first, last)| last - first > 4096);
            (is_data && request.path.contains("model-00002")).then_some(Fault::Answer(500, "retry-after: 0"))
        });
        assert_says(
            &hub.run(&sandbox, line, 3)["errors"],
            &["hf://org/model/model-00002", "500", "9 attempts"],
        );
        hub.state().faults = Box::new(|_| None);
        hub.state().commit = "abc123".into();
        let mut bytes = hub.state().files[changed].to_vec();
        // In a shard, this changes the metadata and no tensor.
        let at = bytes.windows(2).position(|pair| pair == b"pt").unwrap_or(0);
        bytes[at] = b'x';
        hub.state().files.insert(changed.into(), bytes.into());
        assert_eq!(hub.run(&sandbox, line, 0)["resumed"] != 0, is_resumed);
        assert_eq!(sandbox.read("out/tokenizer.json"), *hub.state().files["tokenizer.json"]);
        assert_eq!(sandbox.load("out"), llama());
    }
}

#[test]
fn what_cannot_be_had_is_explained() {
    let (sandbox, hub) = small();
    let says = |source: &str, status, words: &[&str]| {
        assert_says(&hub.run(&sandbox, &format!("rename {source} out"), status)["errors"], words);
        assert_eq!(sandbox.list(""), ["src"]);
    };
    says("hf://gpt2", 2, &["expected hf://org/model"]);
    says("hf://org/other", 2, &["hf://org/other", "no such model", "HF_TOKEN"]);
    says("hf://org/model@v9", 2, &["no such branch, tag or commit"]);
    says("hf://org/model/vae", 2, &["hf://org/model/vae: no such file or folder"]);
    hub.state().faults = Box::new(|request| request.is_to_cdn.then_some(Fault::IgnoreRange));
    says("hf://org/model", 3, &["did not send the range"]);
    hub.state().faults = Box::new(|request| {
        request.path.contains("/resolve/").then_some(Fault::Answer(401, "x-error-code: GatedRepo"))
    });
    says("hf://org/model", 2, &["gated; accept its terms at http://127.0.0.1", "/org/model", "HF_TOKEN"]);
    sandbox.refuses("rename src hf://org/model", &["only reads from the Hub"]);
}

#[test]
fn the_local_cache_is_used_and_suffices_offline() {
    let (sandbox, hub) = small();
    sandbox.refuses("inspect hf://org/model", &["HF_HUB_OFFLINE", "not in the cache"]);
    sandbox.ok("quantize src local");
    let cache = |name: &str| {
        let path = format!("hf/hub/models--org--model/snapshots/{COMMIT}/{name}");
        sandbox.write(&path, sandbox.read(&format!("src/{name}")));
    };
    cache("model.safetensors");
    hub.run(&sandbox, "quantize hf://org/model partly", 0);
    assert_eq!((sandbox.contents("partly"), hub.take_fetched()), (sandbox.contents("local"), 0));

    ["config.json", "tokenizer.json"].into_iter().for_each(cache);
    sandbox.write("hf/hub/models--org--model/refs/main", COMMIT);
    let mut command = hub.command(&sandbox, "quantize hf://org/model offline");
    command.env("HF_HUB_OFFLINE", "true");
    report_of(command, 0);
    assert_eq!((sandbox.contents("offline"), hub.state().requests.len()), (sandbox.contents("local"), 0));
}

#[test]
fn a_batch_skips_a_model_on_the_hub_until_its_files_change() {
    let (sandbox, hub) = small();
    let job =
        "[[job]]\nsrc = 'hf://org/model@main'\ndst = '{name}'\nrecipe = { stage = [{ kind = 'compress' }] }";
    sandbox.write("ci/jobs.toml", job);
    for (commit, tokens, status) in
        [(COMMIT, "a", "done"), ("abc123", "a", "skipped"), ("abc456", "b", "done")]
    {
        hub.state().commit = commit.into();
        hub.state().files.insert("tokenizer.json".into(), Arc::new(tokens.into()));
        assert_eq!(hub.run(&sandbox, "batch ci/jobs.toml", 0)["jobs"][0]["status"], status);
    }
    assert!(sandbox.path("ci/model/config.json").exists());
}
