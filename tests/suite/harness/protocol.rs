//! What xtask and the suite say to each other. xtask compiles this file too.

use crate::capability::Capability;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;

/// The environment variable that holds the [`Plan`], as JSON.
pub const PLAN: &str = "VERBS_SUITE_PLAN";

/// The suite's argument for running a plan.
pub const RUN: &str = "--run-row";

/// What comes before each [`Event`], which tells it from a launcher's own output.
pub const EVENT: &str = "verbs-suite-event ";

/// A row, as one of its hosts sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    pub device: Option<String>,
    pub port: Option<u8>,
    pub addresses: Vec<IpAddr>,
    /// The simulator's name for the kind of device, on a simulated row.
    pub simulate: Option<String>,
    pub guest: bool,
    pub memcheck: bool,
    /// A file of memcheck's suppressions, which the suite fills in.
    pub suppressions: Option<PathBuf>,
    pub direct: bool,
    pub hbl_standin: bool,
    /// The directory with `verbs`, `examples/` and the simulator's shared library.
    pub programs: PathBuf,
    pub second_host: Option<SecondHost>,

    /// The capabilities that the row must have.
    pub declared: BTreeSet<Capability>,
    /// Whether it must also have no others.
    pub exact: bool,
    /// The modules whose tests run. Empty means all.
    pub topics: Vec<String>,
    /// Only tests whose names contain one of these run. Empty means all.
    pub filters: Vec<String>,
    /// The time limit of an ordinary test.
    pub seconds: u64,
    pub jobs: usize,
}

/// How to start the suite on the host of the peers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SecondHost {
    /// A command prefix that leads there from the first host.
    pub launcher: Vec<String>,
    /// A shell command that lacks only the suite's arguments.
    pub command: String,
}

/// One line of the suite's output.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// Sent every few seconds, so that silence means a lost host.
    Alive,
    Finished(Record),
    /// Every test has been reported.
    End,
}

/// What became of one test.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub needs: Vec<Capability>,
    pub verdict: Verdict,
    pub seconds: f64,
    /// What the test's processes printed.
    pub output: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Passed,
    Failed(String),
    Skipped(String),
}

impl Record {
    /// The record of something that needs no capability and printed nothing.
    pub fn new(name: &str, verdict: Verdict) -> Self {
        Self { name: name.into(), needs: Vec::new(), verdict, seconds: 0.0, output: String::new() }
    }
}
