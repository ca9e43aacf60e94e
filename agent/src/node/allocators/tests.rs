use std::fs::File;
use std::time::SystemTime;

use agent_engine::ids::ContainerKey;
use agent_engine::pod::Pod;
use agent_engine::status::Subject;
use agent_engine::time::after;

use super::*;
use crate::sources::test_tree::Tree;

const CLAIM_FILE: &str = "root/var/run/cdi/dra.k8s.io-cpu_claim-c1.json";
const CLAIM: &str =
    r#"{"kind":"dra.k8s.io/cpu","devices":[{"name":"claim-c1","containerEdits":{"env":["DRA_CPUSET_c1=4-5"]}}]}"#;
const CACHE_FILE: &str = "root/var/lib/nri-resource-policy/cache";

/// A node under policy `none`, on which kubelet lists the claim as `ran/du/app`'s.
struct Node {
    tree: Tree,
    allocators: Allocators,
    view: NodeView,
    now: Timestamp,
}

impl Node {
    /// A node with these files, refreshed once.
    fn with(files: &[(&str, &str)]) -> Self {
        let tree = Tree::with(&[&[("root/etc/hostname", "")], files].concat());
        let allocators = Allocators {
            host: tree.root().into(),
            kubelet_dir: tree.root().join("kubelet"),
            followed: readers().into_iter().map(|reader| (reader, Found::Nothing)).collect(),
            search: Periodic::default(),
            doubt: None,
        };
        let mut view = NodeView { policy: Some(CpuPolicy::None), ..NodeView::default() };
        let pod: Pod = serde_json::from_str(r#"{"metadata":{"name":"du","namespace":"ran","uid":"90d1"}}"#).unwrap();
        view.pods.insert("90d1".into(), pod.into());
        let mut node = Self { tree, allocators, view, now: clock::now() };
        node.refresh_later();
        node
    }

    /// Advances the clock by a minute and refreshes the allocators.
    fn refresh_later(&mut self) {
        self.now = after(self.now, Duration::from_mins(1));
        let user = Subject { namespace: "ran".into(), pod: "du".into(), container: "app".into(), ..Subject::default() };
        let listing = ClaimListing {
            asked: self.now,
            users: vec![("dra.k8s.io/cpu=claim-c1".into(), user)],
            ..ClaimListing::default()
        };
        self.allocators.refresh(&mut self.view, Some(&listing), self.now);
    }

    /// The merged promises, on a node where kubelet has made none.
    fn assignments(&self) -> Option<Assignments> {
        self.allocators.added_to(Some(&Assignments::default()), &self.view).map(Cow::into_owned)
    }

    /// Why `source` is down, or an empty string if it is up.
    fn why_down(&self, source: Source) -> &str {
        match &self.view.sources[&source] {
            SourceState::Down(why) => why.raw(),
            SourceState::Up => "",
        }
    }
}

#[test]
fn other_drivers_files_make_no_allocator_even_when_damaged() {
    let node =
        Node::with(&[("root/var/run/cdi/gpu.json", r#"{"kind":"example.com/gpu"}"#), ("root/var/run/cdi/x.json", "{")]);
    assert!(!node.view.has_other_allocator() && node.view.is_up(Source::Allocators));
    assert_eq!(node.assignments(), Some(Assignments::default()));
}

#[test]
fn a_claim_is_a_promise_that_keeps_its_time_and_ends_with_its_file() {
    let mut node = Node::with(&[(CLAIM_FILE, CLAIM), ("kubelet/plugins_registry/dra.cpu-reg.sock", "")]);
    let (first, key) = (node.assignments().unwrap(), ContainerKey { pod: "90d1".into(), container: "app".into() });
    assert_eq!((first.due(&key).to_string(), first.terms[&key].authority), ("4-5".into(), Authority::DraDriverCpu));

    node.tree.write("root/var/run/cdi/gpu.json", r#"{"kind":"example.com/gpu"}"#);
    node.refresh_later();
    assert_eq!(node.assignments(), Some(first));

    std::fs::remove_file(node.tree.root().join(CLAIM_FILE)).unwrap();
    node.refresh_later();
    assert!(node.view.is_up(Source::DraDriverCpu) && node.assignments().unwrap().containers.is_empty());
}

#[test]
fn a_damaged_record_is_named_and_not_quoted() {
    for (file, source) in [(CLAIM_FILE, Source::DraDriverCpu), (CACHE_FILE, Source::NriTopologyAware)] {
        let node = Node::with(&[(file, r#"{"kind": ["SECRET"], "Version": ["SECRET"]}"#)]);
        let why = node.why_down(source);
        assert!(why.starts_with(&file["root".len()..]) && !why.contains("SECRET"), "{why}");
        assert_eq!(node.assignments(), None);
    }
}

#[test]
fn an_allocator_that_is_not_followed_is_named_unless_its_file_has_outlived_a_boot() {
    for (file, name) in [
        (CACHE_FILE, "balloons"),
        ("root/var/run/koordlet", "Koordinator"),
        ("root/var/lib/katalyst/qrm_advisor/cpu_plugin_state", "Katalyst"),
    ] {
        let mut node = Node::with(&[(file, r#"{"Version":"1","PolicyName":"balloons"}"#)]);
        assert!(node.why_down(Source::Allocators).contains(name) && node.assignments().is_none(), "{name}");
        File::open(node.tree.root().join(file)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        node.refresh_later();
        assert_eq!(node.view.has_other_allocator(), file.contains("/run/"), "{name}");
    }
}

#[test]
fn a_host_that_cannot_be_searched_does_not_pass_for_one_with_no_allocator() {
    let mut node = Node::with(&[]);
    std::fs::remove_dir_all(node.tree.root().join("root")).unwrap();
    node.refresh_later();
    assert!(node.why_down(Source::Allocators).starts_with("cannot look for other allocators"));
}

#[test]
fn manage_is_told_of_one_that_comes_later() {
    let mut node = Node::with(&[]);
    node.view.mode = Mode::Manage;
    node.tree.write(CLAIM_FILE, CLAIM);
    node.refresh_later();
    assert!(node.why_down(Source::Allocators).starts_with("dra-driver-cpu assigns CPUs here too"));
}
