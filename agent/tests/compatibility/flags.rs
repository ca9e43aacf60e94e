//! Commands, flags and variables still exist. A release's `flags.jsonl` is taken from its `--help`.

use clap::{Arg, CommandFactory};
use pinwarden::cli::Cli;
use serde::Deserialize;

use crate::release;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Flag {
    commands: Vec<String>,
    /// The long name. A positional argument has its `position` instead, counted from 1.
    long: Option<String>,
    position: Option<usize>,
    short: Option<char>,
    variable: Option<String>,
    takes_value: bool,
    #[serde(default)]
    required: bool,
    #[serde(default)]
    values: Vec<String>,
}

impl Flag {
    /// Whether `argument` is the current definition of this released flag.
    fn is(&self, argument: &Arg) -> bool {
        match &self.long {
            Some(long) => {
                argument.get_all_aliases().into_iter().flatten().chain(argument.get_long()).any(|name| name == long)
            }
            None => argument.get_index() == self.position,
        }
    }

    /// Names what `argument` has changed incompatibly from this released flag, if anything.
    fn broken_by(&self, argument: &Arg) -> Option<&'static str> {
        let choices = argument.get_possible_values();
        let is_allowed =
            |value: &String| choices.is_empty() || choices.iter().any(|choice| choice.matches(value, false));
        let variable = argument.get_env().and_then(|name| name.to_str());
        let (fewest, most) = argument.get_num_args().map(|count| (count.min_values(), count.max_values())).unwrap();
        [
            (self.short.is_some() && self.short != argument.get_short(), "its short form"),
            (self.variable.is_some() && self.variable.as_deref() != variable, "its variable"),
            (if self.takes_value { most == 0 } else { fewest > 0 }, "whether it takes a value"),
            (!self.values.iter().all(is_allowed), "its values"),
        ]
        .into_iter()
        .find_map(|(changed, what)| changed.then_some(what))
    }
}

#[test]
fn every_command_line_still_parses() {
    let mut cli = Cli::command();
    cli.build();
    for folder in release::folders() {
        let lines = release::json_lines(&folder.join("flags.jsonl"));
        let flags: Vec<Flag> = lines.into_iter().map(|line| serde_json::from_value(line).unwrap()).collect();
        for (name, flag) in flags.iter().flat_map(|flag| flag.commands.iter().map(move |name| (name, flag))) {
            let command = if name.is_empty() { Some(&cli) } else { cli.find_subcommand(name) };
            let command = command.unwrap_or_else(|| panic!("the command {name} is gone"));
            let argument = command.get_arguments().find(|argument| flag.is(argument));
            let argument = argument.unwrap_or_else(|| panic!("{name} has lost {flag:?}"));
            assert_eq!(flag.broken_by(argument), None, "{name} has changed {flag:?}");

            for needed in command.get_arguments().filter(|argument| argument.is_required_set()) {
                let was_needed = |old: &Flag| old.required && old.commands.contains(name) && old.is(needed);
                assert!(flags.iter().any(was_needed), "{name} now needs {needed}");
            }
        }
    }
}
