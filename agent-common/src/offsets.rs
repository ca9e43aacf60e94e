//! The fields of kernel structures that the probes read. User space finds their offsets in the kernel's BTF.

macro_rules! fields {
    ($($field:ident: $structure:literal $($path:literal)|+;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Field {
            $($field),*
        }

        impl Field {
            pub const ALL: &[Self] = &[$(Self::$field),*];

            /// The structure, and each path that the field has had in it.
            pub fn location(self) -> (&'static str, &'static [&'static str]) {
                match self {
                    $(Self::$field => ($structure, &[$($path),+])),*
                }
            }
        }
    };
}

fields! {
    TaskPid: "task_struct" "pid";
    TaskTgid: "task_struct" "tgid";
    TaskFlags: "task_struct" "flags";
    TaskComm: "task_struct" "comm";
    TaskCgroups: "task_struct" "cgroups";
    TaskOnCpu: "task_struct" "on_cpu";
    TaskCpu: "task_struct" "thread_info.cpu" | "cpu";
    TaskParent: "task_struct" "real_parent";
    TaskFs: "task_struct" "fs";
    FsRoot: "fs_struct" "root.dentry";
    SetDefault: "css_set" "dfl_cgrp";
    SetControllers: "css_set" "subsys";
    StateCgroup: "cgroup_subsys_state" "cgroup";
    CgroupNode: "cgroup" "kn";
    CgroupRoot: "cgroup" "root";
    RootId: "cgroup_root" "hierarchy_id";
    RootControllers: "cgroup_root" "subsys_mask";
    NodeId: "kernfs_node" "id";
    NodeParent: "kernfs_node" "__parent" | "parent";
    NodeName: "kernfs_node" "name";
    NodePrivate: "kernfs_node" "priv";
    FileNode: "kernfs_open_file" "kn";
}

/// Offsets in bytes, indexed by [`Field`].
pub type Offsets = [u32; Field::ALL.len()];
