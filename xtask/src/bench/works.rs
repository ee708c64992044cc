//! The kinds of work, in the order of the tables.

pub struct Work {
    pub name: &'static str,
    /// What the tables call one request.
    pub title: &'static str,
    pub batch: u32,
    pub on_efa: bool,
    /// C that writes mlx5's rings by hand does it too.
    pub ring_c: bool,
    pub posts: Posts,
}

/// What the measured side posts. That decides which calls C can choose from.
#[derive(Clone, Copy, PartialEq)]
pub enum Posts {
    Rdma,
    Sends,
    /// `ibv_post_send` has no place for a DC address.
    RdmaToPeer,
    NoSends,
}

const fn work(name: &'static str, title: &'static str, posts: Posts) -> Work {
    Work { name, title, batch: 32, on_efa: true, ring_c: false, posts }
}

impl Work {
    const fn batch(self, batch: u32) -> Self {
        Self { batch, ..self }
    }

    const fn mlx5_only(self) -> Self {
        Self { on_efa: false, ..self }
    }

    const fn ring_c(self) -> Self {
        Self { ring_c: true, ..self }
    }
}

use Posts::{NoSends, Rdma, RdmaToPeer, Sends};

/// The workloads that the README and the chart show.
pub const HEADLINE: &[Work] = &[
    work("pages", "A page, of 256 in one request", Rdma).batch(256).ring_c(),
    work("ring", "A message from a receive ring", NoSends).ring_c(),
    work("srq-ring", "A message from a ring on an SRQ", NoSends).mlx5_only(),
    work("region-write", "A write from a `Region`", Rdma).ring_c(),
    work("write-imm", "A write with an immediate", Rdma).ring_c(),
    work("peer-write", "A write to a named peer: DC, SRD", RdmaToPeer),
    work("two-sge", "A write of two SGEs", Rdma).mlx5_only(),
    work("recv", "A receive with a `Done`", NoSends),
    work("empty-poll", "An empty poll", NoSends).batch(1).ring_c(),
];

/// Workloads that differ from those in one respect, and would show a fast path that is too narrow.
pub const NEIGHBOURS: &[Work] = &[
    work("page-reads", "A page that is read, of 256", Rdma).batch(256).ring_c(),
    work("region-read", "A read into a `Region`", Rdma),
    work("second-worker", "A write by a region's second worker", Rdma),
    work("send-imm", "A send with an immediate", Sends),
    work("inline-write", "An inline write of 8 bytes", Rdma),
    work("inline-send", "An inline send of 64 bytes", Sends),
    work("srq-recv", "A receive from an SRQ, with a `Done`", NoSends).mlx5_only(),
    work("tokio-write", "A write that a task awaits, with its share of tokio", Rdma),
];

/// The microbenchmarks, which run alone too, and on many queue pairs.
pub const MICRO: &[Work] = &[
    work("write", "An 8-byte write", Rdma),
    work("send", "An 8-byte inline send, with its receive", Sends),
    work("read", "A 4 KiB read", Rdma),
];

pub const COUNTER: Work = work("counter", "Reading a completion counter", NoSends).batch(1);

pub fn workloads() -> impl Iterator<Item = &'static Work> {
    HEADLINE.iter().chain(NEIGHBOURS)
}

pub fn named(name: &str) -> &'static Work {
    let mut all = workloads().chain(MICRO).chain([&COUNTER]);
    all.find(|work| work.name == name).expect("rows are made from these lists")
}
