//! The rows as text, and the figures of `docs/speed.md`.

use super::{Row, chart};
use crate::shell::{Run, command, root};
use anyhow::{Context, Result};
use std::fs;

const PAGE: &str = "docs/speed.md";
const CHART: &str = "docs/speed.svg";
const START: &str = "<!-- `cargo xtask bench --record` writes from here -->\n";
const END: &str = "<!-- to here -->\n";

pub fn table(rows: &[Row]) -> String {
    let mut text = String::from(
        "device work          batch   qps  path     instructions       C    x C       ns       C    x C\n",
    );
    for row @ Row { name, instructions, c_instructions, .. } in rows {
        text += &format!(
            "{:6} {:13} {:5} {:5}  {:8}",
            name.device, name.work, name.batch, name.qps, name.path
        );
        text += &format!(" {instructions:12.1} {c_instructions:7.1} {:6.2}", row.ratio());
        if let Some((ns, c_ns)) = row.ns.zip(row.c_ns) {
            text += &format!(" {ns:8.1} {c_ns:7.1} {:6.2}", ns / c_ns);
        }
        text.push('\n');
    }
    text
}

/// What the page calls a path.
pub fn label(path: &str) -> &str {
    match path {
        "raw" => "raw tier",
        "worker" => "Worker",
        "direct" => "Worker, direct",
        other => other,
    }
}

pub fn rewrite_page(rows: &[Row]) -> Result<()> {
    let page = fs::read_to_string(root().join(PAGE))?;
    let parts =
        page.split_once(START).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
    let (before, after) = parts.with_context(|| format!("{PAGE} has lost its markers"))?;
    let figures = figures(rows)?;
    fs::write(root().join(PAGE), format!("{before}{START}\n{figures}\n{END}{after}"))?;
    Ok(svg::save(root().join(CHART), &chart::draw(rows))?)
}

fn figures(rows: &[Row]) -> Result<String> {
    let mut text = format!("Measured on {}.\n", machine()?);
    let works = [
        ("write", "An 8-byte write"),
        ("send", "An 8-byte inline send, with its receive"),
        ("read", "A 4 KiB read"),
        ("counter", "Reading a completion counter"),
    ];
    for (work, title) in works {
        text += &format!("\n### {title}\n\n");
        text += "| Device | Batch | Path | Instructions | C | × C | ns | C | × C | Many QPs: instructions | ns | C's ns |\n";
        text += "|---|--:|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|\n";
        for row in rows.iter().filter(|row| row.name.work == work && row.name.qps == 1) {
            let Row { name, instructions, c_instructions, .. } = row;
            let (ns, c_ns) = row.ns.zip(row.c_ns).context("a row has no time")?;
            let many = rows.iter().find(|other| {
                other.name.qps > 1 && super::Name { qps: 1, ..other.name.clone() } == *name
            });
            let many = many.and_then(|row| {
                Some(format!("{:.0} | {:.0} | {:.0}", row.instructions, row.ns?, row.c_ns?))
            });
            text += &format!("| {} | {} | {} ", name.device, name.batch, label(&name.path));
            text += &format!("| {instructions:.0} | {c_instructions:.0} | {:.2} ", row.ratio());
            text += &format!("| {ns:.1} | {c_ns:.1} | {:.2} ", ns / c_ns);
            text += &format!("| {} |\n", many.as_deref().unwrap_or(" | | "));
        }
    }
    Ok(text)
}

fn machine() -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus
        .lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim() == "model name");
    let model = model.map_or(std::env::consts::ARCH, |(_, name)| name.trim());
    let virtualised = if cpus.contains(" hypervisor") { " in a virtual machine" } else { "" };
    let rustc = command("rustc --version").read()?;
    let rustc = rustc.split_whitespace().nth(1).context("rustc has no version")?;
    let cc = command("cc --version").read()?;
    let cc = cc.lines().next().context("cc has no version")?;
    Ok(format!("{model}{virtualised}, with rdma-core 65, rustc {rustc} and {cc}"))
}
