//! The README and `docs/`: their commands run as typed, and their links lead somewhere.
//!
//! A page's `sh` blocks run in order, as one script, in an empty folder. A block marked `sh not-run` needs what a test
//! lacks, such as a download, a cluster or a GPU, so its ckptforge commands are only parsed. A block marked
//! `LANGUAGE file=NAME` is saved under that name for the commands after it. Each line of a `text output` block must be
//! one that the commands print, or `...`.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use crate::support::*;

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

    fn script(&self) -> String {
        let step = |(info, text): &(String, String)| match info.split_once(" file=") {
            Some((_, name)) => Some(format!("cat > {name} <<'END_OF_BLOCK'\n{text}END_OF_BLOCK\n")),
            None => (info == "sh").then(|| text.clone()),
        };
        self.blocks.iter().filter_map(step).collect()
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

fn run(page: &Page) {
    let sandbox = Sandbox::new();
    sandbox.write("page.sh", page.script());
    let binaries = Path::new(env!("CARGO_BIN_EXE_ckptforge")).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    // `set -e` overlooks a failure before `&&`, so whatever ckptforge says is looked at too.
    let output = sandbox.program("bash", "-euxo pipefail page.sh").env("PATH", path).output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && !messages.contains("\nerror: "),
        "{}:\n{messages}",
        page.path.display()
    );
    let printed = String::from_utf8_lossy(&output.stdout);
    let shown =
        page.blocks.iter().filter(|(info, _)| info == "text output").flat_map(|(_, text)| text.lines());
    for line in shown.filter(|line| line.trim() != "...") {
        assert!(
            printed.lines().any(|printed| printed == line),
            "{}: no command prints: {line}",
            page.path.display()
        );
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
fn every_link_leads_somewhere_and_the_readme_leads_to_every_page() {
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
    for page in &pages[1..] {
        let link = format!("docs/{}", page.path.file_name().unwrap().display());
        assert!(pages[0].links.contains(&link), "the README has no link to {link}");
    }
}
