//! The kubectl plugin's archive, and its manifest for krew.

use std::env::consts::ARCH;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;

use super::sources::{VERSION, read};
use crate::host::image::append;
use crate::host::process::tool;
use crate::host::{cache, workspace};

pub(super) const PROGRAM: &str = "kubectl-pinwarden";
const EXTRA_FILES: [(&str, &str); 3] = [
    ("kubectl_complete-pinwarden", "kubectl-pinwarden/kubectl_complete-pinwarden"),
    ("LICENSE-APACHE", "LICENSE-APACHE"),
    ("LICENSE-MIT", "LICENSE-MIT"),
];

/// The name and contents of the plugin's archive and of its krew manifest. `url` is where they will be published.
pub(super) fn files(binary: &Path, url: &str) -> Result<[(String, Vec<u8>); 2]> {
    let arch = if ARCH == "x86_64" { "amd64" } else { "arm64" };
    let (name, archive) = (format!("{PROGRAM}-v{VERSION}-linux-{arch}.tar.gz"), archive(binary)?);
    let manifest = json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2", "kind": "Plugin", "metadata": {"name": "pinwarden"},
        "spec": {
            "version": format!("v{VERSION}"),
            "shortDescription": "Verify and resize pods' exclusive CPUs",
            "description": "Shows whether each pod has the exclusive CPUs that it was promised, who took them, and where a pod would fit.",
            "caveats": "It needs pinwarden's agents in the cluster, and their chart's reader Role.",
            "platforms": [{
                "selector": {"matchLabels": {"os": "linux", "arch": arch}},
                "uri": format!("{}/{name}", url.trim_end_matches('/')), "sha256": cache::sha256(&archive), "bin": PROGRAM,
            }],
        },
    });
    Ok([(name, archive), ("pinwarden.yaml".into(), serde_saphyr::to_string(&manifest)?.into())])
}

/// Packs the plugin, its completion script and the licences into a `.tar.gz`.
fn archive(binary: &Path) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(tempfile::NamedTempFile::new()?);
    append(&mut archive, PROGRAM, &read(binary)?)?;
    for (name, source) in EXTRA_FILES {
        append(&mut archive, name, &read(&workspace().join(source))?)?;
    }
    let plain = archive.into_inner()?;
    let packed = tool("gzip")?.args(["--no-name", "--stdout"]).arg(plain.path()).output()?;
    ensure!(packed.status.success(), "gzip failed: {}", String::from_utf8_lossy(&packed.stderr));
    Ok(packed.stdout)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::host::process::output;

    #[test]
    fn the_manifest_describes_the_archive() -> Result<()> {
        let [(name, archive), (_, manifest)] = files(&workspace().join("README.md"), "https://example.org/v1/")?;
        let platform = serde_saphyr::from_slice::<Value>(&manifest)?["spec"]["platforms"][0].take();
        assert_eq!(platform["uri"], format!("https://example.org/v1/{name}"));
        assert_eq!(platform["sha256"], cache::sha256(&archive));
        let saved = tempfile::NamedTempFile::new()?;
        std::fs::write(&saved, archive)?;
        let listed = output(tool("tar")?.arg("-tzf").arg(saved.path()))?;
        assert_eq!(
            listed.lines().collect::<Vec<_>>(),
            [PROGRAM, "kubectl_complete-pinwarden", "LICENSE-APACHE", "LICENSE-MIT"]
        );
        Ok(())
    }
}
