//! Shared by the fuzz targets of stored formats, whose lines have checksums.

/// Ends a line with its checksum, which a fuzzer would never guess.
pub fn sealed(content: &[u8]) -> Vec<u8> {
    let sum = content.iter().fold(0x811c_9dc5_u32, |sum, &byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    [content, format!(",\"sum\":\"{sum:08x}\"}}\n").as_bytes()].concat()
}
