//! The format of `tests/matrix.toml` and of hosts files. Every later release must read version 1.

use crate::capability::Capability;
use crate::guest::Driver;
use crate::rdma_core::{Release, Variables};
use anyhow::{Context, Result, anyhow, bail};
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
    fn resolve(&mut self, earlier: &[Row]) -> Result<()> {
        if self.name.trim().is_empty() || self.name.contains(|c: char| c.is_control() || c == '|') {
            bail!("`name` must be printable text without `|`");
        }
        if earlier.iter().any(|row| row.name == self.name) {
            bail!("an earlier row has the same name");
        }
        if let Some(like) = &self.like {
            let model = earlier.iter().find(|row| row.name == *like);
            let model = model.with_context(|| format!("`like`: no earlier row is {like:?}"))?;
            self.capabilities.extend(&model.capabilities);
        }
        self.capabilities.retain(|capability| !self.without.contains(capability));

        let set_up_here =
            self.guest.is_some() || self.hbl_standin.is_some() || self.rdma_core != Release::System;
        if set_up_here && (!self.launcher.is_empty() || self.peer.is_some()) {
            bail!("`guest`, `rdma_core` and `hbl_standin` cannot go with a `launcher` or a `peer`");
        }
        if self.simulate.is_some() && (self.device.is_some() || self.guest.is_some()) {
            bail!("`simulate` makes the row's device, so it cannot go with `device` or `guest`");
        }
        if self.peer.as_ref().is_some_and(|peer| peer.launcher.is_empty()) {
            bail!("`peer` needs a `launcher`, which leads to it from the row's first host");
        }
        let first = self.first_host();
        self.second_host(&first).iter().chain([&first]).try_for_each(Host::check)
    }
}

impl Host {
    fn check(&self) -> Result<()> {
        if let Some(program) = self.launcher.first()
            && (program.is_empty() || program.contains(' ') && !program.starts_with('/'))
        {
            bail!("`launcher` takes one word in each string, as in [\"ssh\", \"node1\"]");
        }
        let paths = [&self.library_path, &self.program_path, &self.directory];
        if let Some(path) = paths.into_iter().flatten().find(|path| !path.is_absolute()) {
            bail!("{path:?} is not an absolute path");
        }
        let is_name = |name: &str| {
            name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        if let Some(name) = self.env.keys().find(|name| !is_name(name)) {
            bail!("`env`: {name:?} cannot be the name of a variable");
        }
        Ok(())
    }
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
        (line(error.span().unwrap_or_default().start), error.message().trim_end().to_owned())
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
        let (line, mut row) = (line(row.span().start), row.into_inner());
        row.resolve(&rows).map_err(|error| (line, format!("row {:?}: {error}", row.name)))?;
        rows.push(row);
    }
    if rows.is_empty() {
        return Err((line(text.trim_end().len()), "the file has no [[row]]".into()));
    }
    Ok(rows)
}

/// The text of a file in UTF-8 or, as Windows tools write it, in UTF-16 with a byte order mark.
fn decode(bytes: &[u8]) -> Result<String, Mistake> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).map_err(|_| (1, "the file is not valid UTF-16".to_owned()))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, text @ ..] | text => {
            str::from_utf8(text).map(str::to_owned).map_err(|e| {
                (
                    line_after(&text[..e.valid_up_to()]),
                    "this is not UTF-8: save the file as that".into(),
                )
            })
        }
    }
}

fn line_after(bytes: &[u8]) -> usize {
    1 + bytes.iter().filter(|&&byte| byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never change this text: files like it exist.
    const VERSION_1: &str = r#"version = 1
[[row]]
name = "cx7"
launcher = ["ssh", "node1"]
device = "mlx5_0"
port = 2
addresses = ["192.0.2.1"]
library_path = "/opt/rdma/lib"
program_path = "/opt/rdma/bin"
directory = "/scratch"
env = { A = "1", B = "1" }
capabilities = ["ip-address", "stock-programs"]
topics = ["stock"]
timeout = 30
jobs = 1

[row.peer]
launcher = ["ssh", "node2"]
port = 1
env = { B = "2" }

[[row]]
name = "other"
like = "cx7"
without = ["ip-address"]
direct = true
simulate = "mlx5"
"#;

    #[test]
    fn version_1_still_reads() {
        let rows = parse(VERSION_1.as_bytes()).unwrap();
        let first = rows[0].first_host();
        let second = rows[0].second_host(&first).unwrap();
        assert_eq!((first.port, second.port), (NonZeroU8::new(2), NonZeroU8::new(1)));
        assert_eq!(second.launcher, ["ssh", "node2"]);
        assert_eq!(second.device.as_deref(), Some("mlx5_0"));
        assert_eq!((&*second.env["A"], &*second.env["B"]), ("1", "2"));
        assert!(second.addresses.is_empty());
        assert_eq!(rows[1].capabilities, [Capability::StockPrograms].into());
    }

    #[test]
    fn files_saved_on_windows_read_the_same() {
        let windows = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
        let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
        for bytes in
            [windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
        {
            assert_eq!(parse(&bytes), parse(VERSION_1.as_bytes()));
        }
    }

    #[test]
    fn a_mistake_is_reported_with_its_line() {
        for (right, wrong, line, words) in [
            ("version = 1", "version = 2\ncolour = 1", 1, "reads version 1, not 2"),
            ("version = 1", "", 1, "`version = 1`"),
            ("device =", "devise =", 5, "unknown field `devise`"),
            ("\"mlx5_0\"", "mlx5_0", 5, "quoted"),
            ("port = 2", "port = 0", 6, "nonzero"),
            ("192.0.2.1", "node1", 7, "IP address"),
            ("\"stock-programs\"", "\"stock\"", 12, "unknown variant `stock`"),
            ("port = 1", "prot = 1", 19, "unknown field `prot`"),
            ("\"ssh\", \"node1\"", "\"ssh node1\"", 2, "one word"),
            ("launcher = [\"ssh\", \"node2\"]", "", 2, "needs a `launcher`"),
            ("/scratch", "~/scratch", 2, "absolute"),
            ("{ A =", "{ \"A;\" =", 2, "variable"),
            ("jobs = 1", "guest = \"rxe\"", 2, "cannot go with"),
            ("\"other\"", "\"cx7\"", 22, "same name"),
            ("like = \"cx7\"", "like = \"cx8\"", 22, "no earlier row"),
            ("name = \"other\"", "", 22, "missing field `name`"),
        ] {
            for newline in ["\n", "\r\n"] {
                let text = VERSION_1.replace(right, wrong).replace('\n', newline);
                let (at, error) = parse(text.as_bytes()).unwrap_err();
                assert!(at == line && error.contains(words), "{wrong:?} gave {at}: {error}");
            }
        }
        assert_eq!(parse(b"version = 1\n# caf\xe9").unwrap_err().0, 2);
        assert!(parse(b"version = 1\n").unwrap_err().1.contains("no [[row]]"));
    }

    #[test]
    fn the_shipped_files_read() {
        for file in ["tests/matrix.toml", "tests/hosts.example.toml"] {
            load(&crate::shell::root().join(file)).unwrap();
        }
    }
}
