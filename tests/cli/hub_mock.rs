//! A Hub on loopback, with a CDN on another port, that can be made to misbehave.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const LISTED_PER_PAGE: usize = 2;

#[derive(Clone, Debug)]
pub struct Request {
    pub is_to_cdn: bool,
    pub path: String,
    pub authorization: Option<String>,
    /// The first and the last byte.
    pub range: Option<(usize, usize)>,
}

pub enum Fault {
    /// A status and a header.
    Answer(u16, &'static str),
    HangUp,
    HalfABody,
    IgnoreRange,
}

type Faults = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

pub struct State {
    /// Of the model `org/model`, by name.
    pub files: BTreeMap<String, Arc<Vec<u8>>>,
    pub commit: String,
    pub requests: Vec<Request>,
    pub faults: Faults,
    /// How many connections it has accepted.
    pub connections: usize,
    /// The most requests that it has had at one time. Each takes `delay`.
    pub most_at_once: usize,
    pub delay: Duration,
    at_once: usize,
}

pub struct Hub {
    url: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    /// Serves the files that `folder` has now.
    pub fn serving(sandbox: &Sandbox, folder: &str) -> Hub {
        let read = |name: String| (name.clone(), Arc::new(sandbox.read(&format!("{folder}/{name}"))));
        let files = sandbox.list(folder).into_iter().map(read).collect();
        let state = State {
            files,
            commit: COMMIT.into(),
            requests: Vec::new(),
            faults: Box::new(|_| None),
            connections: 0,
            most_at_once: 0,
            delay: Duration::ZERO,
            at_once: 0,
        };
        let state = Arc::new(Mutex::new(state));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [url, cdn] =
            listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        for (listener, is_cdn) in listeners.into_iter().zip([false, true]) {
            let state = state.clone();
            let cdn = cdn.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let state = state.clone();
                    let cdn = cdn.clone();
                    thread::spawn(move || serve(stream, is_cdn, &cdn, &state));
                }
            });
        }
        Hub { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn command(&self, sandbox: &Sandbox, line: &str) -> std::process::Command {
        let mut command = sandbox.command(line);
        command.env("HF_ENDPOINT", &self.url).env_remove("HF_HUB_OFFLINE");
        command
    }

    #[track_caller]
    pub fn run(&self, sandbox: &Sandbox, line: &str, status: i32) -> Value {
        report_of(self.command(sandbox, line), status)
    }

    /// How often the Hub has been asked where a file is whose name ends so.
    pub fn resolver_calls(&self, ending: &str) -> usize {
        let is_call = |request: &&Request| !request.is_to_cdn && request.path.contains("/resolve/");
        self.state().requests.iter().filter(is_call).filter(|request| request.path.ends_with(ending)).count()
    }

    /// The bytes of weights that were asked for since the last call.
    pub fn take_fetched(&self) -> usize {
        let requests = std::mem::take(&mut self.state().requests);
        let ranges = requests.iter().filter(|request| request.is_to_cdn).filter_map(|request| request.range);
        ranges.map(|(first, last)| last + 1 - first).sum()
    }
}

/// Answers the requests of one connection until it closes.
fn serve(mut stream: TcpStream, is_to_cdn: bool, cdn: &str, state: &Mutex<State>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    state.lock().unwrap().connections += 1;
    let mut input = BufReader::new(stream.try_clone().ok()?).lines().map_while(Result::ok);
    loop {
        let lines: Vec<String> = input.by_ref().take_while(|line| !line.is_empty()).collect();
        let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
        let range = header("range: bytes=").and_then(|range| range.split_once('-'));
        let mut request = Request {
            is_to_cdn,
            path: lines.first()?.split(' ').nth(1)?.replace("%20", " "),
            authorization: header("authorization: ").map(str::to_owned),
            range: range.map(|(first, last)| (first.parse().unwrap(), last.parse().unwrap())),
        };
        let delay = {
            let mut state = state.lock().unwrap();
            state.at_once += 1;
            state.most_at_once = state.most_at_once.max(state.at_once);
            state.delay
        };
        thread::sleep(delay);
        let mut state = state.lock().unwrap();
        state.at_once -= 1;
        state.requests.push(request.clone());
        let fault = (state.faults)(&request);
        request.range.take_if(|_| matches!(fault, Some(Fault::IgnoreRange)));
        let (status, header, body) = match fault {
            Some(Fault::HangUp) => return None,
            Some(Fault::Answer(status, header)) => (status, header.into(), Vec::new()),
            _ => state.answer(&request, cdn),
        };
        drop(state);
        write!(stream, "HTTP/1.1 {status} Mock\r\n{header}\r\ncontent-length: {}\r\n\r\n", body.len())
            .ok()?;
        if matches!(fault, Some(Fault::HalfABody)) {
            return stream.write_all(&body[..body.len() / 2]).ok();
        }
        stream.write_all(&body).ok()?;
    }
}

impl State {
    fn answer(&self, request: &Request, cdn: &str) -> (u16, String, Vec<u8>) {
        let missing = |code: &str| (404, format!("x-error-code: {code}"), Vec::new());
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        if let Some(revision) = path.strip_prefix("/api/models/org/model/revision/") {
            let body = json!({"sha": self.commit}).to_string().into();
            let is_known = ["main", "refs%2Fpr%2F1", &self.commit].contains(&revision);
            return if is_known { (200, "server: mock".into(), body) } else { missing("RevisionNotFound") };
        }
        if path == format!("/api/models/org/model/tree/{}", self.commit) {
            let start = query.strip_prefix("cursor=").map_or(0, |start| start.parse().unwrap());
            let entry = |(name, bytes): (&String, &Arc<Vec<u8>>)| json!({"type": "file", "path": name, "size": bytes.len(), "oid": format!("{:040x}", crc32fast::hash(bytes))});
            let page: Value = self.files.iter().skip(start).take(LISTED_PER_PAGE).map(entry).collect();
            let next = start + LISTED_PER_PAGE;
            let relation = if next < self.files.len() { "next" } else { "last" };
            return (
                200,
                format!("link: <{path}?cursor={next}>; rel=\"{relation}\""),
                page.to_string().into(),
            );
        }
        // Files are served by commit only, so a request by branch would fail.
        let Some(name) = path.strip_prefix(&format!("/org/model/resolve/{}/", self.commit)) else {
            return (401, "x-error-code: RepoNotFound".into(), Vec::new());
        };
        let Some(bytes) = self.files.get(name) else { return missing("EntryNotFound") };
        match request.range {
            _ if !request.is_to_cdn && (name.ends_with(".safetensors") || name.ends_with(".bin")) => {
                let bound =
                    request.range.map_or(String::new(), |(first, last)| format!("&range={first}-{last}"));
                (302, format!("location: {cdn}{path}?signature=secret{bound}"), b"Found. Redirecting".into())
            }
            // The CDN binds an address to the range that the Hub was asked for.
            range
                if query.split_once("&range=").is_some_and(|(_, bound)| {
                    range.is_none_or(|(first, last)| bound != format!("{first}-{last}"))
                }) =>
            {
                (403, "server: mock".into(), Vec::new())
            }
            Some((first, last)) => (
                206,
                format!("content-range: bytes {first}-{last}/{}", bytes.len()),
                bytes[first..=last].into(),
            ),
            None => (200, "server: mock".into(), bytes.to_vec()),
        }
    }
}
