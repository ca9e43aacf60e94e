//! A blocking client for systemd's private socket (no D-Bus daemon needed), to set CPU properties and start a service.
//!
//! The calls are encoded by hand because zbus cannot parse the reply: on this socket systemd gives its sender as
//! `org.freedesktop.systemd1`, where D-Bus requires a unique name.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Once;
use std::time::{Duration, Instant};

use agent_engine::cpuset::CpuSet;
use agent_engine::quantity::Quantity;
use agent_engine::text::Text;

const TIMEOUT: Duration = Duration::from_secs(5);
const MESSAGE_LIMIT: usize = 1 << 20;
const MANAGER: &str = "org.freedesktop.systemd1.Manager";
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
pub(crate) enum SystemdReply {
    Done,
    NoSuchUnit,
    Refused(Text),
}

#[derive(Clone, Copy)]
pub(crate) enum Property<'a> {
    AllowedCpus(&'a CpuSet),
    /// The CFS quota in CPUs; `None` for no limit.
    Quota(Option<Quantity>),
}

pub(crate) struct Systemd {
    stream: BufReader<UnixStream>,
    serial: usize,
}

impl Systemd {
    /// Connects to systemd's private D-Bus socket, and authenticates.
    pub(crate) fn connect(socket: &Path) -> io::Result<Self> {
        Self::authenticate(UnixStream::connect(socket)?)
    }

    /// Performs D-Bus's `AUTH EXTERNAL` handshake.
    fn authenticate(mut stream: UnixStream) -> io::Result<Self> {
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        // D-Bus wants the decimal UID hex-encoded, and the ASCII code of digit N is 0x3N.
        let user: String =
            rustix::process::geteuid().as_raw().to_string().chars().flat_map(|digit| ['3', digit]).collect();
        // BEGIN is sent with AUTH, so that systemd never gets it in the same read as the first call.
        stream.write_all(format!("\0AUTH EXTERNAL {user}\r\nBEGIN\r\n").as_bytes())?;
        let (mut stream, mut line) = (BufReader::new(stream), String::new());
        stream.by_ref().take(256).read_line(&mut line).map_err(describe_timeout)?;
        if !line.starts_with("OK ") {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "systemd refused the connection; run as root"));
        }
        Ok(Self { stream, serial: 0 })
    }

    /// Sets a unit's runtime properties, which last until the unit stops.
    pub(crate) fn set(&mut self, unit: &str, properties: &[Property]) -> io::Result<SystemdReply> {
        let properties = properties.iter().fold(Wire::default(), |wire, &property| wire.property(property));
        self.call(MANAGER, "SetUnitProperties", "sba(sv)", &Wire::default().string(unit).number(1).structs(&properties))
    }

    /// Returns once systemd has written the cgroup files for earlier calls, which it does before it reads the next.
    pub(crate) fn flush(&mut self) -> io::Result<SystemdReply> {
        self.call("org.freedesktop.DBus.Peer", "Ping", "", &Wire::default())
    }

    /// Starts a transient service, which systemd forgets when its process exits.
    pub(crate) fn start_service(
        &mut self,
        unit: &str,
        description: &str,
        command: &[&str],
    ) -> io::Result<SystemdReply> {
        let arguments = command.iter().fold(Wire::default(), |wire, argument| wire.string(argument));
        let start = Wire::default().string(command[0]).number(arguments.0.len()).bytes(&arguments.0).number(0);
        let properties = (Wire::default().named("Description", "s").string(description))
            .named("CollectMode", "s")
            .string("inactive-or-failed")
            .named("ExecStart", "a(sasb)")
            .structs(&start);
        let body = Wire::default().string(unit).string("fail").structs(&properties).structs(&Wire::default());
        self.call(MANAGER, "StartTransientUnit", "ssa(sv)a(sa(sv))", &body)
    }

    /// Calls a method and waits for its reply. After an error the connection is unusable.
    fn call(
        &mut self,
        interface: &str,
        method: &str,
        signature: &'static str,
        body: &Wire,
    ) -> io::Result<SystemdReply> {
        self.serial += 1;
        let fields = (Wire::default().field(PATH_FIELD, "o").string("/org/freedesktop/systemd1"))
            .field(INTERFACE_FIELD, "s")
            .string(interface)
            .field(MEMBER_FIELD, "s")
            .string(method)
            .field(SIGNATURE_FIELD, "g")
            .signature(signature);
        let (flags, version) = (0, 1);
        let header = Wire::default().bytes(&[BYTE_ORDER, METHOD_CALL, flags, version]).number(body.0.len());
        self.stream.get_mut().write_all(&header.number(self.serial).structs(&fields).align(8).bytes(&body.0).0)?;
        let start = Instant::now();
        // Skip unsolicited signals. Only one call is ever pending, so any reply belongs to it.
        while start.elapsed() < TIMEOUT {
            if let Some(answer) = self.receive().map_err(describe_timeout)? {
                return Ok(answer);
            }
        }
        Err(describe_timeout(ErrorKind::TimedOut.into()))
    }

    /// Reads one message. Returns `None` if it is not a reply, such as a signal.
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

/// Logs, once, that systemd refuses the agent, as Bottlerocket's policy makes it. No retry would change that.
pub(crate) fn note_refusal(why: &dyn std::fmt::Display) {
    static LOGGED: Once = Once::new();
    LOGGED.call_once(|| {
        tracing::warn!("only cgroups are written, and again after a reload, since systemd refuses: {why}");
    });
}

/// Rewrites a timeout error to say that systemd did not answer.
fn describe_timeout(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => io::Error::new(ErrorKind::TimedOut, "systemd did not answer"),
        _ => error,
    }
}

/// A builder of D-Bus wire data, which must be placed at an 8-byte boundary.
#[derive(Default)]
struct Wire(Vec<u8>);

impl Wire {
    /// Appends raw bytes to a D-Bus message.
    fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    /// Pads a D-Bus message to a multiple of this many bytes.
    fn align(mut self, multiple: usize) -> Self {
        self.0.resize(self.0.len().next_multiple_of(multiple), 0);
        self
    }

    /// Appends a `UINT32`.
    fn number(self, number: usize) -> Self {
        self.align(4).bytes(&u32::try_from(number).unwrap_or(u32::MAX).to_ne_bytes())
    }

    /// Appends a D-Bus `STRING`.
    fn string(self, text: &str) -> Self {
        self.number(text.len()).bytes(text.as_bytes()).bytes(&[0])
    }

    /// Appends a D-Bus `SIGNATURE`.
    fn signature(self, types: &'static str) -> Self {
        self.bytes(&[u8::try_from(types.len()).unwrap_or(u8::MAX)]).bytes(types.as_bytes()).bytes(&[0])
    }

    /// Appends an array of already encoded structs.
    fn structs(self, array: &Self) -> Self {
        self.number(array.0.len()).align(8).bytes(&array.0)
    }

    /// Starts a property with its name and its value's type. The value must follow.
    fn named(self, name: &str, value_type: &'static str) -> Self {
        self.align(8).string(name).signature(value_type)
    }

    /// Appends a unit's property, as its name and a variant.
    fn property(self, property: Property) -> Self {
        match property {
            Property::AllowedCpus(cpus) => {
                let mask: Vec<u8> = cpus.words().iter().flat_map(|word| word.to_le_bytes()).collect();
                self.named("AllowedCPUs", "ay").number(mask.len()).bytes(&mask)
            }
            Property::Quota(cpus) => {
                let micros = cpus.and_then(|cpus| u64::try_from(cpus.milli() * 1000).ok()).unwrap_or(u64::MAX);
                self.named("CPUQuotaPerSecUSec", "t").align(8).bytes(&micros.to_ne_bytes())
            }
        }
    }

    /// Starts a header field with its code and its value's type. The value must follow.
    fn field(self, code: u8, value_type: &'static str) -> Self {
        self.align(8).bytes(&[code]).signature(value_type)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Encodes a message from systemd, with error name `name` and body `text`.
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
            assert_eq!(Systemd::authenticate(ours).unwrap().set("c.scope", &[Property::Quota(None)]).ok(), answer);
        }
    }

    #[test]
    fn the_mask_has_the_lowest_cpus_first() {
        assert!(
            Wire::default()
                .property(Property::AllowedCpus(&"6-11".parse().unwrap()))
                .0
                .ends_with(&[0xc0, 0x0f, 0, 0, 0, 0, 0, 0])
        );
    }
}
