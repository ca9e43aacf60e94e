//! The HTTP listener and the Unix socket.
