//! The rows, and the cases that each is the best of.

use serde::{Deserialize, Serialize};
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
    let mlx5: &[_] = match std::env::consts::ARCH {
        "x86_64" => &["sideway", "raw", "worker", "direct"],
        _ => &["sideway", "raw", "worker"],
    };
    let name = |device: &str, path: &str, work: &str, batch, qps| Name {
        device: device.into(),
        path: path.into(),
        work: work.into(),
        batch,
        qps,
    };
    let mut rows = Vec::new();
    // An EFA device has 256 queue pairs.
    for (device, paths, many) in [("mlx5", mlx5, 2000), ("efa", &["raw", "worker"], 256)] {
        for work in ["write", "send", "read"] {
            for (qps, batch) in [(1, 1), (1, 32), (many, 1), (many, 32)] {
                rows.extend(paths.iter().map(|path| name(device, path, work, batch, qps)));
            }
        }
    }
    rows.push(name("efa", "raw", "counter", 1, 1));
    rows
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
        let classic = self.device == "mlx5" || self.work == "send";
        self.cases("c", if classic { &["wr", "classic"] } else { &["wr"] }, &["ex", "classic"])
    }

    fn cases(&self, path: &str, posts: &[&'static str], polls: &[&'static str]) -> Vec<Case> {
        // On an ordered queue a worker signals the last request of a doorbell.
        let worker = matches!(self.path.as_str(), "worker" | "direct");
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
