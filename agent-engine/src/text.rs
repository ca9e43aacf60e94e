//! Untrusted text from pods and processes, escaped wherever it is displayed.

use std::borrow::{Borrow, Cow};
use std::cmp::Ordering;
use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const EXCERPT_CHARS: usize = 64;
/// The most characters displayed; longer than any of the agent's own messages.
const SHOWN_CHARS: usize = 2048;
/// The longest name that Kubernetes allows.
const NAME_CHARS: usize = 253;
const MESSAGE_CHARS: usize = 640;

/// Untrusted text. It serialises unchanged; `Display` escapes whatever could control a terminal or forge a log line,
/// and elides the middle of overlong text.
#[derive(Clone, Default, Eq)]
pub struct Text {
    /// The first 8 bytes, zero-padded. IDs differ within them, so a map lookup rarely dereferences `whole`.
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

    /// Shortens a library's error message, which can quote a whole input. Keeps both ends, which say what and where.
    pub fn message(message: impl fmt::Display) -> Self {
        let words: Vec<String> = message.to_string().split(' ').map(|word| cut(word, NAME_CHARS).into()).collect();
        cut(&words.join(" "), MESSAGE_CHARS).as_ref().into()
    }

    /// Writes the text escaped, and cut to the length of a Kubernetes name.
    pub(crate) fn show_name(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.show(NAME_CHARS, out)
    }

    /// Writes the text escaped, and cut to `limit` characters.
    fn show(&self, limit: usize, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.whole.contains(needs_escaping) {
            return out.pad(&cut(&self.whole, limit));
        }
        let mut escaped = String::new();
        for character in cut(&self.whole, limit).chars() {
            if needs_escaping(character) {
                write!(escaped, "{}", character.escape_default())?;
            } else {
                escaped.push(character);
            }
        }
        out.pad(&cut(&escaped, limit))
    }

    /// The text unescaped: for comparing and encoding, not for printing.
    pub fn raw(&self) -> &str {
        &self.whole
    }

    pub fn is_empty(&self) -> bool {
        self.whole.is_empty()
    }
}

/// At most `limit` characters: the start and the end of `text`, with `…` for the rest.
pub fn cut(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit || text.chars().nth(limit).is_none() {
        return text.into();
    }
    let kept = limit.saturating_sub(1);
    let offsets = || text.char_indices().map(|(offset, _)| offset);
    let head = offsets().nth(kept - kept / 3).unwrap_or_default();
    let tail = offsets().rev().take(kept / 3).last().unwrap_or(text.len());
    format!("{}…{}", &text[..head], &text[tail..]).into()
}

/// Adds `\u` escapes to JSON for every character that could control a terminal or be invisible in one.
///
/// JSON has such characters only inside its strings, and an encoder has already escaped those below the space.
pub fn escape_json(json: String) -> String {
    let is_raw = |character: char| character >= ' ' && needs_escaping(character);
    // Checking bytes is many times faster, and most documents are ASCII.
    if (json.is_ascii() && !json.as_bytes().contains(&0x7f)) || !json.contains(is_raw) {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if is_raw(character) {
            escaped.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Whether `character` is a control, line separator, Unicode format character or default-ignorable code point.
fn needs_escaping(character: char) -> bool {
    character.is_control()
        || matches!(
            u32::from(character),
            0xad | 0x34f | 0x600..=0x605 | 0x61c | 0x6dd | 0x70f | 0x890..=0x891 | 0x8e2 | 0x115f..=0x1160
                | 0x17b4..=0x17b5 | 0x180b..=0x180f | 0x200b..=0x200f | 0x2028..=0x202e | 0x2060..=0x206f | 0x3164
                | 0xfe00..=0xfe0f | 0xfeff | 0xffa0 | 0xfff0..=0xfffb | 0x110bd | 0x110cd | 0x13430..=0x1343f
                | 0x1bca0..=0x1bca3 | 0x1d173..=0x1d17a | 0xe0000..=0xe0fff
        )
}

impl fmt::Display for Text {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.show(SHOWN_CHARS, out)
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
    fn json_escapes_what_hides_or_steers_and_nothing_else() {
        let json = |text: &str| escape_json(serde_json::to_string_pretty(&[text]).unwrap());
        assert_eq!(json("\x7f\u{9b}\u{202e}\u{e0041}"), "[\n  \"\\u007f\\u009b\\u202e\\udb40\\udc41\"\n]");
        assert_eq!(json("naïve →"), "[\n  \"naïve →\"\n]");
    }

    #[test]
    fn a_long_message_keeps_what_is_wrong_and_where() {
        for value in ["x".repeat(100_000), "x ".repeat(100_000)] {
            let shown = Text::message(format!("invalid value \"{value}\" at line 3")).to_string();
            assert!(shown.starts_with("invalid value \"x") && shown.ends_with("\" at line 3"), "{shown}");
            assert!(shown.chars().count() <= MESSAGE_CHARS);
        }
        assert_eq!(Text::message("no  such file").raw(), "no  such file");
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn escaped_json_means_the_same(characters: Vec<char>) {
            let text = String::from_iter(characters);
            let json = escape_json(serde_json::to_string(&text).unwrap());
            assert!(!json.contains(needs_escaping));
            assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        }

        #[test]
        fn a_cut_keeps_as_much_as_the_limit_allows(characters: Vec<char>, limit in 1..40_usize) {
            assert_eq!(cut(&String::from_iter(&characters), limit).chars().count(), characters.len().min(limit));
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
