//! Checks the probes' events: each has the right fields, nothing else sends one, and none interrupts a promised CPU.

use std::ffi::CString;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io, process, ptr, thread};

use agent_engine::cpuset::Cpu;
use agent_engine::ids::Pid;
use anyhow::{Context, Result, ensure};
use lab_tools::cgroup::{Cgroup, MOUNT, hierarchy};
use lab_tools::workload::{Process, Work, pin, placed};
use pinwarden::probes::{CgroupVersion, EventKind, Moved};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use crate::rig::{Rig, promise};

crate::checks![
    a_cgroups_life_is_reported,
    a_write_names_its_value_result_and_writer,
    other_files_and_hierarchies_are_silent,
    a_move_names_the_task_and_the_mover,
    only_the_first_exec_under_a_new_root_is_the_workloads,
    a_promised_cpu_wakes_the_reader_without_an_interrupt,
];

/// Drains the events and keeps those about one cgroup, since the node's own daemons cause others.
fn events_about(rig: &mut Rig, wanted: agent_engine::ids::CgroupId) -> Vec<EventKind> {
    let mut events = rig.events();
    events.retain(|event| match event {
        EventKind::Write { cgroup, .. }
        | EventKind::Created { cgroup, .. }
        | EventKind::Removed { cgroup }
        | EventKind::Attached { cgroup, .. }
        | EventKind::Exec { cgroup, .. } => *cgroup == wanted,
        EventKind::Lost => true,
    });
    events
}

/// Checks that creating and removing a cgroup sends one event each, with the full path even if it is long.
fn a_cgroups_life_is_reported(rig: &mut Rig) -> Result<()> {
    let long = "x".repeat(200);
    let parent = rig.top.child(&long)?;
    for (under, name, path) in [
        (None, "short", "/probe-check/short".to_owned()),
        (Some(&parent), &long, format!("/probe-check/{long}/{long}")),
    ] {
        let cgroup = under.unwrap_or(&rig.top).child(name)?.id;
        let mut events = events_about(rig, cgroup);
        events.retain(|event| !matches!(event, EventKind::Write { .. }));
        let parent = under.unwrap_or(&rig.top).id;
        let expected = [EventKind::Created { cgroup, parent, path: path.into() }, EventKind::Removed { cgroup }];
        ensure!(events == expected, "{events:?}");
    }
    Ok(())
}

/// Checks that a `cpuset.cpus` write sends an event with its value, its result and the writing process.
fn a_write_names_its_value_result_and_writer(rig: &mut Rig) -> Result<()> {
    let cgroup = rig.top.child("written")?;
    rig.events();
    let long = format!("{}1", "0,".repeat(200));
    for (written, expected) in [("0-1\n", Ok(())), (&long, Ok(())), ("nonsense", Err(Errno::INVAL))] {
        ensure!(cgroup.write("cpuset.cpus", written).is_ok() == expected.is_ok());
        let events = events_about(rig, cgroup.id);
        let as_written = matches!(&events[..], [EventKind::Write { file, value, result, writer, .. }]
            if file.raw() == "cpuset.cpus" && value.raw() == written.trim() && *result == expected
                && writer.pid == Pid(process::id()) && writer.comm.raw() == "probe-check");
        ensure!(as_written, "{events:?}");
    }
    Ok(())
}

/// Checks that writes to other cgroup files, and cgroups in other v1 hierarchies, send no event.
fn other_files_and_hierarchies_are_silent(rig: &mut Rig) -> Result<()> {
    let cgroup = rig.top.child("quiet")?;
    rig.events();
    if hierarchy() == CgroupVersion::V2 {
        cgroup.write("cgroup.max.depth", 5)?;
    } else {
        cgroup.write("notify_on_release", 0)?;
        let elsewhere = Path::new(MOUNT).join("freezer/probe-check");
        fs::create_dir(&elsewhere)?;
        fs::remove_dir(&elsewhere)?;
    }
    let mut events = rig.events();
    events.retain(|event| match event {
        EventKind::Write { writer, .. } => writer.pid == Pid(process::id()),
        EventKind::Created { path, .. } => path.raw() == "/probe-check",
        _ => false,
    });
    ensure!(events.is_empty(), "{events:?}");
    Ok(())
}

/// Checks that moving a process or a thread to a cgroup sends an event that names it and the process that moved it.
fn a_move_names_the_task_and_the_mover(rig: &mut Rig) -> Result<()> {
    let (from, to) = (rig.top.child("from")?, rig.top.child("to")?);
    let task = Work::Sleep.start(&from, rig.far)?;
    rig.events();
    let threads = if hierarchy() == CgroupVersion::V2 { "cgroup.threads" } else { "tasks" };
    for (written, expected) in [("cgroup.procs", Moved::Process), (threads, Moved::Thread)] {
        to.write(written, task.pid())?;
        let events = events_about(rig, to.id);
        let as_moved = matches!(&events[..], [EventKind::Attached { pid, moved, by, .. }, EventKind::Write { file, .. }]
            if *pid == task.pid() && *moved == expected && by.pid == Pid(process::id()) && file.raw() == written);
        ensure!(as_moved, "{events:?}");
    }
    Ok(())
}

/// Checks that a cgroup gets one exec event, for a process under a container's root and not for the runtime's own.
fn only_the_first_exec_under_a_new_root_is_the_workloads(rig: &mut Rig) -> Result<()> {
    let (cgroup, root) = (rig.top.child("starting")?, tempfile::tempdir()?);
    let runtime = Work::Sleep.start(&cgroup, rig.far)?;
    let workload = start_under_root(root.path(), &cgroup, rig.far)?;
    let later = start_under_root(root.path(), &cgroup, rig.far)?;
    for process in [&runtime, &workload, &later] {
        // A parent resumes when the exec closes its descriptors, which is just before the tracepoint.
        let syscall = format!("/proc/{}/syscall", process.pid());
        let parked = format!("{} ", libc::SYS_futex);
        lab_tools::workload::wait_for("an exec", || {
            Ok(fs::read_to_string(&syscall)?.starts_with(&parked).then_some(()))
        })?;
    }
    let mut events = events_about(rig, cgroup.id);
    events.retain(|event| matches!(event, EventKind::Exec { .. }));
    let either = [&workload, &later].map(|process| vec![EventKind::Exec { cgroup: cgroup.id, pid: process.pid() }]);
    ensure!(either.contains(&events), "{events:?}");
    Ok(())
}

/// Starts a sleeper as a runtime would: in its own mount namespace, under a root that borrows the host's files.
fn start_under_root(root: &Path, cgroup: &Cgroup, cpu: Cpu) -> Result<Process> {
    let c_path = |path: &Path| CString::new(path.as_os_str().as_bytes());
    fs::write(root.join("workload"), "")?;
    let mut binds = vec![(c_path(&env::current_exe()?)?, c_path(&root.join("workload"))?)];
    for dir in ["lib", "lib64", "usr"].into_iter().filter(|dir| Path::new("/").join(dir).exists()) {
        fs::create_dir_all(root.join(dir))?;
        binds.push((c_path(&Path::new("/").join(dir))?, c_path(&root.join(dir))?));
    }
    let root = c_path(root)?;
    let mut command = Command::new("/workload");
    // SAFETY: the closure only makes system calls, on strings that it owns.
    unsafe {
        command.args(["work", "sleep"]).pre_exec(move || {
            let mount = |from, to, flags| libc::mount(from, to, ptr::null(), flags, ptr::null()) == 0;
            let entered = libc::unshare(libc::CLONE_NEWNS) == 0
                && mount(ptr::null(), c"/".as_ptr(), libc::MS_REC | libc::MS_PRIVATE)
                && binds.iter().all(|(from, to)| mount(from.as_ptr(), to.as_ptr(), libc::MS_BIND))
                && libc::chroot(root.as_ptr()) == 0;
            if entered { Ok(()) } else { Err(io::Error::last_os_error()) }
        });
    }
    Process::start(placed(&mut command, cgroup, cpu)?)
}

/// Checks that an event on a promised CPU wakes the ring's reader without `irq_work`, which a shared CPU does use.
fn a_promised_cpu_wakes_the_reader_without_an_interrupt(rig: &mut Rig) -> Result<()> {
    const WRITES: u64 = 50;
    let (own, [promised, shared]) = (rig.top.child("own")?, rig.near);
    promise(&mut rig.probes, &own, &[promised]);
    // Edge-triggered, as in the agent: only a wake-up makes the descriptor ready.
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(
        &poller,
        rig.probes.as_fd(),
        epoll::EventData::new_u64(0),
        epoll::EventFlags::IN | epoll::EventFlags::ET,
    )?;
    for cpu in [promised, shared] {
        let before = irq_work_interrupts(cpu)?;
        for _ in 0..WRITES {
            rig.events();
            let write = || pin(None, cpu).map_err(Into::into).and_then(|()| own.write("cpuset.cpus", "0-1"));
            thread::scope(|scope| {
                scope.spawn(write);
                let mut ready = Vec::with_capacity(1);
                epoll::wait(
                    &poller,
                    rustix::buffer::spare_capacity(&mut ready),
                    Some(&Timespec { tv_sec: 20, tv_nsec: 0 }),
                )?;
                ensure!(!ready.is_empty(), "a write on CPU {cpu} woke nobody");
                Ok(())
            })?;
        }
        // The kernel raises a few IRQ work interrupts of its own; a wake-up from the probe would raise one per write.
        let raised = irq_work_interrupts(cpu)? - before;
        ensure!((raised < WRITES / 5) == (cpu == promised), "{raised} interrupts on CPU {cpu} for {WRITES} writes");
    }
    Ok(())
}

/// The count of IRQ work interrupts on `cpu`, from `/proc/interrupts`.
fn irq_work_interrupts(cpu: Cpu) -> Result<u64> {
    let table = fs::read_to_string("/proc/interrupts")?;
    // Each architecture has its own label for the line.
    let line = table.lines().find(|line| line.ends_with("IRQ work interrupts"));
    Ok(line.and_then(|line| line.split_whitespace().nth(cpu.index() + 1)).context("no count of IRQ work")?.parse()?)
}
