//! A BPF program that makes the kernel slow at one tracepoint on one CPU, as a bad driver would be.

use std::ffi::CString;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;
use std::{io, ptr};

use anyhow::{Context, Result};

const MAP_CREATE: i32 = 0;
const MAP_UPDATE: i32 = 2;
const PROGRAM_LOAD: i32 = 5;
const RAW_TRACEPOINT_OPEN: i32 = 17;
const ARRAY_MAP: u32 = 2;
const RAW_TRACEPOINT_PROGRAM: u32 = 17;
const KTIME: i32 = 5;
const PROCESSOR_ID: i32 = 8;

pub struct Spinner {
    /// Holds how many more events are to be slow.
    count: OwnedFd,
    _link: OwnedFd,
}

impl Spinner {
    /// Attaches a BPF program that, once `arm` is called, spins for `length` at a tracepoint on `cpu`, to make kernel
    /// work slow.
    pub fn attach(tracepoint: &str, cpu: usize, length: Duration) -> Result<Self> {
        let count = open(MAP_CREATE, &[pair(ARRAY_MAP, 4), pair(8, 1)]).context("cannot make the map")?;
        let code = program(cpu.try_into()?, count.as_raw_fd(), length.as_nanos().try_into()?);
        let attributes =
            [pair(RAW_TRACEPOINT_PROGRAM, code.len().try_into()?), code.as_ptr() as u64, c"GPL".as_ptr() as u64];
        let (loaded, name) =
            (open(PROGRAM_LOAD, &attributes).context("cannot load the program")?, CString::new(tracepoint)?);
        let link = open(RAW_TRACEPOINT_OPEN, &[name.as_ptr() as u64, loaded.as_raw_fd().try_into()?]);
        Ok(Self { count, _link: link.with_context(|| format!("cannot attach to {tracepoint}"))? })
    }

    /// Makes the program spin at each of the next `events` hits of its tracepoint.
    pub fn arm(&self, events: u64) -> Result<()> {
        let key = 0_u32;
        bpf(
            MAP_UPDATE,
            &[self.count.as_raw_fd().try_into()?, ptr::from_ref(&key) as u64, ptr::from_ref(&events) as u64],
        )?;
        Ok(())
    }
}

/// Assembles the BPF program that spins. It needs Linux 6.9, for a loop with no fixed bound.
fn program(cpu: i32, count: i32, nanos: i32) -> Vec<u64> {
    let instruction = |code: u8, to: u8, from: u8, offset: i16, operand: i32| {
        let ([low, high], [a, b, c, d]) = (offset.to_le_bytes(), operand.to_le_bytes());
        u64::from_le_bytes([code, to | from << 4, low, high, a, b, c, d])
    };
    vec![
        instruction(0x85, 0, 0, 0, PROCESSOR_ID),
        instruction(0x55, 0, 0, 12, cpu),  // if r0 != cpu goto end
        instruction(0x18, 1, 2, 0, count), // r1 = the map's value
        0,
        instruction(0x79, 2, 1, 0, 0), // r2 = *r1
        instruction(0x15, 2, 0, 8, 0), // if r2 == 0 goto end
        instruction(0x07, 2, 0, 0, -1),
        instruction(0x7b, 1, 2, 0, 0), // *r1 = r2 - 1
        instruction(0x85, 0, 0, 0, KTIME),
        instruction(0xbf, 6, 0, 0, 0),
        instruction(0x07, 6, 0, 0, nanos), // r6 = the deadline
        instruction(0xe5, 0, 0, 2, 0),     // may_goto end
        instruction(0x85, 0, 0, 0, KTIME),
        instruction(0xad, 0, 6, -3, 0), // if r0 < r6 go round again
        instruction(0xb7, 0, 0, 0, 0),  // end
        instruction(0x95, 0, 0, 0, 0),
    ]
}

/// Packs two 32-bit fields of `bpf_attr` into one word.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

/// Calls `bpf(2)`. `attributes` is the start of `union bpf_attr`; the kernel takes the rest for zeros.
fn bpf(command: i32, attributes: &[u64]) -> io::Result<libc::c_long> {
    // SAFETY: these commands only read, and the kernel checks each address.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Calls `bpf(2)` with a command that returns a descriptor.
fn open(command: i32, attributes: &[u64]) -> Result<OwnedFd> {
    let descriptor = bpf(command, attributes)?.try_into()?;
    // SAFETY: the command has just made it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}
