//! Tests that the reference pages match the code. `UPDATE_MANUAL=1 cargo test --lib manual` rewrites them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use clap::{Arg, Command, CommandFactory};

use crate::cli::Cli;
use crate::metrics::tests::worst_case;

const MARK: &str = "<!-- Generated from here on: UPDATE_MANUAL=1 cargo test --lib manual -->\n";

/// Asserts that `file` has `generated` after `MARK`, or as its whole content if it has no mark.
/// With `UPDATE_MANUAL` set, rewrites the file instead.
fn assert_current(file: &str, generated: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file);
    let found = fs::read_to_string(&path).unwrap();
    let written_by_hand = found.find(MARK).map_or("", |start| &found[..start + MARK.len()]);
    let expected = format!("{written_by_hand}{generated}");
    if env::var_os("UPDATE_MANUAL").is_some() {
        fs::write(path, expected).unwrap();
    } else {
        assert!(found == expected, "{file} is out of date: run `UPDATE_MANUAL=1 cargo test --lib manual`");
    }
}

/// Formats `items` as comma-separated Markdown code spans.
fn code_list<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| format!("`{}`", item.as_ref())).collect::<Vec<_>>().join(", ")
}

/// The flag as it appears in usage, such as `--since WHEN`.
fn flag_name(flag: &Arg) -> String {
    let value = flag.get_value_names().map_or_else(|| flag.get_id().as_str().to_uppercase(), |names| names.join(" "));
    match flag.get_long() {
        Some(long) if flag.get_action().takes_values() => format!("--{long} {value}"),
        Some(long) => format!("--{long}"),
        None => value,
    }
}

/// The flag's row in a Markdown table.
fn flag_row(flag: &Arg) -> String {
    let mut meaning = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let mut default = String::new();
    if let Some((before, described)) = meaning.clone().split_once(" [default: ") {
        (meaning, default) = (before.to_owned(), described.trim_end_matches(']').to_owned());
    }
    if flag.get_action().takes_values() {
        default += &code_list(flag.get_default_values().iter().map(|value| value.to_string_lossy()));
        let choices = code_list(flag.get_possible_values().iter().map(clap::builder::PossibleValue::get_name));
        meaning = if choices.is_empty() { meaning } else { format!("{meaning}: {choices}") };
    }
    let variable = code_list(flag.get_env().map(|name| name.to_string_lossy()));
    let cells = [code_list([flag_name(flag)]), meaning.trim_start_matches(": ").to_owned(), default, variable];
    format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
}

/// The command's visible arguments, without `--help`.
fn flags(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|flag| !flag.is_hide_set() && flag.get_id() != "help")
}

#[test]
fn the_command_reference_is_current() {
    const HEADER: &str = "\n| Argument | Meaning | Default | Variable |\n| --- | --- | --- | --- |\n";
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    let commands: Vec<_> = cli.get_subcommands().filter(|command| !command.is_hide_set()).collect();
    let named = || commands.iter().flat_map(|command| flags(command)).filter(|flag| !flag.is_positional());
    let is_shared = |flag: &&Arg| named().filter(|other| flag_row(other) == flag_row(flag)).count() > 1;

    let mut page = String::new();
    for command in &commands {
        let about = command.get_long_about().or(command.get_about()).unwrap().to_string();
        writeln!(page, "\n## `{}`", command.get_name()).unwrap();
        for paragraph in about.split("\n\n") {
            writeln!(page, "\n{}.", paragraph.trim_end_matches('.')).unwrap();
        }
        let (common, own): (Vec<_>, Vec<_>) = flags(command).partition(is_shared);
        if !own.is_empty() {
            page.extend([HEADER.to_owned()].into_iter().chain(own.into_iter().map(flag_row)));
        }
        if !common.is_empty() {
            let longs = common.iter().filter_map(|flag| flag.get_long()).map(|long| format!("--{long}"));
            writeln!(page, "\n[Shared flags](#shared-flags): {}.", code_list(longs)).unwrap();
        }
    }
    write!(page, "\n## Shared flags\n{HEADER}").unwrap();
    page.extend(named().filter(is_shared).map(flag_row).collect::<BTreeSet<_>>());
    assert_current("docs/cli.md", &page);
}

/// `cargo xtask test` lints the sample with promtool, and checks the alerts' and dashboards' names against it.
#[test]
fn the_metric_reference_and_the_sample_are_current() {
    const LISTED: [&str; 11] =
        ["verdict", "severity", "class", "scope", "source", "set", "policy", "mode", "file", "result", "stage"];
    let sample = worst_case(1);
    assert_current("dashboards/sample.prom", &sample);

    let mut page = "\n| Metric | Type | Labels | Meaning |\n| --- | --- | --- | --- |\n".to_owned();
    for family in sample.split("# HELP ").skip(1) {
        let mut lines = family.lines();
        let (name, help) = lines.next().unwrap().split_once(' ').unwrap();
        let kind = lines.next().unwrap().rsplit(' ').next().unwrap();
        let mut labels = BTreeMap::<_, BTreeSet<_>>::new();
        for pairs in lines.filter_map(|line| Some(line.split_once('{')?.1.rsplit_once("\"}")?.0)) {
            for (place, (label, value)) in pairs.split("\",").filter_map(|pair| pair.split_once("=\"")).enumerate() {
                labels.entry((place, label)).or_default().insert(value);
            }
        }
        let described = labels.into_iter().filter_map(|((_, label), values)| match label {
            "namespace" => Some("…".to_owned()),
            "pod" | "container" | "le" => None,
            _ if LISTED.contains(&label) && values.len() > 1 => Some(format!("`{label}` ({})", code_list(values))),
            _ => Some(format!("`{label}`")),
        });
        writeln!(page, "| `{name}` | {kind} | {} | {help} |", described.collect::<Vec<_>>().join(", ")).unwrap();
    }
    assert_current("docs/metrics.md", &page);
}
