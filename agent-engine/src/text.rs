//! Text that a pod or a process chose, and that must stay text wherever it is shown.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const EXCERPT_CHARS: usize = 64;

/// Untrusted text. It serialises as it is; `Display` escapes whatever could steer a terminal or forge a log line.
#[derive(Clone, Default, Eq)]
pub struct Text {
    /// The first bytes, padded with zeros. IDs differ within them, so a search of a map rarely fetches any text.
    head: u64,
    whole: Arc<str>,
}

impl Text {
    fn new(whole: Arc<str>) -> Self {
        let mut head = [0; 8];
        head.iter_mut().zip(whole.bytes()).for_each(|(place, byte)| *place = byte);
        Self { head: u64::from_be_bytes(head), whole }
    }

    /// Bytes from the kernel, up to the first NUL.
    pub fn from_c_bytes(bytes: &[u8]) -> Self {
        let end = bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len());
        String::from_utf8_lossy(&bytes[..end]).as_ref().into()
    }

    /// The start of `text`, short enough to quote in a message.
    pub fn excerpt(text: &str) -> Self {
        match text.char_indices().nth(EXCERPT_CHARS) {
            Some((end, _)) => format!("{}…", &text[..end]).into(),
            None => text.into(),
        }
    }

    /// The text unescaped: for comparing and encoding, not for printing.
    pub fn raw(&self) -> &str {
        &self.whole
    }

    pub fn is_empty(&self) -> bool {
        self.whole.is_empty()
    }
}

/// Control characters, line separators and the marks that reorder or hide text.
fn steers_display(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

impl fmt::Display for Text {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.whole.contains(steers_display) {
            return out.pad(&self.whole);
        }
        let mut escaped = String::new();
        for character in self.whole.chars() {
            if steers_display(character) {
                write!(escaped, "{}", character.escape_default())?;
            } else {
                escaped.push(character);
            }
        }
        out.pad(&escaped)
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Self::new(text.into())
    }
}

impl From<String> for Text {
    fn from(text: String) -> Self {
        Self::new(text.into())
    }
}

impl Borrow<str> for Text {
    fn borrow(&self) -> &str {
        &self.whole
    }
}

impl Ord for Text {
    fn cmp(&self, other: &Self) -> Ordering {
        let lengths = (self.whole.len(), other.whole.len());
        // A short name is all in its head, and equal long ones are mostly clones of each other.
        let is_decided = lengths.0.max(lengths.1) <= size_of::<u64>() || Arc::ptr_eq(&self.whole, &other.whole);
        let rest = || if is_decided { lengths.0.cmp(&lengths.1) } else { self.whole.cmp(&other.whole) };
        self.head.cmp(&other.head).then_with(rest)
    }
}

impl PartialOrd for Text {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Text {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Hash for Text {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.raw().hash(state);
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Text").field(&self.whole).finish()
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.raw())
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Arc::deserialize(deserializer).map(Self::new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn display_escapes_what_steers_a_terminal() {
        for (raw, shown) in [
            ("tuned", "tuned"),
            ("naïve \"x\"", "naïve \"x\""),
            ("\x1b[2Jok\nINFO", "\\u{1b}[2Jok\\nINFO"),
            ("a\u{202e}b\u{9b}", "a\\u{202e}b\\u{9b}"),
        ] {
            assert_eq!(Text::from(raw).to_string(), shown);
        }
    }

    #[test]
    fn texts_are_ordered_as_strings_are() {
        let samples =
            ["", "\0", "a", "a\0", "a\0b", "abcdefgh", "abcdefgh\0", "abcdefghi", "abcdefgi", "b", "é", "abcdefgé"];
        for left in samples {
            for right in samples {
                assert_eq!(Text::from(left).cmp(&right.into()), left.cmp(right), "{left:?} and {right:?}");
            }
        }
    }

    #[test]
    fn kernel_bytes_end_at_the_first_nul() {
        assert_eq!(Text::from_c_bytes(b"sh\xff\0junk").raw(), "sh\u{fffd}");
    }
}
