//! Reading any bytes as NRI's frames neither panics nor hangs, and what was read is written back the same.
#![no_main]

#[path = "../../../agent/src/nri/wire.rs"]
mod wire;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut reader = wire::PacketReader::default();
    for part in bytes.chunks(bytes.len() % 23 + 1) {
        reader.feed(part);
        while let Some(packet) = match reader.take() {
            Ok(packet) => packet,
            Err(_) => return,
        } {
            let mut again = wire::PacketReader::default();
            again.feed(&packet.frames());
            assert_eq!(again.take(), Ok(Some(packet)));
            assert!(again.is_empty());
        }
    }
});
