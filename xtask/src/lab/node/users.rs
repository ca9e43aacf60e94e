//! Users with few RBAC permissions, who run the real `kubectl` with the plugin on its path.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{Lab, Output};
use crate::host::{target_dir, workspace};

/// A service account in the namespace `default`, which may read pods and nodes.
pub struct User<'a> {
    lab: &'a Lab,
    pub kubeconfig: PathBuf,
}

impl Lab {
    /// Creates a service account that may read pods and nodes, with its own kubeconfig.
    pub fn user(&self, name: &str) -> Result<User<'_>> {
        self.kubectl(&["create", "serviceaccount", name])?;
        self.grant(name, "get,list", "pods,nodes")?;
        let kubeconfig = self.plane.borrow().kubeconfig_for(name, self.kubectl(&["create", "token", name])?.trim())?;
        Ok(User { lab: self, kubeconfig })
    }

    /// Grants `user` these verbs on these resources, in every namespace.
    pub fn grant(&self, user: &str, verbs: &str, resources: &str) -> Result<()> {
        let (role, account) = (format!("{user}-{}", verbs.replace(',', "-")), format!("default:{user}"));
        self.kubectl(&["create", "clusterrole", &role, "--verb", verbs, "--resource", resources])?;
        self.kubectl(&["create", "clusterrolebinding", &role, "--clusterrole", &role, "--serviceaccount", &account])
            .map(drop)
    }
}

impl User<'_> {
    /// Runs `kubectl ARGUMENTS` as this user, in the scenario's log directory.
    pub fn kubectl<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Result<Output> {
        let path =
            std::env::join_paths([target_dir().join("debug"), workspace().join("kubectl-pinwarden"), "/bin".into()])?;
        let mut kubectl = self.lab.plane.borrow().client("kubectl");
        kubectl.env("KUBECONFIG", &self.kubeconfig).env("PATH", path).current_dir(self.lab.logs());
        let ended = kubectl.args(arguments).stdin(std::process::Stdio::null()).output()?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ok(Output {
            code: ended.status.code().unwrap_or(255).try_into()?,
            stdout: text(&ended.stdout),
            stderr: text(&ended.stderr),
        })
    }

    /// Runs `kubectl pinwarden ARGUMENTS`, which must exit with `code` and print each of `words`. Returns its stdout.
    pub fn run_plugin(&self, arguments: &str, code: u8, words: &[&str]) -> Result<String> {
        let start = std::time::Instant::now();
        let Output { code: exited, stdout, stderr } =
            self.kubectl(["pinwarden"].into_iter().chain(arguments.split(' ')))?;
        let entry = format!("$ kubectl pinwarden {arguments}\n{stdout}{stderr}[{exited}, {:.1?}]\n\n", start.elapsed());
        let transcript = std::fs::File::options().create(true).append(true).open(self.lab.logs().join("kubectl.txt"));
        std::io::Write::write_all(&mut transcript?, entry.as_bytes())?;
        let has = |word: &&str| stdout.contains(word) || stderr.contains(word);
        ensure!(exited == code && words.iter().all(has), "expected exit status {code} and {words:?}:\n{entry}");
        Ok(stdout)
    }

    /// Runs the plugin with `-o json`, which must exit with `code`, and parses its output.
    pub fn json(&self, arguments: &str, code: u8) -> Result<Value> {
        Ok(serde_json::from_str(&self.run_plugin(&format!("{arguments} -o json"), code, &[])?)?)
    }
}
