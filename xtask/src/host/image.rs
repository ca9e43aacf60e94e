//! Container images for the lab's pods, in the format of `docker save`.

use std::io::Write;

use anyhow::Result;
use serde_json::json;

use super::cache;

const APPLETS: &str = "cat cut echo false grep ls mkdir sh sleep taskset true wget";

pub struct Image(tar::Builder<Vec<u8>>);

impl Image {
    /// Starts an image that has a shell and a few tools.
    pub fn with_busybox(busybox: &[u8]) -> Result<Self> {
        let mut layer = tar::Builder::new(Vec::new());
        append(&mut layer, "bin/busybox", busybox)?;
        for applet in APPLETS.split(' ') {
            let mut header = header(0);
            header.set_entry_type(tar::EntryType::Symlink);
            layer.append_link(&mut header, format!("bin/{applet}"), "busybox")?;
        }
        Ok(Self(layer))
    }

    /// Adds an executable to the container image.
    pub fn add_program(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        append(&mut self.0, &format!("bin/{name}"), bytes)
    }

    /// Adds a shared library to the container image.
    pub fn add_library(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let dir = if name.starts_with("ld-") { "lib64" } else { "lib" };
        append(&mut self.0, &format!("{dir}/{name}"), bytes)
    }

    /// Finishes the image under `tag`, and returns its archive.
    pub fn save_as(self, tag: &str) -> Result<Vec<u8>> {
        let layer = self.0.into_inner()?;
        let config = json!({
            "architecture": "amd64", "os": "linux",
            "config": {"Env": ["PATH=/bin"], "Entrypoint": ["/bin/sleep", "inf"]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", cache::sha256(&layer))]},
        });
        let manifest = json!([{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]);
        let mut image = tar::Builder::new(Vec::new());
        append(&mut image, "manifest.json", manifest.to_string().as_bytes())?;
        append(&mut image, "config.json", config.to_string().as_bytes())?;
        append(&mut image, "layer.tar", &layer)?;
        Ok(image.into_inner()?)
    }
}

/// Adds an executable file that root owns.
pub fn append(archive: &mut tar::Builder<impl Write>, name: &str, bytes: &[u8]) -> Result<()> {
    Ok(archive.append_data(&mut header(bytes.len()), name, bytes)?)
}

/// A tar header for an executable file that root owns.
fn header(size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header
}
