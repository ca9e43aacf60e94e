//! Names and numbers that identify things, each with a type of its own.

use std::borrow::Borrow;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::Text;

macro_rules! names {
    ($show:path: $($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Text);

        impl $name {
            /// The name unescaped: for comparing and encoding, not for printing.
            pub fn raw(&self) -> &str {
                self.0.raw()
            }
        }

        impl<T: Into<Text>> From<T> for $name {
            fn from(name: T) -> Self {
                Self(name.into())
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                self.raw()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                $show(&self.0, out)
            }
        }
    )*};
}

names! {
    Text::show_name:
    NodeName;
    Namespace;
    PodName;
    /// Kubelet's UID for a pod, which for a static pod is its config hash.
    PodUid;
    ContainerName;
    /// The runtime's ID for one run of a container, without the `containerd://` prefix.
    ContainerId;
}

names! {
    fmt::Display::fmt:
    /// A cgroup's path from the root of its hierarchy, starting with `/`.
    CgroupPath;
}

/// The kernel's ID for a cgroup, which equals its directory's inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CgroupId(pub u64);

/// A process or thread ID in the host's PID namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Pid(pub u32);

impl fmt::Display for Pid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// A container as kubelet knows it: the same across restarts. Stored as `UID/name`, so that it can key a JSON map.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ContainerKey {
    pub pod: PodUid,
    pub container: ContainerName,
}

impl From<ContainerKey> for String {
    fn from(key: ContainerKey) -> Self {
        format!("{}/{}", key.pod.raw(), key.container.raw())
    }
}

impl TryFrom<String> for ContainerKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (pod, container) = text.split_once('/').ok_or("expected a pod's UID, a slash and a container's name")?;
        Ok(Self { pod: pod.into(), container: container.into() })
    }
}

/// A pod's namespace and name, which successive pods can reuse.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodRef {
    pub namespace: Namespace,
    pub name: PodName,
}

impl std::fmt::Display for PodRef {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)
    }
}
