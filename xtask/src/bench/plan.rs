//! The rows, and the cases that each is the best of.

use super::works::{self, Posts};
use serde::{Deserialize, Serialize};
use std::env::consts::ARCH;
use std::fmt;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name {
    pub device: String,
    pub path: String,
    pub work: String,
    pub batch: u32,
    pub qps: u32,
}

/// One way to do a row's work. It prints as `verbs-bench` reads it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Case {
    pub name: Name,
    signal: &'static str,
    post: &'static str,
    poll: &'static str,
}

/// The rows, with those that are compared with each other side by side.
pub fn rows() -> Vec<Name> {
    let mut rows = Vec::new();
    let mut add = |device: &str, paths: &[&str], work: &str, batch, qps| {
        let by_hand = |path: &str| matches!(path, "direct" | "ring-c");
        let paths = paths.iter().filter(|path| !by_hand(path) || ARCH == "x86_64");
        rows.extend(paths.map(|&path| Name {
            device: device.into(),
            path: path.into(),
            work: work.into(),
            batch,
            qps,
        }));
    };
    for work in works::workloads() {
        let mlx5 = ["worker", "direct", "ring-c"];
        add("mlx5", &mlx5[..2 + usize::from(work.ring_c)], work.name, work.batch, 1);
        if work.on_efa {
            add("efa", &["worker", "direct"], work.name, work.batch, 1);
        }
    }
    let paths = ["sideway", "raw", "worker", "direct"];
    for (device, paths) in [("mlx5", &paths[..]), ("efa", &paths[1..])] {
        let many = many_qps(device);
        for work in works::MICRO {
            for (qps, batch) in [(1, 1), (1, work.batch), (many, 1), (many, work.batch)] {
                add(device, paths, work.name, batch, qps);
            }
        }
    }
    add("efa", &["raw"], works::COUNTER.name, 1, 1);
    rows
}

/// An EFA device has no more than 256 queue pairs.
pub fn many_qps(device: &str) -> u32 {
    if device == "efa" { 256 } else { 2000 }
}

impl Name {
    pub fn ours(&self) -> Vec<Case> {
        match self.path.as_str() {
            "raw" => self.cases("raw", &["wr"], &["ex", "classic"]),
            path => self.cases(path, &["wr"], &["ex"]),
        }
    }

    pub fn in_c(&self) -> Vec<Case> {
        // libefa's `ibv_post_send` takes only sends.
        let posts = works::named(&self.work).posts;
        let classic = posts == Posts::Sends || posts == Posts::Rdma && self.device == "mlx5";
        self.cases("c", if classic { &["wr", "classic"] } else { &["wr"] }, &["ex", "classic"])
    }

    /// The name of its contender's file in `bench/c`, or of its module in `bench/src`.
    pub fn family(&self) -> &'static str {
        if works::workloads().any(|work| work.name == self.work) { "workload" } else { "micro" }
    }

    /// Whether the two do the same work on the same device.
    pub fn competes_with(&self, other: &Self) -> bool {
        *self == Self { path: self.path.clone(), ..other.clone() }
    }

    fn cases(&self, path: &str, posts: &[&'static str], polls: &[&'static str]) -> Vec<Case> {
        // On an ordered queue a worker signals the last request of a doorbell.
        let worker = matches!(self.path.as_str(), "worker" | "direct" | "ring-c");
        let signal = if worker && self.device == "mlx5" && self.batch > 1 { "last" } else { "all" };
        let name = Self { path: path.into(), ..self.clone() };
        let case = |post, poll| Case { name: name.clone(), signal, post, poll };
        posts.iter().flat_map(|post| polls.iter().map(|poll| case(*post, *poll))).collect()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}/{}/{}", self.device, self.path, self.work, self.batch, self.qps)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}/{}", self.name, self.signal, self.post, self.poll)
    }
}
