//! Draws sockets, cores and owners.
