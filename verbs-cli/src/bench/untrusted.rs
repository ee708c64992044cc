//! Reading the fields of a message whose size or characters the peer chooses.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

/// The characters that are kept of a peer's explanation, and of a name.
const LONGEST_REASON: usize = 1000;
const LONGEST_NAME: usize = 64;

/// A peer's explanation, fit to print.
pub fn reason(text: &str) -> String {
    printable(text, LONGEST_REASON)
}

/// For `deserialize_with`: a name that the peer gives, fit to print.
pub fn name<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Ok(printable(&String::deserialize(from)?, LONGEST_NAME))
}

/// Cuts `text`, and puts a space for each character that could steer a terminal or reorder a line.
fn printable(text: &str, longest: usize) -> String {
    let shows = |c: char| !c.is_control() && (c.is_ascii() || c.escape_debug().len() == 1);
    let mut rest = text.chars().map(|c| if shows(c) { c } else { ' ' });
    let kept: String = rest.by_ref().take(longest).collect();
    if rest.next().is_some() { kept + "..." } else { kept }
}

/// For `deserialize_with`: a list of at most as many items as `--qp` can ask for. An item in memory
/// can be many times its size in the message.
pub fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Vec<T>, D::Error> {
    from.deserialize_seq(Bounded(Vec::new()))
}

struct Bounded<T>(Vec<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Bounded<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of at most {} items", u16::MAX)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Vec<T>, A::Error> {
        while let Some(item) = items.next_element()? {
            if self.0.len() == usize::from(u16::MAX) {
                return Err(Error::invalid_length(self.0.len() + 1, &self));
            }
            self.0.push(item);
        }
        Ok(self.0)
    }
}

#[test]
fn a_peers_text_keeps_its_letters_and_loses_its_controls() {
    assert_eq!(printable("\x1b[2J\u{9b}\u{202e}\x7f\r\n'é\"\\", 99), " [2J     'é\"\\");
    assert_eq!([printable("äöü", 3), printable("äöü", 2)], ["äöü", "äö..."]);
}
