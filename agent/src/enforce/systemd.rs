//! Sets a unit's `AllowedCPUs` or CPU quota through systemd's private socket, which needs no D-Bus daemon. All of it blocks.
//!
//! The one call is encoded here because zbus cannot read the answer: on this socket systemd signs its messages with
//! `org.freedesktop.systemd1`, where D-Bus requires a unique name.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use agent_engine::cpuset::CpuSet;
use agent_engine::text::Text;

const TIMEOUT: Duration = Duration::from_secs(5);
const MESSAGE_LIMIT: usize = 1 << 20;
const NO_SUCH_UNIT: &[u8] = b"org.freedesktop.systemd1.NoSuchUnit";
/// systemd answers in the machine's byte order.
const BYTE_ORDER: u8 = if cfg!(target_endian = "little") { b'l' } else { b'B' };

const METHOD_CALL: u8 = 1;
const METHOD_RETURN: u8 = 2;
const ERROR: u8 = 3;
const PATH_FIELD: u8 = 1;
const INTERFACE_FIELD: u8 = 2;
const MEMBER_FIELD: u8 = 3;
const SIGNATURE_FIELD: u8 = 8;

#[derive(Debug, PartialEq)]
pub(super) enum SystemdReply {
    Done,
    NoSuchUnit,
    Refused(Text),
}

#[derive(Clone, Copy)]
pub(super) enum Property<'a> {
    AllowedCpus(&'a CpuSet),
    /// In whole CPUs.
    Quota(Option<usize>),
}

pub(super) struct Systemd {
    stream: BufReader<UnixStream>,
    serial: usize,
}

impl Systemd {
    pub(super) fn connect(socket: &Path) -> io::Result<Self> {
        Self::greet(UnixStream::connect(socket)?)
    }

    fn greet(mut stream: UnixStream) -> io::Result<Self> {
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        // The user ID's decimal digits in hexadecimal, where each is a 3 and itself.
        let user: String =
            rustix::process::geteuid().as_raw().to_string().chars().flat_map(|digit| ['3', digit]).collect();
        // BEGIN goes with the request, so that the first call never arrives in the same read.
        stream.write_all(format!("\0AUTH EXTERNAL {user}\r\nBEGIN\r\n").as_bytes())?;
        let (mut stream, mut line) = (BufReader::new(stream), String::new());
        stream.by_ref().take(256).read_line(&mut line).map_err(name_silence)?;
        if !line.starts_with("OK ") {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "systemd refused the connection; run as root"));
        }
        Ok(Self { stream, serial: 0 })
    }

    /// Lasts until the unit ends. After an error the connection is of no more use.
    pub(super) fn set(&mut self, unit: &str, property: Property) -> io::Result<SystemdReply> {
        self.serial += 1;
        self.stream.get_mut().write_all(&set_property(self.serial, unit, property))?;
        let start = Instant::now();
        // Signals come unasked on this socket. Only one call is ever open, so any answer is its own.
        while start.elapsed() < TIMEOUT {
            if let Some(answer) = self.receive().map_err(name_silence)? {
                return Ok(answer);
            }
        }
        Err(name_silence(ErrorKind::TimedOut.into()))
    }

    fn receive(&mut self) -> io::Result<Option<SystemdReply>> {
        let mut header = [[0; 4]; 4];
        self.stream.read_exact(header.as_flattened_mut())?;
        let ([order, kind, ..], [_, body, _, fields]) =
            (header[0], header.map(|word| u32::from_ne_bytes(word) as usize));
        if order != BYTE_ORDER || body.max(fields) > MESSAGE_LIMIT {
            return Err(io::Error::new(ErrorKind::InvalidData, "the answer is not systemd's"));
        }
        let (mut fields, mut body) = (vec![0; fields.next_multiple_of(8)], vec![0; body]);
        self.stream.read_exact(&mut fields)?;
        self.stream.read_exact(&mut body)?;
        Ok(match kind {
            METHOD_RETURN => Some(SystemdReply::Done),
            ERROR if fields.windows(NO_SUCH_UNIT.len()).any(|name| name == NO_SUCH_UNIT) => {
                Some(SystemdReply::NoSuchUnit)
            }
            // An error's body is one string, after its length.
            ERROR => Some(SystemdReply::Refused(Text::from_c_bytes(body.get(4..).unwrap_or_default()))),
            _ => None,
        })
    }
}

fn name_silence(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => io::Error::new(ErrorKind::TimedOut, "systemd did not answer"),
        _ => error,
    }
}

/// `SetUnitProperties(unit, runtime: true, [(name, value)])`.
fn set_property(serial: usize, unit: &str, property: Property) -> Vec<u8> {
    let property = match property {
        Property::AllowedCpus(cpus) => {
            let mask: Vec<u8> = cpus.words().iter().flat_map(|word| word.to_le_bytes()).collect();
            Wire::default().string("AllowedCPUs").signature("ay").number(mask.len()).bytes(&mask)
        }
        Property::Quota(cpus) => {
            let micros = cpus.map_or(u64::MAX, |cpus| cpus as u64 * 1_000_000);
            Wire::default().string("CPUQuotaPerSecUSec").signature("t").align(8).bytes(&micros.to_ne_bytes())
        }
    };
    let body = Wire::default().string(unit).number(1).structs(&property);
    let fields = (Wire::default().field(PATH_FIELD, "o").string("/org/freedesktop/systemd1"))
        .field(INTERFACE_FIELD, "s")
        .string("org.freedesktop.systemd1.Manager")
        .field(MEMBER_FIELD, "s")
        .string("SetUnitProperties")
        .field(SIGNATURE_FIELD, "g")
        .signature("sba(sv)");
    let (flags, version) = (0, 1);
    let start = Wire::default().bytes(&[BYTE_ORDER, METHOD_CALL, flags, version]);
    start.number(body.0.len()).number(serial).structs(&fields).align(8).bytes(&body.0).0
}

/// Values in D-Bus's encoding, from a multiple of 8 bytes on.
#[derive(Default)]
struct Wire(Vec<u8>);

impl Wire {
    fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    fn align(mut self, multiple: usize) -> Self {
        self.0.resize(self.0.len().next_multiple_of(multiple), 0);
        self
    }

    fn number(self, number: usize) -> Self {
        self.align(4).bytes(&u32::try_from(number).unwrap_or(u32::MAX).to_ne_bytes())
    }

    fn string(self, text: &str) -> Self {
        self.number(text.len()).bytes(text.as_bytes()).bytes(&[0])
    }

    fn signature(self, types: &'static str) -> Self {
        self.bytes(&[u8::try_from(types.len()).unwrap_or(u8::MAX)]).bytes(types.as_bytes()).bytes(&[0])
    }

    fn structs(self, array: &Self) -> Self {
        self.number(array.0.len()).align(8).bytes(&array.0)
    }

    fn field(self, code: u8, value_type: &'static str) -> Self {
        self.align(8).bytes(&[code]).signature(value_type)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(kind: u8, name: &str, text: &str) -> Vec<u8> {
        let (fields, body) = (Wire::default().field(4, "s").string(name), Wire::default().string(text));
        let start = Wire::default().bytes(&[BYTE_ORDER, kind, 0, 1]).number(body.0.len()).number(1);
        start.structs(&fields).align(8).bytes(&body.0).0
    }

    #[test]
    fn the_answer_is_found_among_signals() {
        for (reply, answer) in [
            (message(METHOD_RETURN, "", ""), Some(SystemdReply::Done)),
            (message(ERROR, "org.freedesktop.systemd1.NoSuchUnit", "gone"), Some(SystemdReply::NoSuchUnit)),
            (message(ERROR, "org.example.Denied", "denied"), Some(SystemdReply::Refused("denied".into()))),
            (b"HTTP/1.1 400 Bad Request".to_vec(), None),
        ] {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            theirs.write_all(&[b"OK 00\r\n".to_vec(), message(4, "", "a signal"), reply].concat()).unwrap();
            assert_eq!(Systemd::greet(ours).unwrap().set("c.scope", Property::Quota(None)).ok(), answer);
        }
    }

    #[test]
    fn the_mask_has_the_lowest_cpus_first() {
        assert!(
            set_property(1, "c.scope", Property::AllowedCpus(&"6-11".parse().unwrap()))
                .ends_with(&[0xc0, 0x0f, 0, 0, 0, 0, 0, 0])
        );
    }
}
