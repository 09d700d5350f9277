//! How the Hub is asked: how often, how many at once, through which proxy, and what its answers become.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use safetensors::Dtype;

use crate::hub_mock::{COMMIT, Fault, Hub};
use crate::pytorch::{archive, dict, view};
use crate::support::*;

fn small() -> (Sandbox, Hub) {
    let sandbox = Sandbox::with(&llama());
    let hub = Hub::serving(&sandbox, "src");
    (sandbox, hub)
}

#[test]
fn a_large_file_is_resolved_once_and_again_only_when_its_address_expires() {
    let model = Model::from([("big".into(), Tensor::noise("big", Dtype::U8, &[100_000_000]))]);
    let sandbox = Sandbox::with(&model);
    let hub = Hub::serving(&sandbox, "src");
    let line = "rename hf://models/org/model out --threads 2 --force";
    hub.run(&sandbox, line, 0);
    assert_eq!(
        ["model.safetensors", "config.json", "tokenizer.json"].map(|name| hub.resolver_calls(name)),
        [1; 3]
    );
    assert!(hub.state().connections <= 14, "{}", hub.state().connections);
    assert_eq!(sandbox.load("out"), model);

    hub.state().requests.clear();
    let mut refusals = 3;
    hub.state().faults = Box::new(move |request| {
        let is_refused = request.is_to_cdn && refusals > 0;
        refusals -= usize::from(is_refused);
        is_refused.then_some(Fault::Answer(403, "server: mock"))
    });
    hub.run(&sandbox, line, 0);
    assert_eq!(hub.resolver_calls("model.safetensors"), 4);
}

#[test]
fn shards_and_the_entries_of_a_pytorch_file_are_opened_side_by_side() {
    let model = model_of((0..64).map(|at| format!("layers.{at}.weight")), &[32]);
    let sandbox = Sandbox::with(&model);
    sandbox.ok("rename src sharded --max-shard-size 64");
    let views = Vec::from_iter(model.keys().map(|name| (name.as_str(), view(0, &[12], &[1]))));
    sandbox.write("torch/pytorch_model.bin", archive(&dict(&views)));
    for folder in ["sharded", "torch"] {
        let hub = Hub::serving(&sandbox, folder);
        hub.state().delay = Duration::from_millis(50);
        assert_eq!(hub.run(&sandbox, "inspect hf://org/model", 0)["input"]["tensors"], 64);
        assert!(hub.state().most_at_once >= 4, "{folder}");
    }
}

#[test]
fn a_part_keeps_the_shards_of_another_across_a_commit_that_changes_no_weight() {
    let (sandbox, hub) = small();
    let line = "quantize hf://org/model out --format mxfp8 --max-shard-size 30kB";
    hub.run(&sandbox, &format!("{line} --part 1/2"), 0);
    hub.state().commit = "abc123".into();
    hub.state().files.insert("README.md".into(), Arc::new(b"A new card.".into()));
    hub.run(&sandbox, &format!("{line} --part 0/2"), 0);
    sandbox.ok("finish out");
    hub.run(&sandbox, &line.replace(" out ", " whole "), 0);
    assert_eq!(sandbox.contents("out"), sandbox.contents("whole"));
}

#[test]
#[cfg(unix)]
fn a_long_wait_is_announced_and_ends_at_a_signal() {
    let (sandbox, hub) = small();
    hub.state().faults = Box::new(|_| Some(Fault::Answer(429, r#"ratelimit: "api";r=0;t=300"#)));
    let mut command = hub.command(&sandbox, "rename hf://org/model out");
    let mut run = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(run.stderr.take().unwrap()).lines();
    assert_says(&lines.next().unwrap().unwrap(), &["waiting: ", "429", "300 s"]);
    // The shell's own `kill` needs no package.
    assert!(sandbox.program("sh", "-c").arg(format!("kill {}", run.id())).status().unwrap().success());
    assert_eq!(run.wait().unwrap().code(), Some(130));
    assert_eq!(hub.state().requests.len(), 1);
}

#[test]
fn a_rate_limit_that_asks_for_no_pause_still_gets_one() {
    let (sandbox, hub) = small();
    let mut first = None;
    hub.state().faults = Box::new(move |_| {
        let is_limited = first.get_or_insert_with(Instant::now).elapsed() < Duration::from_secs(1);
        is_limited.then_some(Fault::Answer(429, r#"ratelimit: "api";r=0;t=0"#))
    });
    hub.run(&sandbox, "inspect hf://org/model", 0);
}

#[test]
fn an_error_carries_the_hubs_own_reason() {
    let (sandbox, hub) = small();
    hub.state().faults = Box::new(|_| Some(Fault::Answer(403, "x-error-message: The token lacks the scope")));
    let errors = hub.run(&sandbox, "inspect hf://org/model", 2)["errors"].to_string();
    assert!(
        errors.contains("the Hub says: The token lacks the scope") && !errors.contains("no such"),
        "{errors}"
    );
}

#[test]
fn the_older_variables_of_the_hubs_library_count() {
    let (sandbox, hub) = small();
    let token_sent = |variables: &[(&str, &str)]| {
        let mut command = hub.command(&sandbox, "inspect hf://org/model");
        command.envs(variables.iter().copied());
        report_of(command, 0);
        std::mem::take(&mut hub.state().requests).first().map(|request| request.authorization.clone())
    };
    let token = ("HUGGING_FACE_HUB_TOKEN", "older");
    assert_eq!(token_sent(&[token]), Some(Some("Bearer older".into())));
    assert_eq!(token_sent(&[token, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]), Some(None));
    sandbox.write("cache/models--org--model/refs/main", COMMIT);
    sandbox.save(&format!("cache/models--org--model/snapshots/{COMMIT}/model.safetensors"), &llama());
    assert_eq!(token_sent(&[("HUGGINGFACE_HUB_CACHE", "cache"), ("TRANSFORMERS_OFFLINE", "1")]), None);
}

/// Starts a proxy on loopback that tunnels by `CONNECT` or SOCKS 5. Returns its address, and a count of its tunnels.
fn proxy() -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let count = Arc::new(AtomicUsize::new(0));
    let counted = count.clone();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            counted.fetch_add(1, Relaxed);
            thread::spawn(move || tunnel(client));
        }
    });
    (address, count)
}

fn tunnel(mut client: TcpStream) -> io::Result<u64> {
    let mut input = BufReader::new(client.try_clone()?);
    let port = if input.fill_buf()?[0] == 5 {
        input.consume(input.buffer().len());
        client.write_all(&[5, 0])?;
        let request = input.fill_buf()?.to_vec();
        input.consume(request.len());
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        u16::from_be_bytes(*request.last_chunk().unwrap())
    } else {
        let lines: Vec<String> =
            (&mut input).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        lines[0].split([' ', ':']).nth(2).unwrap().parse().unwrap()
    };
    let mut server = TcpStream::connect(("127.0.0.1", port))?;
    let mut answers = server.try_clone()?;
    thread::spawn(move || io::copy(&mut answers, &mut client));
    io::copy(&mut input, &mut server)
}

#[test]
fn the_schemes_own_proxy_comes_before_all_proxy() {
    let (sandbox, hub) = small();
    for (has_own, exceptions, expected) in [
        (true, "", [true, false]),
        (false, "", [false, true]),
        (true, "example.org, 127.0.0.1", [false, false]),
    ] {
        let [own, all] = [proxy(), proxy()];
        let mut command = hub.command(&sandbox, "inspect hf://org/model");
        command.env("all_proxy", format!("socks5://{}", all.0)).env("no_proxy", exceptions);
        if has_own {
            command.env("http_proxy", format!("http://{}", own.0));
        }
        report_of(command, 0);
        assert_eq!([own, all].map(|(_, count)| count.load(Relaxed) > 0), expected);
    }
}
