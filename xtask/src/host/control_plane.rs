//! A fresh Kubernetes control plane on the host's loopback address, where it runs at full speed.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tempfile::TempDir;

use super::cache;
use super::ports::free_port;
use super::process::{Daemon, output, tool};
use crate::host::wait::wait_until;

/// The API server's address in the guest. As the first address of the service range, it is also the one pods get.
pub const API_IN_GUEST: &str = "10.0.2.97";
const SERVICE_RANGE: &str = "10.0.2.96/27";
const CONTROLLERS: &str = "daemonset,deployment,job,replicaset,garbagecollector,namespace,root-ca-cert-publisher,serviceaccount,resourceclaim-controller,statefulset,disruption,resourcequota";

/// The Unix socket of `kubectl proxy`, in the private directory. It has the administrator's rights.
const PROXY: &str = "api.sock";

pub struct ControlPlane {
    /// etcd, then the scheduler, the controller manager and the proxy.
    others: Vec<Daemon>,
    api_server: Option<Daemon>,
    /// Keys and data, readable only by this user.
    private: TempDir,
    bin: PathBuf,
    logs: PathBuf,
    pub api_port: u16,
    /// Kubelet's port, the same on the host's loopback as in the guest: the API server dials what kubelet announces.
    pub kubelet_port: u16,
    etcd_url: String,
    admin_token: String,
    node_token: String,
}

impl ControlPlane {
    /// Starts etcd and the API server without waiting, so that the guest can boot meanwhile. `finish_starting` waits.
    pub fn start(logs: &Path) -> Result<Self> {
        let mut plane = Self {
            others: Vec::new(),
            api_server: None,
            private: tempfile::Builder::new().prefix("pinwarden-lab-").tempdir()?,
            bin: cache::kubernetes()?.join("bin"),
            logs: logs.to_owned(),
            api_port: free_port()?,
            kubelet_port: free_port()?,
            etcd_url: format!("http://127.0.0.1:{}", free_port()?),
            admin_token: secret()?,
            node_token: secret()?,
        };
        fs::set_permissions(plane.private.path(), std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        plane.write_credentials()?;
        let (client, peer) = (&plane.etcd_url, format!("http://127.0.0.1:{}", free_port()?));
        let etcd = plane.daemon(
            "etcd",
            &format!(
                "--data-dir=etcd --listen-client-urls={client} --advertise-client-urls={client} \
                 --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
            ),
        )?;
        plane.others.push(etcd);
        plane.start_api_server()?;
        Ok(plane)
    }

    /// Waits for the API server, then starts the scheduler, the controller manager and the proxy.
    pub fn finish_starting(&mut self) -> Result<()> {
        self.wait_for_api_server()?;
        let common = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0";
        let controllers = format!("{common} --controllers={CONTROLLERS} --root-ca-file=ca.crt");
        self.others.push(self.daemon("kube-scheduler", common)?);
        self.others.push(self.daemon("kube-controller-manager", &controllers)?);
        self.others.push(self.daemon("kubectl", &format!("proxy --kubeconfig=kubeconfig --unix-socket={PROXY}"))?);
        wait_until("the API's proxy answers", || Ok(self.read("/readyz").is_ok()))
    }

    /// Reads an API path, like `kubectl get --raw`. Starting kubectl for each poll would take a third of a core.
    pub fn read(&self, path: &str) -> Result<String> {
        let mut stream = UnixStream::connect(self.private.path().join(PROXY))?;
        stream.set_read_timeout(Some(Duration::from_mins(1)))?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes())?;
        let answer = io::read_to_string(stream)?;
        let (head, body) = answer.split_once("\r\n\r\n").unwrap_or_default();
        ensure!(head.split(' ').nth(1) == Some("200"), "GET {path}: {answer}");
        Ok(body.to_owned())
    }

    pub fn start_api_server(&mut self) -> Result<()> {
        // This etcd cannot report the progress of a watch, which the watch cache needs. The node's address exists
        // only inside QEMU, so the server is told to dial an ExternalIP, which is the host's loopback or none.
        let flags = format!(
            "--etcd-servers={} --watch-cache=false --bind-address=127.0.0.1 --secure-port={} \
             --kubelet-preferred-address-types=ExternalIP --endpoint-reconciler-type=none \
             --advertise-address={API_IN_GUEST} --service-cluster-ip-range={SERVICE_RANGE} \
             --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=tokens.csv \
             --authorization-mode=Node,RBAC --allow-privileged --disable-admission-plugins=TaintNodesByCondition \
             --service-account-issuer=https://lab.invalid --service-account-key-file=api.key \
             --service-account-signing-key-file=api.key \
             --kubelet-client-certificate=api.crt --kubelet-client-key=api.key",
            self.etcd_url, self.api_port
        );
        if self.api_server.is_none() {
            self.api_server = Some(self.daemon("kube-apiserver", &flags)?);
        }
        Ok(())
    }

    pub fn wait_for_api_server(&mut self) -> Result<()> {
        wait_until("the API server is ready", || {
            self.others.iter_mut().chain(&mut self.api_server).try_for_each(Daemon::ensure_running)?;
            Ok(output(self.client("kubectl").args(["get", "--raw", "/readyz"])).is_ok())
        })
    }

    pub fn signal_api_server(&self, signal: rustix::process::Signal) -> Result<()> {
        self.api_server.as_ref().map_or(Ok(()), |server| server.signal(signal))
    }

    pub fn stop_api_server(&mut self) {
        self.api_server = None;
    }

    /// A `kubectl` or `helm` command that acts as the cluster's administrator, with none of the user's own settings.
    pub fn client(&self, program: &str) -> Command {
        let mut command = Command::new(self.bin.join(program));
        command.env_clear().env("HOME", self.private.path()).env("KUBECONFIG", self.kubeconfig());
        command
    }

    /// Writes a separate kubeconfig that authenticates with `token`, and returns its path. `user` only names the file.
    pub fn kubeconfig_for(&self, user: &str, token: &str) -> Result<PathBuf> {
        let path = self.private.path().join(format!("{user}.kubeconfig"));
        fs::write(&path, self.kubeconfig_text(&format!("127.0.0.1:{}", self.api_port), token)?)?;
        Ok(path)
    }

    /// The path of the administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.private.path().join("kubeconfig")
    }

    /// The credentials that the guest needs, with their paths there.
    pub fn guest_files(&self) -> Result<Vec<(&'static str, String)>> {
        Ok(vec![
            ("/etc/kubernetes/ca.crt", fs::read_to_string(self.private.path().join("ca.crt"))?),
            ("/etc/kubernetes/node.kubeconfig", self.kubeconfig_text(API_IN_GUEST, &self.node_token)?),
            ("/etc/kubernetes/admin.kubeconfig", self.kubeconfig_text(API_IN_GUEST, &self.admin_token)?),
        ])
    }

    /// Starts a control-plane program in the private directory, with its own log file.
    fn daemon(&self, program: &str, flags: &str) -> Result<Daemon> {
        let mut command = Command::new(self.bin.join(program));
        command.env_clear().current_dir(self.private.path()).args(flags.split_whitespace());
        Daemon::start(&mut command, &self.logs.join(format!("{program}.log")))
    }

    /// Generates the certificates, the token file and the administrator's kubeconfig.
    fn write_credentials(&self) -> Result<()> {
        let dir = self.private.path();
        // A separate CA is needed: rustls refuses a server certificate that is itself a CA's.
        let server = format!(
            "-subj /CN=lab -keyout api.key -out api.crt -CA ca.crt -CAkey ca.key \
             -addext basicConstraints=critical,CA:FALSE -addext subjectAltName=IP:127.0.0.1,IP:{API_IN_GUEST}"
        );
        for certificate in ["-subj /CN=lab-ca -keyout ca.key -out ca.crt", &server] {
            let request = format!("req -x509 -newkey rsa:2048 -nodes -days 30 {certificate}");
            output(tool("openssl")?.current_dir(dir).args(request.split_whitespace()))?;
        }
        let (admin, node) = (&self.admin_token, &self.node_token);
        let users = format!("{admin},admin,1,system:masters\n{node},system:node:node1,2,system:nodes\n");
        fs::write(dir.join("tokens.csv"), users)?;
        Ok(fs::write(self.kubeconfig(), self.kubeconfig_text(&format!("127.0.0.1:{}", self.api_port), admin)?)?)
    }

    /// A kubeconfig for `server` that authenticates with `token`.
    fn kubeconfig_text(&self, server: &str, token: &str) -> Result<String> {
        let authority = BASE64_STANDARD.encode(fs::read(self.private.path().join("ca.crt"))?);
        let cluster = json!({"server": format!("https://{server}"), "certificate-authority-data": authority});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        });
        Ok(config.to_string())
    }
}

/// A random 256-bit token, in hexadecimal.
pub fn secret() -> Result<String> {
    let mut bytes = [0; 32];
    fs::File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(cache::sha256(&bytes))
}
