//! The format of `tests/matrix.toml` and of hosts files. Every later release must read version 1.

use crate::capability::Capability;
use crate::guest::Driver;
use crate::rdma_core::{Release, Variables};
use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::num::{NonZeroU8, NonZeroU32};
use std::path::{Path, PathBuf};
use toml::Spanned;

const VERSION: i64 = 1;

/// One device on one rdma-core.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Row {
    pub name: String,

    // The first host. These keys are those of `Host`, which serde cannot both flatten and check.
    #[serde(default)]
    launcher: Vec<String>,
    pub device: Option<String>,
    port: Option<NonZeroU8>,
    #[serde(default)]
    addresses: Vec<IpAddr>,
    library_path: Option<PathBuf>,
    program_path: Option<PathBuf>,
    directory: Option<PathBuf>,
    #[serde(default)]
    env: Variables,
    peer: Option<Host>,

    #[serde(default)]
    pub capabilities: BTreeSet<Capability>,
    like: Option<String>,
    #[serde(default)]
    without: BTreeSet<Capability>,
    #[serde(default)]
    pub topics: Vec<String>,
    pub timeout: Option<NonZeroU32>,
    pub jobs: Option<NonZeroU8>,
    pub simulate: Option<String>,
    #[serde(default)]
    pub direct: bool,
    #[serde(default)]
    pub memcheck: bool,

    // What xtask sets up on this machine.
    pub guest: Option<Driver>,
    #[serde(default)]
    pub rdma_core: Release,
    pub hbl_standin: Option<u16>,
    pub only_with: Option<String>,
    /// Build for aarch64 and run under emulation. That is slow, so it takes a `--row`.
    #[serde(default)]
    pub aarch64: bool,
}

/// Where one side of a row runs.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Host {
    pub launcher: Vec<String>,
    pub device: Option<String>,
    pub port: Option<NonZeroU8>,
    pub addresses: Vec<IpAddr>,
    pub library_path: Option<PathBuf>,
    pub program_path: Option<PathBuf>,
    pub directory: Option<PathBuf>,
    pub env: Variables,
}

impl Row {
    /// A row for a device of this machine.
    pub fn local(device: Option<String>) -> Self {
        let name = device.as_ref().map_or("local".into(), |device| format!("local:{device}"));
        Self { name, device, ..Self::default() }
    }

    pub fn first_host(&self) -> Host {
        let Self {
            launcher,
            device,
            port,
            addresses,
            library_path,
            program_path,
            directory,
            env,
            ..
        } = self.clone();
        Host { launcher, device, port, addresses, library_path, program_path, directory, env }
    }

    /// The peer's host, which is like `first` in all that the file does not say of it.
    pub fn second_host(&self, first: &Host) -> Option<Host> {
        let (peer, first) = (self.peer.clone()?, first.clone());
        Some(Host {
            device: peer.device.or(first.device),
            port: peer.port.or(first.port),
            library_path: peer.library_path.or(first.library_path),
            program_path: peer.program_path.or(first.program_path),
            directory: peer.directory.or(first.directory),
            env: first.env.into_iter().chain(peer.env).collect(),
            ..peer
        })
    }

    /// Whether `--row pattern` means this row: its name, the part before a `:`, or `prefix*`.
    pub fn matches(&self, pattern: &str) -> bool {
        self.name == pattern
            || self.name.split(':').next() == Some(pattern)
            || pattern.strip_suffix('*').is_some_and(|prefix| self.name.starts_with(prefix))
    }

    /// Takes in the row that this one is `like`, and says what is wrong with the result.
    fn resolve(&mut self, earlier: &[Row]) -> Result<(), Fault> {
        if self.name.trim().is_empty() || self.name.contains(|c: char| c.is_control() || c == '|') {
            return fault("name", "it must be printable text without `|`");
        }
        if earlier.iter().any(|row| row.name == self.name) {
            return fault("name", "an earlier row has the same name");
        }
        if let Some(like) = &self.like {
            let Some(model) = earlier.iter().find(|row| row.name == *like) else {
                return fault("like", format!("no earlier row is {like:?}"));
            };
            self.capabilities.extend(&model.capabilities);
        }
        self.capabilities.retain(|capability| !self.without.contains(capability));

        let set_up_here = [
            ("guest", self.guest.is_some()),
            ("aarch64", self.aarch64),
            ("hbl_standin", self.hbl_standin.is_some()),
            ("rdma_core", self.rdma_core != Release::System),
        ];
        if let Some((key, _)) = set_up_here.iter().find(|(_, is_set)| *is_set)
            && (!self.launcher.is_empty() || self.peer.is_some())
        {
            return fault(key, "it is for this machine, so it cannot go with `launcher` or `peer`");
        }
        if self.simulate.is_some() && (self.device.is_some() || self.guest.is_some()) {
            return fault(
                "simulate",
                "it makes a device, so it cannot go with `device` or `guest`",
            );
        }
        if self.aarch64 && (self.simulate.is_none() || self.rdma_core != Release::System) {
            return fault("aarch64", "it needs `simulate`, and cannot go with `rdma_core`");
        }
        self.first_host().check()?;
        match &self.peer {
            Some(peer) if peer.launcher.is_empty() => {
                fault("peer", "it needs a `launcher`, which leads to it from the row's first host")
            }
            Some(peer) => peer.check().or_else(|(key, why)| fault(&format!("peer.{key}"), why)),
            None => Ok(()),
        }
    }
}

impl Host {
    fn check(&self) -> Result<(), Fault> {
        if let Some(program) = self.launcher.first()
            && (program.is_empty() || program.contains(' ') && !program.starts_with('/'))
        {
            return fault(
                "launcher",
                "it takes one word in each string, as in [\"ssh\", \"node1\"]",
            );
        }
        for (key, path) in [
            ("library_path", &self.library_path),
            ("program_path", &self.program_path),
            ("directory", &self.directory),
        ] {
            if let Some(path) = path.as_ref().filter(|path| !path.is_absolute()) {
                return fault(key, format!("{path:?} is not an absolute path"));
            }
        }
        let is_name = |name: &str| {
            name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match self.env.keys().find(|name| !is_name(name)) {
            Some(name) => fault("env", format!("{name:?} cannot be the name of a variable")),
            None => Ok(()),
        }
    }
}

/// A key of a row, with dots if it is nested, and what is wrong with it.
type Fault = (String, String);

fn fault(key: &str, why: impl Into<String>) -> Result<(), Fault> {
    Err((key.to_owned(), why.into()))
}

/// Where the row `index` of `text` has `key`.
fn offset_of(text: &str, index: usize, key: &str) -> Option<usize> {
    let document = toml::de::DeTable::parse(text).ok()?;
    let row = document.get_ref().get("row")?.get_ref().get(index)?;
    Some(key.split('.').try_fold(row, |table, name| table.get_ref().get(name))?.span().start)
}

pub fn load(path: &Path) -> Result<Vec<Row>> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(&bytes).map_err(|(line, error)| anyhow!("{}:{line}: {error}", path.display()))
}

/// A line's number, and what is wrong there.
type Mistake = (usize, String);

fn parse(bytes: &[u8]) -> Result<Vec<Row>, Mistake> {
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<Spanned<i64>>,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct File {
        #[serde(rename = "version")]
        _version: i64,
        #[serde(default)]
        row: Vec<Spanned<Row>>,
    }

    let text = decode(bytes)?;
    let line = |offset: usize| line_after(&text.as_bytes()[..offset.min(text.len())]);
    let mistake = |error: toml::de::Error| {
        let at = line(error.span().unwrap_or_default().start);
        // Text from a web page has these, and they look like a space and a quote.
        let pasted = |c: char| !c.is_ascii() && c.is_whitespace() || "“”‘’".contains(c);
        let hint = text.lines().nth(at - 1).and_then(|line| line.chars().find(|&c| pasted(c)));
        let hint = hint.map(|c| format!(" (the line has U+{:04X}: retype it)", u32::from(c)));
        (at, error.message().trim_end().to_owned() + &hint.unwrap_or_default())
    };
    // A later version may have keys that this one would call mistakes, so look at that first.
    match toml::from_str::<Versioned>(&text).map_err(mistake)?.version {
        Some(version) if *version.get_ref() == VERSION => {}
        Some(version) => {
            let error = format!("this release reads version {VERSION}, not {version}");
            return Err((line(version.span().start), error));
        }
        None => return Err((1, format!("`version = {VERSION}` must come before the first row"))),
    }

    let mut rows = Vec::new();
    for row in toml::from_str::<File>(&text).map_err(mistake)?.row {
        let (start, mut row) = (row.span().start, row.into_inner());
        row.resolve(&rows).map_err(|(key, why)| {
            let offset = offset_of(&text, rows.len(), &key).unwrap_or(start);
            (line(offset), format!("`{key}` of row {:?}: {why}", row.name))
        })?;
        rows.push(row);
    }
    if rows.is_empty() {
        return Err((line(text.trim_end().len()), "the file has no [[row]]".into()));
    }
    Ok(rows)
}

/// The text of a file in UTF-8 or, as Windows tools write it, in UTF-16 with a byte order mark.
fn decode(bytes: &[u8]) -> Result<String, Mistake> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    // `echo >> FILE` leaves half a code unit at the end of UTF-16, and version 1 reads such a file.
    let has_stray_byte = encoding != encoding_rs::UTF_8 && bytes.len() % 2 == 1;
    if has_stray_byte {
        return decode(&bytes[..bytes.len() - 1]);
    }
    if malformed {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let error = format!("this is not {}: save the file as UTF-8", encoding.name());
        return Err((line_after(before.as_bytes()), error));
    }
    Ok(text.into_owned())
}

fn line_after(bytes: &[u8]) -> usize {
    1 + bytes.iter().filter(|&&byte| byte == b'\n').count()
}

#[cfg(test)]
mod tests;
