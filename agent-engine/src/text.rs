//! Text that a pod or a process chose, and that must stay text wherever it is shown.

use std::borrow::Borrow;
use std::fmt::{self, Write};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

const EXCERPT_CHARS: usize = 64;

/// Untrusted text. It serialises as it is; `Display` escapes whatever could steer a terminal or forge a log line.
#[derive(Clone, Debug, Default, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[expect(clippy::derived_hash_with_manual_eq, reason = "the shortcut changes no answer")]
#[serde(transparent)]
pub struct Text(Arc<str>);

impl PartialEq for Text {
    /// Most names that are compared are clones of each other, and then their bytes need not be fetched.
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Text {
    /// Bytes from the kernel, up to the first NUL.
    pub fn from_c_bytes(bytes: &[u8]) -> Self {
        let end = bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len());
        Self(String::from_utf8_lossy(&bytes[..end]).into())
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
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Control characters, line separators and the marks that reorder or hide text.
fn steers_display(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

impl fmt::Display for Text {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.0.contains(steers_display) {
            return out.pad(&self.0);
        }
        let mut escaped = String::new();
        for character in self.0.chars() {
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
        Self(text.into())
    }
}

impl From<String> for Text {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl Borrow<str> for Text {
    fn borrow(&self) -> &str {
        &self.0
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
    fn kernel_bytes_end_at_the_first_nul() {
        assert_eq!(Text::from_c_bytes(b"sh\xff\0junk").raw(), "sh\u{fffd}");
    }
}
