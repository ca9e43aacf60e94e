//! The few things that aya does not wrap: mapped arrays, batched reads, a program's missed runs, an iterator over one
//! task, and links that are plain descriptors, to pin or to make on another thread.

use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::ptr::{self, NonNull};
use std::{io, mem, slice};

use agent_common::stalls::{SendKey, SendTotal, StallSlot};
use agent_common::threads::{EventQuotas, ThreadEvent};
use agent_common::{
    Comm, EventHeader, Exit, Migrations, Ownership, RunKey, RunTotal, Shared, Signals, Slot, TaskDetails,
};
use agent_engine::ids::Pid;
use aya::maps::MapData;
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_info, perf_event_attr};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

/// A type that the kernel may fill.
///
/// # Safety
///
/// Every bit pattern must be a value, and there must be no implicit padding.
pub(super) unsafe trait Plain: Default {}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: `repr(C)`, and only integers, with explicit padding.
        unsafe impl Plain for $type {}
    )*};
}
plain!(u32, u64, Comm, EventHeader, Exit, Migrations, Ownership, RunKey, RunTotal);
plain!(SendKey, SendTotal, Shared<u64>, Signals, Slot, StallSlot, TaskDetails, EventQuotas, ThreadEvent);

/// Reads a plain value that a probe wrote, from the start of `bytes`.
pub(super) fn from_bytes<T: Plain>(bytes: &[u8]) -> Option<T> {
    // SAFETY: there are enough bytes, and any will do.
    (bytes.len() >= size_of::<T>()).then(|| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

/// An array map, mapped into this process.
pub(super) struct Mapped<T> {
    start: NonNull<T>,
    len: usize,
}

// SAFETY: the mapping belongs to this value, and not to a thread.
unsafe impl<T: Send> Send for Mapped<T> {}

impl<T: Plain> Mapped<T> {
    /// Maps a BPF array into this process's memory.
    pub(super) fn new(map: &MapData) -> io::Result<Self> {
        let len = map.info().map_err(io::Error::other)?.max_entries() as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, which the kernel refuses if it is longer than the map.
        let start = unsafe { mmap(ptr::null_mut(), len * size_of::<T>(), access, MapFlags::SHARED, map.fd(), 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }
}

impl<T> Deref for Mapped<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping lives as long as `self`, and whatever the probes write is in a `Shared`.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows it any more.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.len * size_of::<T>()) };
    }
}

/// A hash map whose keys and values have the sizes of `K` and `V`.
pub(super) struct Table<K, V> {
    map: MapData,
    types: std::marker::PhantomData<(K, V)>,
}

impl<K: Plain + Copy, V: Plain + Copy> Table<K, V> {
    /// Wraps a BPF hash map, checking the sizes of its keys and values.
    pub(super) fn new(map: MapData) -> io::Result<Self> {
        let info = map.info().map_err(io::Error::other)?;
        if (info.key_size() as usize, info.value_size() as usize) != (size_of::<K>(), size_of::<V>()) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self { map, types: std::marker::PhantomData })
    }

    pub(super) fn get(&self, key: K) -> io::Result<Option<V>> {
        let mut value = V::default();
        Ok(is_found(self.call_with_key(bpf_cmd::BPF_MAP_LOOKUP_ELEM, key, &raw mut value))?.then_some(value))
    }

    pub(super) fn insert(&self, key: K, mut value: V) -> io::Result<()> {
        self.call_with_key(bpf_cmd::BPF_MAP_UPDATE_ELEM, key, &raw mut value)
    }

    pub(super) fn remove(&self, key: K) -> io::Result<()> {
        is_found(self.call_with_key(bpf_cmd::BPF_MAP_DELETE_ELEM, key, ptr::null_mut())).map(drop)
    }

    /// Reads every entry of the BPF map.
    pub(super) fn entries(&self) -> io::Result<Vec<(K, V)>> {
        self.in_batches(bpf_cmd::BPF_MAP_LOOKUP_BATCH)
    }

    /// Reads and deletes every entry of the BPF map.
    pub(super) fn drain(&self) -> io::Result<Vec<(K, V)>> {
        self.in_batches(bpf_cmd::BPF_MAP_LOOKUP_AND_DELETE_BATCH)
    }

    /// Runs a `bpf()` command on one key of the map.
    fn call_with_key(&self, command: bpf_cmd, key: K, value: *mut V) -> io::Result<()> {
        let mut attributes = no_attributes();
        attributes.__bindgen_anon_2.map_fd = descriptor(self.map.fd().as_fd());
        attributes.__bindgen_anon_2.key = &raw const key as u64;
        attributes.__bindgen_anon_2.__bindgen_anon_1.value = value as u64;
        // SAFETY: `new` checked the sizes of the key and the value.
        unsafe { bpf(command, &mut attributes) }.map(drop)
    }

    /// Runs a batch lookup command over the whole map, and returns the entries.
    fn in_batches(&self, command: bpf_cmd) -> io::Result<Vec<(K, V)>> {
        const BATCH: u32 = 256;
        let (mut keys, mut values) = ([K::default(); BATCH as usize], [V::default(); BATCH as usize]);
        let (mut entries, mut bucket) = (Vec::new(), 0_u32);
        loop {
            let mut attributes = no_attributes();
            attributes.batch.map_fd = descriptor(self.map.fd().as_fd());
            attributes.batch.out_batch = &raw mut bucket as u64;
            attributes.batch.in_batch = &raw mut bucket as u64;
            attributes.batch.keys = keys.as_mut_ptr() as u64;
            attributes.batch.values = values.as_mut_ptr() as u64;
            attributes.batch.count = BATCH;
            // SAFETY: both buffers have room for the batch, and the kernel leaves its size in `count`.
            let (result, count) = unsafe { (bpf(command, &mut attributes), attributes.batch.count) };
            let finished = !is_found(result)?;
            entries.extend(keys.iter().copied().zip(values.iter().copied()).take(count as usize));
            if finished {
                return Ok(entries);
            }
        }
    }
}

/// Turns `ENOENT` into `false` and success into `true`, and passes other errors on.
fn is_found<T>(result: io::Result<T>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        result => Ok(result.is_ok()),
    }
}

/// Takes the oldest event from a BPF queue.
///
/// # Safety
///
/// The queue's values must be of type `T`.
pub(super) unsafe fn pop_event<T: Plain>(queue: BorrowedFd) -> io::Result<Option<T>> {
    let (mut event, mut attributes) = (T::default(), no_attributes());
    attributes.__bindgen_anon_2.map_fd = descriptor(queue);
    attributes.__bindgen_anon_2.__bindgen_anon_1.value = &raw mut event as u64;
    // SAFETY: the caller's promise.
    Ok(is_found(unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_AND_DELETE_ELEM, &mut attributes) })?.then_some(event))
}

/// Runs a BPF task iterator as [`iterate`] does, and decodes its output as records of type `T`.
pub(super) fn iterate_tasks<T: Plain>(program: BorrowedFd, only: Option<Pid>) -> io::Result<Vec<T>> {
    Ok(iterate(program, only)?.chunks(size_of::<T>()).filter_map(from_bytes).collect())
}

/// Runs an iterator over every task, or only one, and returns what it wrote.
pub(super) fn iterate(program: BorrowedFd, only: Option<Pid>) -> io::Result<Vec<u8>> {
    // The kernel's `bpf_iter_link_info`, in which zero stands for all.
    let target = [only.map_or(0, |tid| tid.0), 0, 0, 0];
    let mut attributes = no_attributes();
    attributes.link_create.__bindgen_anon_1.prog_fd = descriptor(program);
    attributes.link_create.attach_type = bpf_attach_type::BPF_TRACE_ITER as u32;
    attributes.link_create.__bindgen_anon_3.__bindgen_anon_1.iter_info = &raw const target as u64;
    attributes.link_create.__bindgen_anon_3.__bindgen_anon_1.iter_info_len = 16;
    // SAFETY: the length is that of `target`.
    let link = unsafe { open(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }?;
    let mut attributes = no_attributes();
    attributes.iter_create.link_fd = descriptor(link.as_fd());
    // SAFETY: it has no addresses.
    let mut output = File::from(unsafe { open(bpf_cmd::BPF_ITER_CREATE, &mut attributes) }?);
    let mut bytes = Vec::new();
    output.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Attaches a program to the hook that it was loaded for, until the link is closed.
pub(super) fn attach_tracing(program: BorrowedFd) -> io::Result<OwnedFd> {
    let mut attributes = no_attributes();
    attributes.raw_tracepoint.prog_fd = descriptor(program);
    // SAFETY: it has no addresses.
    unsafe { open(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attributes) }
}

/// Attaches a program to a raw tracepoint, until the link is closed.
pub(super) fn attach_raw(program: BorrowedFd, tracepoint: &str) -> io::Result<OwnedFd> {
    let (name, mut attributes) = (CString::new(tracepoint)?, no_attributes());
    attributes.raw_tracepoint.prog_fd = descriptor(program);
    attributes.raw_tracepoint.name = name.as_ptr() as u64;
    // SAFETY: the name ends in NUL.
    unsafe { open(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attributes) }
}

/// Attaches a program to a kprobe on `function`, until the perf event is closed. `source` is the kprobe PMU's type.
pub(super) fn attach_kprobe(program: BorrowedFd, source: u32, function: &str) -> io::Result<OwnedFd> {
    const PERF_FLAG_FD_CLOEXEC: libc::c_ulong = 8;
    const PERF_EVENT_IOC_SET_BPF: libc::Ioctl = 0x4004_2408;
    let name = CString::new(function)?;
    // SAFETY: it holds only integers.
    let mut attributes: perf_event_attr = unsafe { mem::zeroed() };
    (attributes.type_, attributes.size) = (source, size_of_val(&attributes).try_into().unwrap_or_default());
    attributes.__bindgen_anon_3.kprobe_func = name.as_ptr() as u64;
    // SAFETY: the size is that of `attributes`, the name ends in NUL, and the new descriptor is nobody else's.
    unsafe {
        let opened = libc::syscall(libc::SYS_perf_event_open, &raw const attributes, -1, 0, -1, PERF_FLAG_FD_CLOEXEC);
        let event = OwnedFd::from_raw_fd(
            opened.try_into().ok().filter(|&event| event >= 0).ok_or_else(io::Error::last_os_error)?,
        );
        if libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_BPF, program.as_raw_fd()) < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(event)
    }
}

/// Pins a link in bpffs, so that it outlives the agent.
pub(super) fn pin(link: BorrowedFd, path: &Path) -> io::Result<()> {
    let (path, mut attributes) = (CString::new(path.as_os_str().as_encoded_bytes())?, no_attributes());
    attributes.__bindgen_anon_4.bpf_fd = descriptor(link);
    attributes.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    // SAFETY: the path ends in NUL.
    unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &mut attributes) }.map(drop)
}

/// How often the kernel skipped a program because it was already running on that CPU.
pub(super) fn recursion_misses(program: BorrowedFd) -> io::Result<u64> {
    // SAFETY: it holds only integers.
    let mut info: bpf_prog_info = unsafe { mem::zeroed() };
    let mut attributes = no_attributes();
    attributes.info.bpf_fd = descriptor(program);
    attributes.info.info_len = size_of_val(&info).try_into().unwrap_or_default();
    attributes.info.info = &raw mut info as u64;
    // SAFETY: the length is that of `info`, whose own pointers are null.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attributes) }?;
    Ok(info.recursion_misses)
}

/// Gives back what starting took: the heap in which the kernel's BTF was parsed, which glibc would keep, and the pages of
/// the program's own code, most of which runs once. Those that are needed again come back from the page cache.
pub(super) fn release_memory() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let (start, end) = (&raw const __executable_start, &raw const etext);
    let length = (end.addr() - start.addr()) & !(rustix::param::page_size() - 1);
    // SAFETY: the linker puts only read-only pages of the file between the two. If this fails they just stay.
    _ = unsafe { madvise(start.cast_mut().cast(), length, Advice::LinuxDontNeed) };
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// A descriptor's number, as `bpf_attr` takes it.
fn descriptor(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

/// A zeroed `bpf_attr`.
fn no_attributes() -> bpf_attr {
    // SAFETY: it holds only integers.
    unsafe { mem::zeroed() }
}

/// Calls `bpf(2)`.
///
/// # Safety
///
/// Each address in `attributes` must be valid for what the command does with it.
unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<libc::c_long> {
    // SAFETY: the caller's promise.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, ptr::from_mut(attributes), size_of::<bpf_attr>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Calls `bpf(2)` with a command that opens something, and returns its descriptor.
///
/// # Safety
///
/// As for [`bpf`], and the command must return a new descriptor.
unsafe fn open(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attributes)?.try_into().map_err(io::Error::other)?)) }
}
