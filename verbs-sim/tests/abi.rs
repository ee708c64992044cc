//! Holds the simulator's structures and numbers against the C headers, with a C compiler.
//!
//! The system's headers serve by default. Those that it lacks, and the items that are newer than
//! Debian 12's, are reported as ignored. To check those too, list directories in
//! `VERBS_SIM_HEADERS` as in `PATH`: `kernel-headers` and `providers/efa` of rdma-core's source, and
//! `kernel-headers` of Habana's fork.

#![allow(unexpected_cfgs, reason = "inventory's macros name systems that older compilers lack")]

#[path = "../src/abi/mod.rs"]
mod abi;

use std::collections::BTreeMap;
use std::io::Write;
use std::process::{Command, ExitCode, Stdio};

use abi::{Claim, Fact};
use libtest_mimic::{Arguments, Trial};

const MORE_HEADERS: &str = "VERBS_SIM_HEADERS";

/// Compiles `source` after the header, and gives the compiler's complaint if there is one.
fn compile(header: &str, source: &str) -> Result<(), String> {
    let mut cc = Command::new("cc");
    for directory in std::env::var_os(MORE_HEADERS).iter().flat_map(std::env::split_paths) {
        cc.arg("-I").arg(directory);
    }
    cc.args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut cc = cc.spawn().map_err(|error| format!("cannot run cc: {error}"))?;
    let source = format!("#include <stddef.h>\n#include <stdint.h>\n#include <{header}>\n{source}");
    let mut input = cc.stdin.take().expect("it is piped");
    let writer = std::thread::spawn(move || input.write_all(source.as_bytes()));
    let output = cc.wait_with_output().map_err(|error| error.to_string())?;
    let written = writer.join().is_ok_and(|outcome| outcome.is_ok());
    (written && output.status.success())
        .then_some(())
        .ok_or(String::from_utf8_lossy(&output.stderr).into())
}

fn assertion(fact: &Fact) -> String {
    let (condition, name) = match *fact {
        Fact::Constant(name, value) => (format!("{name} == {value}ULL"), name.into()),
        Fact::Field(_, field, ..) if field.starts_with('_') => return String::new(),
        Fact::Field(name, field, offset, size) => {
            let field = field.trim_start_matches("r#");
            let place = format!("offsetof(struct {name}, {field}) == {offset}");
            let size = format!("sizeof(((struct {name} *)0)->{field}) == {size}");
            (format!("{place} && {size}"), format!("{name}.{field}"))
        }
    };
    format!("_Static_assert({condition}, \"{name}\");\n")
}

fn a_wrong_claim_is_caught() -> Result<(), String> {
    let check = |fact| compile("linux/in.h", &assertion(&fact));
    check(Fact::Field("sockaddr_in", "sin_addr", 4, 4))?;
    let wrong = [
        Fact::Field("sockaddr_in", "sin_addr", 2, 4),
        Fact::Field("sockaddr_in", "sin_addr", 4, 2),
        Fact::Constant("IPPROTO_UDP", 6),
    ];
    wrong.into_iter().all(|fact| check(fact).is_err()).then_some(()).ok_or("it passed".into())
}

fn main() -> ExitCode {
    let mut sources = BTreeMap::<_, String>::new();
    for Claim { header, is_newer, fact } in inventory::iter::<Claim> {
        *sources.entry((*header, *is_newer)).or_default() += &assertion(fact);
    }
    let lacks = |header| compile(header, "").is_err();
    let own = Trial::test("a_wrong_claim_is_caught", || Ok(a_wrong_claim_is_caught()?));
    let mut trials = vec![own.with_ignored_flag(lacks("linux/in.h"))];
    for ((header, is_newer), source) in sources {
        let name = format!("{header}{}", if is_newer { " (newer items)" } else { "" });
        let is_ignored = lacks(header) || (is_newer && std::env::var_os(MORE_HEADERS).is_none());
        let trial = Trial::test(name, move || Ok(compile(header, &source)?));
        trials.push(trial.with_ignored_flag(is_ignored));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
