//! Writes an OCI image archive. The same binary always gives the same bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use super::sources::{VERSION, read};
use crate::lab::host::cache::sha256;
use crate::lab::host::process::tool;
use crate::lab::host::workspace;

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// Contents and mode by path.
type Files = BTreeMap<PathBuf, (Vec<u8>, u32)>;

/// The image `localhost/pinwarden:VERSION`, for `ctr images import`, `skopeo`, `podman load` or `docker load`.
pub fn archive(binary: &Path) -> Result<Vec<u8>> {
    let name = format!("localhost/pinwarden:{VERSION}");
    let mut files = Files::new();
    let mut blob = |media_type: &str, bytes: Vec<u8>| {
        let digest = format!("sha256:{}", sha256(&bytes));
        let descriptor = json!({"mediaType": media_type, "digest": digest, "size": bytes.len()});
        files.insert(blob_path(&descriptor).into(), (bytes, 0o644));
        descriptor
    };
    let layer = blob("application/vnd.oci.image.layer.v1.tar", tar(&root_files(binary)?)?);
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "config": {
            "Env": ["PATH=/usr/local/bin"], "Entrypoint": ["pinwarden"], "Cmd": ["run"],
            "Labels": {
                "org.opencontainers.image.title": "pinwarden",
                "org.opencontainers.image.version": VERSION,
                "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
            },
        },
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    });
    let config = blob("application/vnd.oci.image.config.v1+json", config.to_string().into());
    let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": [layer]});
    let mut manifest = blob(MANIFEST_TYPE, manifest.to_string().into());
    manifest["annotations"] = json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});

    for (path, contents) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
        // Older versions of Docker read only this.
        ("manifest.json", json!([{"Config": blob_path(&config), "RepoTags": [name], "Layers": [blob_path(&layer)]}])),
    ] {
        files.insert(path.into(), (contents.to_string().into(), 0o644));
    }
    tar(&files)
}

/// The shared libraries that a binary needs, with its loader.
pub fn libraries(binary: &Path) -> Result<Vec<PathBuf>> {
    // For a static binary `ldd` lists none, and may exit with 1.
    let listing = tool("ldd")?.arg(binary).output()?.stdout;
    Ok(String::from_utf8(listing)?.split_whitespace().filter(|word| word.starts_with('/')).map(Into::into).collect())
}

fn root_files(binary: &Path) -> Result<Files> {
    let mut files = Files::from([("usr/local/bin/pinwarden".into(), (read(binary)?, 0o755))]);
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        files.insert(
            Path::new("usr/share/licenses/pinwarden").join(licence),
            (read(&workspace().join(licence))?, 0o644),
        );
    }
    for library in libraries(binary)? {
        files.insert(library.strip_prefix("/")?.into(), (read(&library)?, 0o755));
    }
    Ok(files)
}

fn blob_path(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

fn tar(files: &Files) -> Result<Vec<u8>> {
    let parents = files.keys().flat_map(|path| path.ancestors().skip(1));
    let dirs: BTreeSet<_> = parents.filter(|dir| !dir.as_os_str().is_empty()).collect();
    let dirs = dirs.into_iter().map(|dir| (dir, EntryType::Directory, &[][..], 0o755));
    let files = files.iter().map(|(path, (bytes, mode))| (path.as_path(), EntryType::Regular, &bytes[..], *mode));
    let mut archive = Builder::new(Vec::new());
    for (path, kind, bytes, mode) in dirs.chain(files) {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_size(bytes.len() as u64);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, path, bytes)?;
    }
    Ok(archive.into_inner()?)
}
