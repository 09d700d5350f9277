//! The README and `docs/`: their commands run as typed, and their links lead somewhere.
//!
//! A page's `sh` blocks run in order, as one script, in an empty folder. A block marked `sh not-run` needs what a test
//! lacks, such as a download, a cluster or a GPU, so its ckptforge commands are only parsed. A block marked
//! `LANGUAGE file=NAME` is saved under that name for the commands after it. A `text output` block must be an
//! excerpt of what the `sh` block before it prints, with `...` at each gap.
//!
//! The variable `CKPTFORGE` names another binary to run the pages with, such as an installed one.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use crate::support::*;

const MARKER: &str = "END_OF_OUTPUT";

#[derive(Default)]
pub struct Page {
    path: PathBuf,
    /// The words after each fence, and the text within.
    pub blocks: Vec<(String, String)>,
    links: Vec<String>,
    anchors: Vec<String>,
}

impl Page {
    pub fn read(path: &Path) -> Page {
        let mut page = Page { path: path.into(), ..Page::default() };
        let mut text = String::new();
        for event in Parser::new_ext(&fs::read_to_string(path).unwrap(), Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::CodeBlock(kind)) => {
                    let info =
                        if let CodeBlockKind::Fenced(info) = kind { info.to_string() } else { String::new() };
                    page.blocks.push((info, String::new()));
                    text.clear();
                }
                Event::End(TagEnd::CodeBlock) => page.blocks.last_mut().unwrap().1 = text.clone(),
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.to_string())
                }
                Event::Text(more) | Event::Code(more) => text += &more,
                _ => {}
            }
        }
        page
    }

    /// The page's commands. They print a marker after each `sh` block, so that the output can be divided again.
    fn script(&self) -> String {
        let step = |(info, text): &(String, String)| match info.split_once(" file=") {
            Some((_, name)) => Some(format!("cat > {name} <<'END_OF_BLOCK'\n{text}END_OF_BLOCK\n")),
            None => (info == "sh").then(|| format!("{text}echo {MARKER}\n")),
        };
        self.blocks.iter().filter_map(step).collect()
    }

    fn has_block(&self, info: &str) -> bool {
        self.blocks.iter().any(|(own, _)| own == info)
    }
}

/// As GitHub makes one from a heading.
fn anchor(heading: &str) -> String {
    heading.to_lowercase().replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "").replace(' ', "-")
}

pub fn in_repository(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

fn pages() -> Vec<Page> {
    let docs = fs::read_dir(in_repository("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = [in_repository("README.md")].into_iter().chain(docs);
    paths
        .filter(|path| path.extension().is_some_and(|end| end == "md"))
        .map(|path| Page::read(&path))
        .collect()
}

/// Parses each ckptforge command in a shell script, quoted ones too, and returns their names.
#[track_caller]
pub fn parse_commands(script: &str) -> Vec<String> {
    let mut names = Vec::new();
    for line in
        script.replace("\\\n", " ").replace("$SLURM_ARRAY_TASK_ID", "0").replace(['(', ')'], " ; ").lines()
    {
        let words = shlex::split(line).unwrap_or_else(|| panic!("bad quoting in: {line}"));
        for words in words.split(|word| ["&&", "&", "|", ">", ";"].contains(&word.as_str())) {
            let is_driver = words.iter().any(|word| word == "ckptforge.ray_driver");
            let before_arguments = |word: &String| word == "ckptforge" || (is_driver && word == "--");
            let command = words.iter().position(before_arguments).map(|at| &words[at..]);
            if let Some(command) = command.filter(|command| command.len() > 1) {
                let parsed = ckptforge_cli::command().try_get_matches_from(command);
                let matches = parsed.unwrap_or_else(|error| panic!("{line}\n{error}"));
                names.extend(matches.subcommand_name().map(str::to_owned));
            }
            let quoted = words.iter().filter(|word| word.starts_with("ckptforge "));
            names.extend(quoted.flat_map(|word| parse_commands(word)));
        }
    }
    names
}

#[test]
#[cfg_attr(not(unix), ignore = "the pages' commands are for a Unix shell")]
fn the_commands_of_every_page_run_as_typed() {
    std::thread::scope(|scope| {
        for page in pages() {
            scope.spawn(move || run(&page));
        }
    });
}

/// The folder of the binary under test: the one that `CKPTFORGE` names, or else this build's.
fn binary_folder() -> PathBuf {
    let binary = std::env::var_os("CKPTFORGE").unwrap_or(env!("CARGO_BIN_EXE_ckptforge").into());
    let binary = std::path::absolute(binary).unwrap();
    // With any other file, the pages would run whichever ckptforge is on the path.
    assert!(binary.is_file() && binary.ends_with("ckptforge"), "{} is not ckptforge", binary.display());
    binary.parent().unwrap().into()
}

fn run(page: &Page) {
    let sandbox = Sandbox::new();
    sandbox.write("page.sh", page.script());
    let path = format!("{}:{}", binary_folder().display(), std::env::var("PATH").unwrap());
    // `set -e` overlooks a failure before `&&`, so whatever ckptforge says is looked at too.
    let output = sandbox.program("bash", "-euxo pipefail page.sh").env("PATH", path).output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    let name = page.path.display();
    assert!(output.status.success() && !messages.contains("\nerror: "), "{name}:\n{messages}");

    let stdout = String::from_utf8_lossy(&output.stdout);
    let mut outputs = stdout.split(MARKER);
    let mut printed = "";
    for (info, text) in &page.blocks {
        match info.as_str() {
            "sh" => printed = outputs.next().unwrap(),
            "text output" => assert!(is_excerpt(text, printed), "{name} shows\n{text}\nbut gets\n{printed}"),
            _ => {}
        }
    }
}

/// Whether `printed` has the lines of `shown` in their order, with other lines between them only at a `...`.
fn is_excerpt(shown: &str, printed: &str) -> bool {
    let shown: Vec<&str> = shown.lines().collect();
    let printed: Vec<&str> = printed.lines().collect();
    let mut rest = &printed[..];
    for run in shown.split(|line| *line == "...").filter(|run| !run.is_empty()) {
        match rest.windows(run.len()).position(|lines| lines == run) {
            Some(start) => rest = &rest[start + run.len()..],
            None => return false,
        }
    }
    true
}

#[test]
fn an_excerpt_keeps_the_order_and_marks_its_gaps() {
    assert!(is_excerpt("a\n...\nc\nd", "a\nb\nc\nd\ne"));
    for shown in ["a\nc", "c\n...\na", "a\n...\na", "x"] {
        assert!(!is_excerpt(shown, "a\nb\nc"), "{shown}");
    }
}

#[test]
fn every_page_that_runs_commands_shows_their_output() {
    for page in pages() {
        assert_eq!(page.has_block("sh"), page.has_block("text output"), "{}", page.path.display());
    }
}

#[test]
fn commands_that_cannot_run_in_a_test_parse() {
    let mut parsed = 0;
    for page in pages() {
        for (info, text) in &page.blocks {
            let is_known = ["sh", "sh not-run"].contains(&info.as_str());
            let is_shell = ["sh", "bash", "shell", "console"].contains(&info.split(' ').next().unwrap());
            assert!(is_known || !is_shell, "{}: no test reads a `{info}` block", page.path.display());
            parsed += if info == "sh not-run" { parse_commands(text).len() } else { 0 };
        }
    }
    assert!(parsed >= 10);
}

#[test]
fn every_link_leads_somewhere_and_the_index_leads_to_every_page() {
    let pages = pages();
    for page in &pages {
        for link in page.links.iter().filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            let is_there = target.exists()
                && (anchor.is_empty() || Page::read(&target).anchors.contains(&anchor.into()));
            assert!(is_there, "{}: {link}", page.path.display());
        }
    }
    assert!(pages[0].links.contains(&"docs/README.md".into()));
    let index = Page::read(&in_repository("docs/README.md"));
    for page in pages[1..].iter().filter(|page| page.path != index.path) {
        let link = page.path.file_name().unwrap().display().to_string();
        assert!(index.links.contains(&link), "the index has no link to {link}");
    }
}
