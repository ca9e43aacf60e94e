//! Answers the host's requests. Files are read and written here, because starting a process is slow under emulation.

use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::{fs, thread};

use anyhow::Context;
use lab_guest::{Operation, PORT, Reply, Request, TOKEN_FILE};

/// Serves the host's requests to read files and run scripts in the guest, forever.
pub fn serve() -> anyhow::Result<()> {
    let token = fs::read_to_string(TOKEN_FILE).context("this command is for the lab's guest only")?;
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
    thread::scope(|scope| {
        for stream in listener.incoming().flatten() {
            let token = &token;
            scope.spawn(move || answer(&stream, token));
        }
    });
    Ok(())
}

/// Answers one connection's request, if it has the right token.
fn answer(stream: &TcpStream, token: &str) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let request = Request::receive(BufReader::new(stream))?;
    if request.token != token {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let failure = |error: io::Error| Reply { code: 1, stdout: Vec::new(), stderr: error.to_string().into() };
    perform(&request).unwrap_or_else(failure).send(stream)
}

/// Carries out a request in the guest: a read, a write, a query of a socket, or a script.
fn perform(request: &Request) -> io::Result<Reply> {
    match request.operation {
        Operation::Read => Ok(Reply { stdout: fs::read(&request.argument)?, ..Reply::default() }),
        Operation::Write => fs::write(&request.argument, &request.body).map(|()| Reply::default()),
        Operation::Ask => {
            let (mut socket, mut reply) = (UnixStream::connect(&request.argument)?, Reply::default());
            socket.write_all(&request.body)?;
            socket.read_to_end(&mut reply.stdout)?;
            Ok(reply)
        }
        Operation::Shell => {
            let output = Command::new("/bin/sh").args(["-ec", &request.argument]).stdin(Stdio::null()).output()?;
            let code = output.status.code().and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX);
            Ok(Reply { code, stdout: output.stdout, stderr: output.stderr })
        }
    }
}
