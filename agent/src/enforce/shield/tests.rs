use super::*;
use crate::enforce::test_node::TestNode;

const WORKQUEUES: &str = "sys/devices/virtual/workqueue/cpumask";
const PARTS: [ShieldPart; 2] = [ShieldPart::Workqueues, ShieldPart::Irqs];

/// A test node with a workqueue mask and IRQs 24 and 25, and the flags that point to it.
fn node() -> (TestNode, NodeFlags) {
    let node = TestNode::with(&[]);
    for (file, content) in [
        ("sys/devices/system/cpu/possible", "0-7"),
        (WORKQUEUES, "3f"),
        ("proc/irq/default_smp_affinity", "ff"),
        ("proc/irq/24/smp_affinity_list", "0-3"),
        ("proc/irq/25/smp_affinity_list", "2"),
        ("proc/irq/25/nvme0q2/.keep", ""),
        ("sys/kernel/irq/25/actions", "nvme0q2"),
        ("state/.keep", ""),
    ] {
        node.0.write(file, content);
    }
    let flags = NodeFlags { sys_root: node.path("sys"), proc_root: node.path("proc"), ..node.flags() };
    (node, flags)
}

/// Runs one shield pass with these CPUs promised.
fn pass(stored: &mut StoredShield, flags: &NodeFlags, promised: &str) -> Result<Shortfall, InputError> {
    let goal = Goal { promised: promised.parse().unwrap(), online: "0-7".parse().unwrap(), ..Goal::default() };
    stored.pass(&Knobs::find(flags, Path::new("no-systemd"))?, &PARTS, &goal)
}

/// The current workqueue mask and the affinities of IRQs 24 and 25.
fn settings(node: &TestNode) -> [String; 3] {
    [WORKQUEUES, "proc/irq/24/smp_affinity_list", "proc/irq/25/smp_affinity_list"]
        .map(|file| std::fs::read_to_string(node.path(file)).unwrap().trim_start_matches("000000").to_owned())
}

#[test]
fn it_only_narrows_follows_a_resize_and_is_undone_after_a_crash() {
    let (node, flags) = node();
    let dir = node.path("state");
    let mut stored = StoredShield::open(&dir).unwrap();
    assert_eq!(pass(&mut stored, &flags, "2-3").unwrap().incomplete, ["interrupt 25 nvme0q2 on CPU 2"]);
    assert_eq!(settings(&node), ["33", "0-1", "2"]);
    assert!(release(&flags, &dir, &dir, CpuSet::new()).unwrap_err().to_string().contains("stop that agent"));
    drop(stored);

    pass(&mut StoredShield::open(&dir).unwrap(), &flags, "3-4").unwrap();
    assert_eq!(settings(&node), ["27", "0-2", "2"]);
    assert_eq!(release(&flags, &dir, &dir, "0-7".parse().unwrap()).unwrap(), (3, Vec::new()));
    assert_eq!(settings(&node), ["3f", "0-3", "2"]);
    assert!(!dir.join(STORE).exists());
}

#[test]
fn an_interrupt_is_pushed_onto_an_isolated_cpu_only_if_it_has_no_other() {
    for isolation in ["isolated", "nohz_full"] {
        for (allowed, effective, promised, narrowed) in [
            ("0-7", "3", "2-3", "0-1"),
            ("0-7", "4", "4-5", "0-3"),
            ("0-7", "6", "2-3", "0-1,6"),
            ("4-7", "4", "4-5", "6-7"),
            ("0,6", "0", "2-3", "0,6"),
        ] {
            let (node, flags) = node();
            node.0.write(&format!("sys/devices/system/cpu/{isolation}"), "4-7");
            node.0.write("proc/irq/25/smp_affinity_list", allowed);
            node.0.write("proc/irq/25/effective_affinity_list", effective);
            let dir = node.path("state");
            let mut stored = StoredShield::open(&dir).unwrap();
            for (promised, expected) in [(promised, narrowed), (promised, narrowed), ("", allowed)] {
                pass(&mut stored, &flags, promised).unwrap();
                assert_eq!(settings(&node)[2], expected, "{isolation}: {allowed}, on {effective}, less {promised}");
            }
        }
    }
}

#[test]
fn nothing_is_written_that_could_not_be_stored_nor_in_a_dry_run() {
    let (node, flags) = node();
    let dir = node.path("state");
    pass(&mut StoredShield::dry_run(&dir), &flags, "2-3").unwrap();
    node.0.write("state/shield.json.new/in-the-way", "");
    assert!(pass(&mut StoredShield::open(&dir).unwrap(), &flags, "2-3").is_err());
    assert_eq!(settings(&node), ["3f", "0-3", "2"]);
}

#[test]
fn it_stops_at_a_second_writer_whose_value_then_stays() {
    let (node, flags) = node();
    let dir = node.path("state");
    let mut stored = StoredShield::open(&dir).unwrap();
    let mut fight = |_| {
        node.0.write(WORKQUEUES, "0f");
        !pass(&mut stored, &flags, "2-3").unwrap().contested.is_empty()
    };
    assert_eq!((0..10).position(&mut fight), Some(6));
    pass(&mut stored, &flags, "").unwrap();
    assert_eq!(settings(&node)[0], "0f");
}

#[test]
fn the_operators_workqueue_mask_is_the_requested_one_and_crios_default_affinity_is_left() {
    let (node, flags) = node();
    node.0.write(&format!("{WORKQUEUES}_requested"), "ff");
    let dir = node.path("state");
    let (promised, online) = ("2-3".parse().unwrap(), "0-7".parse().unwrap());
    let goal = Goal { promised, online, has_crio: true, ..Goal::default() };
    StoredShield::open(&dir).unwrap().pass(&Knobs::find(&flags, &dir).unwrap(), &PARTS, &goal).unwrap();
    assert_eq!(settings(&node)[0], "f3");
    assert_eq!(std::fs::read_to_string(node.path("proc/irq/default_smp_affinity")).unwrap(), "ff");
}
