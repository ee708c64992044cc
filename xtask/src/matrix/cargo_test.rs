//! The row `unit`: all that plain `cargo test` runs, and the doc tests, which need rdma-core.

use crate::programs::PRODUCT;
use crate::protocol::{Record, Verdict};
use crate::setup::{Unavailable, conda, packages};
use crate::shell::{Run, cargo};
use anyhow::{Result, ensure};
use std::process::Stdio;

pub const NAME: &str = "unit";

pub fn run(filters: &[String], report: &mut dyn FnMut(Record)) -> Result<()> {
    packages::ensure(&[packages::RDMA, packages::STOCK, packages::HEADERS].concat())?;
    let prefix = match conda::rdma_core_65() {
        Err(error) if error.is::<Unavailable>() => None,
        prefix => Some(prefix?),
    };
    let mut succeeded = true;
    for selection in [PRODUCT, &format!("--doc {PRODUCT}"), "--package xtask"] {
        let mut test = cargo(&format!("test --no-fail-fast {selection} -- --color=never"));
        if let Some(prefix) = &prefix {
            test.env("VERBS_RDMA_CORE_65", prefix).env("RUSTDOCFLAGS", "--cfg rdma_core_65");
        }
        let mut test = test.args(filters).stdout(Stdio::piped()).start()?;
        for line in test.lines() {
            match parse(&line) {
                Some(record) => report(record),
                None if line.is_empty() || line.starts_with("running ") => {}
                None => println!("{line}"),
            }
        }
        succeeded &= test.wait()?.success();
    }
    ensure!(succeeded, "`cargo test` failed");
    Ok(())
}

/// The result in a line of libtest's output, if it has one.
fn parse(line: &str) -> Option<Record> {
    let (name, result) = line.strip_prefix("test ")?.split_once(" ... ")?;
    let verdict = match result {
        "ok" => Verdict::Passed,
        "FAILED" => Verdict::Failed("see the output of `cargo test`".into()),
        _ if result.starts_with("ignored") => {
            Verdict::Skipped("plain `cargo test` ignores it".into())
        }
        _ => return None,
    };
    Some(Record::new(name.trim_end(), verdict))
}
