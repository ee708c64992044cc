//! Named facts in order, which print as text or as JSON under the same keys.

use std::fmt::{self, Display};

use serde::{Serialize, Serializer};

/// The column at which lists are wrapped.
const WIDTH: usize = 100;

/// A JSON object that keeps its order. Keys are in snake case, and frozen once released.
#[derive(Default)]
pub struct Section(Vec<(&'static str, Value)>);

#[derive(Serialize)]
#[serde(untagged)]
pub enum Value {
    /// `null`, and left out of the text.
    Unknown,
    Bool(bool),
    Number(u64),
    /// A number in JSON, and hexadecimal in the text.
    Hex(u64),
    Text(String),
    Words(Vec<String>),
    /// Sentences, which the text shows one below the other.
    Lines(Vec<String>),
    Section(Section),
    /// Sections that the text heads each with its first fact.
    Blocks(Vec<Section>),
    /// Sections with the same keys, that the text shows as rows.
    Table(Vec<Section>),
}

impl Section {
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a boolean, a number, a string, a section, any [`Value`], or an `Option` of these.
    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.0.push((key, value.into()));
        self
    }

    /// Adds anything that prints, as a string.
    pub fn text(self, key: &'static str, value: impl Display) -> Self {
        self.with(key, value.to_string())
    }

    /// Adds an identifier or a mask.
    pub fn hex(self, key: &'static str, value: impl Into<u64>) -> Self {
        self.with(key, Value::Hex(value.into()))
    }

    /// Adds a set of the library's flags, as a list of their names. Unknown bits are in hex.
    pub fn flags(self, key: &'static str, flags: impl Display) -> Self {
        let text = flags.to_string();
        let names = text.split(" | ").filter(|name| !matches!(*name, "none" | ""));
        self.with(key, Value::Words(names.map(str::to_owned).collect()))
    }
}

macro_rules! values {
    ($($variant:ident($($type:ty),*)),*) => {$($(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*)*};
}

values!(Bool(bool), Number(u8, u16, u32, u64), Text(String, &str), Section(Section));

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Unknown, Into::into)
    }
}

impl Serialize for Section {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        render(&self.0, 0, &mut lines);
        f.write_str(&lines.join("\n"))
    }
}

impl Value {
    /// The value on one line, if it is a simple one.
    fn cell(&self) -> Option<String> {
        Some(match self {
            Self::Bool(value) => if *value { "yes" } else { "no" }.into(),
            Self::Number(value) => value.to_string(),
            Self::Hex(value) => format!("{value:#x}"),
            Self::Text(text) => printable(text),
            Self::Words(words) | Self::Lines(words) if words.is_empty() => "none".into(),
            Self::Table(rows) if rows.is_empty() => "none".into(),
            _ => return None,
        })
    }
}

/// Names of devices and interfaces may hold characters that a terminal would obey.
fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

fn render(facts: &[(&str, Value)], indent: usize, lines: &mut Vec<String>) {
    let width = facts.iter().map(|(key, _)| key.len() + 1).max().unwrap_or(0);
    for (key, value) in facts {
        let label = format!("{:indent$}{key:width$}", "");
        match (value, value.cell()) {
            (_, Some(cell)) => lines.push(format!("{label} {cell}")),
            (Value::Words(words), _) => wrap(label, words, lines),
            (Value::Lines(sentences), _) => {
                lines.push(label.trim_end().into());
                lines.extend(
                    sentences.iter().map(|it| format!("{:indent$}  {}", "", printable(it))),
                );
            }
            (Value::Section(section), _) => {
                lines.push(label.trim_end().into());
                render(&section.0, indent + 2, lines);
            }
            (Value::Table(rows), _) => {
                lines.push(label.trim_end().into());
                tabulate(rows, indent + 2, lines);
            }
            (Value::Blocks(blocks), _) => {
                for ((_, name), rest) in blocks.iter().filter_map(|block| block.0.split_first()) {
                    let (noun, name) = (key.trim_end_matches('s'), name.cell().unwrap_or_default());
                    lines.extend((indent == 0).then(String::new));
                    lines.push(format!("{:indent$}{noun} {name}", ""));
                    render(rest, indent + 2, lines);
                }
            }
            _ => {}
        }
    }
}

fn wrap(label: String, words: &[String], lines: &mut Vec<String>) {
    let (margin, mut line) = (label.len(), label);
    for word in words {
        if line.len() > margin && line.len() + word.len() >= WIDTH {
            lines.push(std::mem::replace(&mut line, " ".repeat(margin)));
        }
        line = format!("{line} {word}");
    }
    lines.push(line);
}

fn tabulate(rows: &[Section], indent: usize, lines: &mut Vec<String>) {
    let heading = rows.iter().take(1).flat_map(|row| &row.0).map(|(key, _)| key.to_string());
    let mut table: Vec<Vec<_>> = vec![heading.collect()];
    for row in rows {
        table.push(row.0.iter().map(|(_, value)| value.cell().unwrap_or("-".into())).collect());
    }
    let width = |column| table.iter().filter_map(|row| row.get(column)).map(String::len).max();
    for row in &table {
        let pad = |(column, cell)| format!("{cell:0$}  ", width(column).unwrap_or(0));
        let cells: String = row.iter().enumerate().map(pad).collect();
        lines.push(format!("{:indent$}{}", "", cells.trim_end()));
    }
}

#[test]
fn text_and_json_have_the_same_keys_in_the_same_order() {
    let row = |index: u8, netdev: Option<&str>| Section::new().with("i", index).with("dev", netdev);
    let port = Section::new()
        .with("port", 1u8)
        .with("gids", Value::Table(vec![row(0, None), row(10, Some("eth0"))]));
    let section = Section::new()
        .hex("id", 255u8)
        .with("numa", None::<u32>)
        .flags("caps", "A | 0x8")
        .flags("odp", "none")
        .with("ports", Value::Blocks(vec![port]));
    assert_eq!(
        section.to_string(),
        "id     0xff\ncaps   A 0x8\nodp    none\n\nport 1\n  gids\n    i   dev\n    0   -\n    10  eth0"
    );
    assert_eq!(
        serde_json::to_string(&section).unwrap(),
        r#"{"id":255,"numa":null,"caps":["A","0x8"],"odp":[],"ports":[{"port":1,"gids":[{"i":0,"dev":null},{"i":10,"dev":"eth0"}]}]}"#
    );
}
