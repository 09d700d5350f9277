//! How `--help` groups the commands and the flags. In each table, the most used come first.

use std::fmt::Write;

use clap::{Arg, ArgAction, Command, CommandFactory};

use crate::args::{Cli, GENERAL};

/// A heading, and the names of the commands or the ids of the flags beneath it.
type Group = (&'static str, &'static [&'static str]);

const COMMANDS: [Group; 5] = [
    ("Convert", &["quantize", "rename", "merge", "cast", "dequantize", "compress", "decompress", "hybrid"]),
    ("Inspect and check", &["inspect", "verify", "diff"]),
    ("Chain and automate", &["run", "batch", "finish", "apply"]),
    ("Prepare maps, tiers and scores", &["maps", "infer-map", "tier", "score"]),
    ("Get started", &["demo", "completions", "gpu-check"]),
];

/// The groups of one command's own flags. Those that no group lists stand under "Options", before all others.
const OWN_FLAGS: [(&str, &[Group]); 4] = [
    (
        "quantize",
        &[
            ("Which format", &["loader", "format", "importance"]),
            ("Which layers", &["exclude", "include", "map", "tier"]),
            ("Details of the format", &["layout", "qtype", "group_size", "asymmetric", "scale_rule"]),
        ],
    ),
    (
        "rename",
        &[
            ("By a key map", &["to", "map", "from", "unmapped", "param", "reverse", "emit_map"]),
            ("By pattern", &["drop", "keep", "strip_prefix", "add_prefix", "sub"]),
            ("Files", &["ranks", "keep_shards"]),
        ],
    ),
    (
        "hybrid",
        &[
            ("Which experts stay in 4 bits", &["keep_experts", "fit", "importance", "scores", "bit_map"]),
            ("The tier (attention, shared experts and dense MLPs)", &["exclude", "tier", "dense"]),
            ("Details of the formats", &["kept_format", "donor", "scale_rule"]),
        ],
    ),
    (
        "verify",
        &[
            ("Compare with the source", &["against", "max_error", "map", "base", "lora", "importance"]),
            ("On a GPU", &["device", "official_ptx"]),
        ],
    ),
];

/// The flags that the commands which write a model share. Not every one of them has every flag.
const SHARED_FLAGS: [Group; 3] = [
    ("Output", &["loader", "dry_run", "force", "max_shard_size", "overlay", "base", "part", "pre_tokenizer"]),
    ("Checks before the output is committed", &["verify", "max_error", "max_size", "strict"]),
    ("Source", &["config", "component", "allow_unmatched"]),
];

/// The definition of the command line.
pub fn command() -> Command {
    let root = Cli::command().mut_subcommands(group_flags);
    let template = root_template(&root);
    root.help_template(template)
}

/// clap has one heading for all commands, so the groups are written into its template.
fn root_template(root: &Command) -> String {
    let header = root.get_styles().get_header();
    let literal = root.get_styles().get_literal();
    let width = root.get_subcommands().map(|command| command.get_name().len()).max().unwrap_or(0);
    let mut template = String::from("{about}\n\n{usage-heading} {usage}\n");
    for (heading, names) in COMMANDS {
        let _ = writeln!(template, "\n{header}{heading}:{header:#}");
        for name in names {
            let about =
                root.find_subcommand(name).and_then(Command::get_about).expect("each has a doc comment");
            let _ = writeln!(template, "  {literal}{name:width$}{literal:#}  {about}");
        }
    }
    template + &format!("\n{header}Options:{header:#}\n{{options}}{{after-help}}")
}

fn group_flags(mut command: Command) -> Command {
    let own = OWN_FLAGS.iter().find(|(name, _)| *name == command.get_name());
    let own = own.map_or(&[][..], |(_, groups)| groups);
    let writes_a_model = command.get_arguments().any(|flag| flag.get_id() == "dry_run");
    let shared = if writes_a_model { &SHARED_FLAGS[..] } else { &[] };
    for (heading, ids) in own.iter().chain(shared) {
        for (place, id) in ids.iter().enumerate() {
            // `apply` has positional arguments with the ids `base` and `overlay`, whose order must stay.
            let is_ungrouped = |flag: &Arg| {
                flag.get_id() == id && !flag.is_positional() && flag.get_help_heading().is_none()
            };
            if command.get_arguments().any(is_ungrouped) {
                // `mut_arg` moves the flag to the end, and clap prints headings in the order of their flags.
                command = command.mut_arg(id, |flag| flag.help_heading(heading).display_order(place));
            }
        }
    }
    // clap's own help flag would stand alone under "Options", above the flags that matter.
    let help = Arg::new("help").short('h').long("help").action(ArgAction::Help).help("Print help");
    command.disable_help_flag(true).arg(help.help_heading(GENERAL))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_in_one_group() {
        let root = command();
        let mut defined: Vec<&str> = root.get_subcommands().map(Command::get_name).collect();
        let mut grouped: Vec<&str> = COMMANDS.iter().flat_map(|(_, names)| *names).copied().collect();
        defined.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(defined, grouped);
    }

    #[test]
    fn every_flag_that_a_group_lists_exists() {
        let root = command();
        for (name, groups) in OWN_FLAGS.into_iter().chain([("cast", &SHARED_FLAGS[..])]) {
            for (heading, ids) in groups {
                for id in *ids {
                    let mut flags = root.find_subcommand(name).unwrap().get_arguments();
                    let flag = flags.find(|flag| flag.get_id() == id);
                    assert_eq!(flag.and_then(Arg::get_help_heading), Some(*heading), "{name} {id}");
                }
            }
        }
    }
}
