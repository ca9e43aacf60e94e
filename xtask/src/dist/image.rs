//! Writes an OCI image archive. The same binary always gives the same bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use super::sources::{VERSION, read};
use crate::host::cache::sha256;
use crate::host::process::tool;
use crate::host::workspace;

const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// Contents and mode by path.
type Files = BTreeMap<PathBuf, (Vec<u8>, u32)>;

/// Builds the image `localhost/pinwarden:VERSION`, for `ctr images import`, `skopeo`, `podman load` or `docker load`.
/// Its index has this machine's `binary` and, if given, the static binary `arm64`.
pub fn archive(binary: &Path, arm64: Option<&Path>) -> Result<Vec<u8>> {
    let (name, mut files) = (format!("localhost/pinwarden:{VERSION}"), Files::new());
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let own = add_image(&mut files, architecture, &root_files(binary, &libraries(binary)?)?)?;
    let other = arm64.map(|binary| add_image(&mut files, "arm64", &root_files(binary, &[])?)).transpose()?;
    let manifests: Vec<_> = [&own].into_iter().chain(&other).map(|image| &image.manifest).collect();
    let index = json!({"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": manifests});
    let mut index = add_blob(&mut files, INDEX_TYPE, index.to_string().into());
    index["annotations"] = json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});

    let (config, layer) = (blob_path(&own.config), blob_path(&own.layer));
    for (path, contents) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "manifests": [index]})),
        // Older versions of Docker read only this.
        ("manifest.json", json!([{"Config": config, "RepoTags": [name], "Layers": [layer]}])),
    ] {
        files.insert(path.into(), (contents.to_string().into(), 0o644));
    }
    tar(&files)
}

/// The descriptors of one architecture's blobs.
struct Image {
    manifest: Value,
    config: Value,
    layer: Value,
}

/// Adds the layer, config and manifest of one architecture's image to `files`.
fn add_image(files: &mut Files, architecture: &str, root: &Files) -> Result<Image> {
    let layer = add_blob(files, "application/vnd.oci.image.layer.v1.tar", tar(root)?);
    let config = json!({
        "architecture": architecture,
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
    let config = add_blob(files, "application/vnd.oci.image.config.v1+json", config.to_string().into());
    let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": [layer]});
    let mut manifest = add_blob(files, MANIFEST_TYPE, manifest.to_string().into());
    manifest["platform"] = json!({"architecture": architecture, "os": "linux"});
    Ok(Image { manifest, config, layer })
}

/// Adds a blob to `files`, and returns its OCI descriptor.
fn add_blob(files: &mut Files, media_type: &str, bytes: Vec<u8>) -> Value {
    let descriptor =
        json!({"mediaType": media_type, "digest": format!("sha256:{}", sha256(&bytes)), "size": bytes.len()});
    files.insert(blob_path(&descriptor).into(), (bytes, 0o644));
    descriptor
}

/// The shared libraries that a binary needs, with its loader.
pub fn libraries(binary: &Path) -> Result<Vec<PathBuf>> {
    // For a static binary `ldd` lists none, and may exit with 1.
    let listing = tool("ldd")?.arg(binary).output()?.stdout;
    Ok(String::from_utf8(listing)?.split_whitespace().filter(|word| word.starts_with('/')).map(Into::into).collect())
}

/// The image's root file system: the binary, the licences and `libraries`.
fn root_files(binary: &Path, libraries: &[PathBuf]) -> Result<Files> {
    let mut files = Files::from([("usr/local/bin/pinwarden".into(), (read(binary)?, 0o755))]);
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        files.insert(
            Path::new("usr/share/licenses/pinwarden").join(licence),
            (read(&workspace().join(licence))?, 0o644),
        );
    }
    for library in libraries {
        files.insert(library.strip_prefix("/")?.into(), (read(library)?, 0o755));
    }
    Ok(files)
}

/// The path in an OCI archive of the blob that `descriptor` names.
fn blob_path(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

/// Packs `files` into a reproducible tar archive.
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
