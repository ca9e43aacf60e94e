//! The numbered steps of the long commands. `setup` takes the first and `xtask` the others.

use crate::tools::Purpose;

/// A command that sets up what it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    Setup(Purpose),
    Demo,
    Sandbox,
    Soak,
    Lab,
    Test,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Toolchain,
    Tools,
    Guest,
    AgentAndGuest,
    Boot,
    Demo,
    Soak,
    UnitTests,
    Chart,
    Scenarios,
}

impl Plan {
    /// Recognises the command lines that are sure to need tools, so that nothing is installed for a request for help.
    /// `xtask` does the full parsing.
    pub fn of(arguments: &[&str]) -> Option<Self> {
        if arguments.iter().any(|argument| ["-h", "--help", "--list", "--no-build"].contains(argument)) {
            return None;
        }
        match arguments {
            ["setup"] => Some(Self::Setup(Purpose::Test)),
            ["setup", purpose] => Purpose::named(purpose).map(Self::Setup),
            ["demo"] => Some(Self::Demo),
            ["sandbox" | "picture"] => Some(Self::Sandbox),
            ["test"] => Some(Self::Test),
            ["soak", ..] => Some(Self::Soak),
            ["lab", _, ..] => Some(Self::Lab),
            _ => None,
        }
    }

    /// Which set of tools this command needs.
    pub fn purpose(self) -> Purpose {
        match self {
            Self::Setup(purpose) => purpose,
            Self::Demo | Self::Sandbox | Self::Soak => Purpose::Demo,
            Self::Lab | Self::Test => Purpose::Test,
        }
    }

    /// Prints the heading of `step`.
    pub fn announce(self, step: Step) {
        eprintln!("{}", self.heading(step));
    }

    /// The description of `step`, numbered if it is one of this command's steps.
    fn heading(self, step: Step) -> String {
        let steps = self.steps();
        match steps.iter().position(|&other| other == step) {
            Some(index) => format!("Step {} of {}: {}", index + 1, steps.len(), step.description()),
            None => step.description().to_owned(),
        }
    }

    /// The steps of this command, in the order that they are announced.
    fn steps(self) -> &'static [Step] {
        match self {
            Self::Setup(Purpose::Build) => &[Step::Toolchain],
            Self::Setup(_) => &[Step::Tools, Step::Guest],
            Self::Demo => &[Step::Tools, Step::AgentAndGuest, Step::Boot, Step::Demo],
            Self::Sandbox => &[Step::Tools, Step::AgentAndGuest, Step::Boot],
            Self::Soak => &[Step::Tools, Step::AgentAndGuest, Step::Soak],
            Self::Lab => &[Step::Tools, Step::AgentAndGuest, Step::Scenarios],
            Self::Test => &[Step::Tools, Step::AgentAndGuest, Step::UnitTests, Step::Chart, Step::Scenarios],
        }
    }
}

impl Step {
    /// The heading that is printed for this step.
    fn description(self) -> &'static str {
        match self {
            Self::Toolchain => "installing what the probes' build needs",
            Self::Tools => "building xtask, and installing the tools that are missing",
            Self::Guest => "making the guest's disk",
            Self::AgentAndGuest => "building the agent, and making the guest's disk",
            Self::Boot => "starting a Kubernetes node in QEMU",
            Self::Demo => "four stories on that node",
            Self::Soak => "the soak",
            Self::UnitTests => "the unit tests",
            Self::Chart => "checking the chart, the alerts and the dashboards",
            Self::Scenarios => "the scenarios",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The plan for a command line.
    fn plan(line: &str) -> Option<Plan> {
        Plan::of(&line.split_whitespace().collect::<Vec<_>>())
    }

    #[test]
    fn a_command_that_needs_tools_gets_them() {
        for (line, purpose) in [
            ("setup", Purpose::Test),
            ("setup build", Purpose::Build),
            ("setup demo", Purpose::Demo),
            ("demo", Purpose::Demo),
            ("soak --minutes 5", Purpose::Demo),
            ("lab drift- quiet-", Purpose::Test),
            ("lab --all", Purpose::Test),
            ("test", Purpose::Test),
        ] {
            assert_eq!(plan(line).map(Plan::purpose), Some(purpose), "{line}");
        }
    }

    #[test]
    fn nothing_is_installed_for_help_a_list_or_no_build() {
        let asks = ["", "help", "--help", "soak -h", "lab --help", "lab --list", "lab drift- --no-build"];
        for line in asks.into_iter().chain(["demo --no-build", "lab", "setup all", "demo --fast", "vectors demo"]) {
            assert_eq!(plan(line), None, "{line}");
        }
    }

    #[test]
    fn a_step_is_numbered_within_its_command() {
        assert!(Plan::Demo.heading(Step::Tools).starts_with("Step 1 of 4: "));
        assert!(Plan::Lab.heading(Step::Scenarios).starts_with("Step 3 of 3: "));
        assert!(Plan::Test.heading(Step::Scenarios).starts_with("Step 5 of 5: "));
    }
}
