//! NRI's framing, with no I/O. One socket carries two channels, each a stream of ttrpc messages.

/// ttrpc's own limit.
const MESSAGE_LIMIT: usize = 4 << 20;
const FRAME_HEADER: usize = 8;
const MESSAGE_HEADER: usize = 10;
/// The runtime drops a plugin that sends a frame larger than its read buffer of 4,096 bytes.
const SENT_FRAME: usize = 4096 - FRAME_HEADER;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// The runtime calls the plugin.
    Plugin = 1,
    /// The plugin calls the runtime.
    Runtime = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Request = 1,
    Response = 2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    pub channel: Channel,
    /// The ttrpc stream ID. A response repeats its request's.
    pub stream: u32,
    pub direction: Direction,
    pub body: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("it sent a frame on channel {0}, which NRI does not have")]
    Channel(u32),
    #[error("it sent {0} bytes at once, and the limit is 4 MiB")]
    TooLarge(usize),
    #[error("it sent a message of type {0}, which is neither a request nor an answer")]
    Direction(u8),
}

impl Packet {
    /// Encodes the packet as a ttrpc message, split into multiplexer frames.
    pub fn frames(&self) -> Vec<u8> {
        let length = |bytes: &[u8]| u32::try_from(bytes.len()).unwrap_or(u32::MAX).to_be_bytes();
        let message =
            [&length(&self.body)[..], &self.stream.to_be_bytes(), &[self.direction as u8, 0], &self.body].concat();
        let frame = |part| [&(self.channel as u32).to_be_bytes()[..], &length(part), part].concat();
        message.chunks(SENT_FRAME).flat_map(frame).collect()
    }
}

/// Reassembles packets from bytes. Beyond the last input, it buffers at most one partial frame, and one partial message
/// for each channel.
#[derive(Debug, Default)]
pub struct PacketReader {
    frames: Vec<u8>,
    plugin: Vec<u8>,
    runtime: Vec<u8>,
}

impl PacketReader {
    /// Adds bytes that were read from the NRI connection.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.frames.extend_from_slice(bytes);
    }

    /// Whether it holds no part of a packet.
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty() && self.plugin.is_empty() && self.runtime.is_empty()
    }

    /// The next complete packet, or `None` until more bytes are fed. After an error the connection is unusable.
    pub fn take(&mut self) -> Result<Option<Packet>, WireError> {
        loop {
            for (channel, bytes) in [(Channel::Runtime, &mut self.runtime), (Channel::Plugin, &mut self.plugin)] {
                if let Some(packet) = take_message(channel, bytes)? {
                    return Ok(Some(packet));
                }
            }
            let Some((channel, length)) = two_words(&self.frames) else { return Ok(None) };
            let bytes = match channel {
                1 => &mut self.plugin,
                2 => &mut self.runtime,
                other => return Err(WireError::Channel(other)),
            };
            let end = FRAME_HEADER + checked_length(length, MESSAGE_HEADER + MESSAGE_LIMIT)?;
            if self.frames.len() < end {
                return Ok(None);
            }
            bytes.extend(self.frames.drain(..end).skip(FRAME_HEADER));
        }
    }
}

/// Removes the first ttrpc message from `bytes`, if it is complete.
fn take_message(channel: Channel, bytes: &mut Vec<u8>) -> Result<Option<Packet>, WireError> {
    let Some((length, stream)) = two_words(bytes) else { return Ok(None) };
    let end = MESSAGE_HEADER + checked_length(length, MESSAGE_LIMIT)?;
    if bytes.len() < end {
        return Ok(None);
    }
    let direction = match bytes[8] {
        1 => Direction::Request,
        2 => Direction::Response,
        other => return Err(WireError::Direction(other)),
    };
    Ok(Some(Packet { channel, stream, direction, body: bytes.drain(..end).skip(MESSAGE_HEADER).collect() }))
}

/// The first two big-endian `u32`s of `bytes`.
fn two_words(bytes: &[u8]) -> Option<(u32, u32)> {
    let [first, second, ..] = bytes.as_chunks().0 else { return None };
    Some((u32::from_be_bytes(*first), u32::from_be_bytes(*second)))
}

/// Returns `length`, or an error if it exceeds `limit`.
fn checked_length(length: u32, limit: usize) -> Result<usize, WireError> {
    let length = length as usize;
    if length > limit { Err(WireError::TooLarge(length)) } else { Ok(length) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Decodes every packet in `bytes`, feeding `at_a_time` bytes at once.
    fn read(bytes: &[u8], at_a_time: usize) -> Result<Vec<Packet>, WireError> {
        let (mut reader, mut packets) = (PacketReader::default(), Vec::new());
        for part in bytes.chunks(at_a_time) {
            reader.feed(part);
            while let Some(packet) = reader.take()? {
                packets.push(packet);
            }
        }
        Ok(packets)
    }

    #[test]
    fn containerds_answer_to_a_registration_is_read_and_written_alike() {
        let bytes = b"\0\0\0\x02\0\0\0\x0a\0\0\0\0\0\0\0\x01\x02\0";
        let packet = Packet { channel: Channel::Runtime, stream: 1, direction: Direction::Response, body: Vec::new() };
        assert_eq!((read(bytes, 1), packet.frames()), (Ok(vec![packet]), bytes.to_vec()));
    }

    #[test]
    fn a_size_past_the_limit_is_refused_before_its_bytes_come() {
        assert_eq!(read(b"\0\0\0\x01\x7f\0\0\0", 8), Err(WireError::TooLarge(0x7f00_0000)));
        assert_eq!(read(b"\0\0\0\x01\0\0\0\x08\0\x40\0\x01\0\0\0\x01", 16), Err(WireError::TooLarge(0x40_0001)));
        assert_eq!(read(b"GET / HTTP/1.1", 14), Err(WireError::Channel(0x4745_5420)));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..Config::default() })]

        #[test]
        fn packets_survive_any_splitting(sizes in prop::collection::vec(0..10_000_usize, 0..4), at_a_time in 1..5000_usize) {
            let packet = |(stream, size)| {
                let channel = if size % 2 == 0 { Channel::Plugin } else { Channel::Runtime };
                Packet { channel, stream, direction: Direction::Request, body: vec![7; size] }
            };
            let packets: Vec<_> = (1..).zip(sizes).map(packet).collect();
            let bytes: Vec<_> = packets.iter().flat_map(Packet::frames).collect();
            prop_assert!(two_words(&bytes).is_none_or(|(_, length)| length as usize + FRAME_HEADER <= 4096));
            prop_assert_eq!(read(&bytes, at_a_time), Ok(packets));
        }
    }
}
