//! The protocol between the lab on the host and its server in the guest.
//!
//! A connection carries one request and one reply. Each is a fixed number of fields, and a field is a little-endian
//! 32-bit length followed by that many bytes.

use std::io::{self, Read, Write};

pub const PORT: u16 = 7000;

/// Holds the secret that requests must carry, since any user of the host can connect to the forwarded port.
pub const TOKEN_FILE: &str = "/etc/lab/token";

const FIELD_LIMIT: u32 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Runs the argument with `sh`.
    Shell,
    /// Returns the file that the argument names.
    Read,
    /// Writes the body to the file that the argument names.
    Write,
    /// Sends the body to the Unix socket that the argument names, and returns the answer.
    Ask,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    pub token: String,
    pub operation: Operation,
    pub argument: String,
    pub body: Vec<u8>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Reply {
    pub code: u8,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Request {
    /// Writes a request to the guest's server.
    pub fn send(&self, out: impl Write) -> io::Result<()> {
        send(out, &[self.token.as_bytes(), &[self.operation as u8], self.argument.as_bytes(), &self.body])
    }

    /// Reads a request from the host.
    pub fn receive(mut input: impl Read) -> io::Result<Self> {
        let token = text(&mut input)?;
        let code = byte(&mut input)?;
        let operation = [Operation::Shell, Operation::Read, Operation::Write, Operation::Ask]
            .into_iter()
            .find(|operation| *operation as u8 == code)
            .ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { token, operation, argument: text(&mut input)?, body: field(&mut input)? })
    }
}

impl Reply {
    /// Writes the guest's reply.
    pub fn send(&self, out: impl Write) -> io::Result<()> {
        send(out, &[&[self.code], &self.stdout, &self.stderr])
    }

    /// Reads the guest's reply.
    pub fn receive(mut input: impl Read) -> io::Result<Self> {
        Ok(Self { code: byte(&mut input)?, stdout: field(&mut input)?, stderr: field(&mut input)? })
    }
}

/// Writes fields, each after its length.
fn send(mut out: impl Write, fields: &[&[u8]]) -> io::Result<()> {
    let mut message = Vec::new();
    for field in fields {
        message.extend(u32::try_from(field.len()).map_err(io::Error::other)?.to_le_bytes());
        message.extend_from_slice(field);
    }
    out.write_all(&message)
}

/// Reads one length-prefixed field.
fn field(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length);
    if length > FIELD_LIMIT {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; length as usize];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Reads one length-prefixed field as text.
fn text(input: &mut impl Read) -> io::Result<String> {
    String::from_utf8(field(input)?).map_err(io::Error::other)
}

/// Reads a field of one byte.
fn byte(input: &mut impl Read) -> io::Result<u8> {
    field(input)?.first().copied().ok_or_else(|| io::ErrorKind::InvalidData.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_arrives_whole_or_not_at_all() {
        let request =
            Request { token: "t".into(), operation: Operation::Write, argument: "/f".into(), body: vec![0, 9] };
        let mut wire = Vec::new();
        request.send(&mut wire).unwrap();
        assert_eq!(Request::receive(&wire[..]).unwrap(), request);
        for length in 0..wire.len() {
            assert!(Request::receive(&wire[..length]).is_err(), "cut at {length}");
        }
    }
}
