//! The figures in the README and in `docs/speed.md`. Each table lies between two comments.

use super::report::{Race, label, races};
use super::works::{self, Work};
use super::{Name, Row, chart, find, workload};
use crate::shell::{Run, command, root};
use anyhow::{Context, Result};
use std::fs;

const END: &str = "<!-- to here -->\n";

pub fn rewrite(rows: &[Row]) -> Result<()> {
    let headline = || ("the headline", headline(rows));
    fill("README.md", &[headline()])?;
    let blocks = [
        headline(),
        ("the times", times(rows)),
        ("the workloads", format!("Measured on {}.\n\n{}", machine()?, workloads(rows))),
        ("the microbenchmarks", microbenchmarks(rows)?),
    ];
    fill("docs/speed.md", &blocks)?;
    Ok(svg::save(root().join("docs/speed.svg"), &chart::draw(rows))?)
}

fn fill(page: &str, blocks: &[(&str, String)]) -> Result<()> {
    let mut text = fs::read_to_string(root().join(page))?;
    for (name, block) in blocks {
        let start = format!("<!-- `cargo xtask bench --record` writes {name} from here -->\n");
        let around = text.split_once(&start);
        let around = around.and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
        let (before, after) = around.with_context(|| format!("{page} has no place for {name}"))?;
        text = format!("{before}{start}\n{block}\n{END}{after}");
    }
    Ok(fs::write(root().join(page), text)?)
}

/// A line of a table.
fn line(cells: impl IntoIterator<Item = String>) -> String {
    format!("| {} |\n", cells.into_iter().collect::<Vec<_>>().join(" | "))
}

fn headline(rows: &[Row]) -> String {
    let mut text = String::from(
        "| | mlx5: C | `Worker` | direct | ring C | EFA: C | `Worker` | direct |\n\
         |---|--:|--:|--:|--:|--:|--:|--:|\n",
    );
    for work in works::HEADLINE {
        let mut cells = vec![work.title.to_owned()];
        for (device, paths) in chart::PANELS {
            let cell = |path, show: fn(&Row) -> String| {
                workload(rows, device, path, work).map(show).unwrap_or_default()
            };
            cells.push(cell("worker", |row| format!("{:.0}", row.c_instructions)));
            cells
                .extend(paths.iter().map(|path| cell(path, |row| format!("{:.2} ×", row.ratio()))));
        }
        text += &line(cells);
    }
    text
}

fn times(rows: &[Row]) -> String {
    let race = |Race { title, rival, ns, rival_ns }| {
        format!("| {title} | {ns:.1} | {rival} | {rival_ns:.1} | {:.2} × |\n", ns / rival_ns)
    };
    let lines: String = races(rows).into_iter().map(race).collect();
    format!("| mlx5, direct | ns | Against | ns | |\n|---|--:|---|--:|--:|\n{lines}")
}

fn workloads(rows: &[Row]) -> String {
    let mut text = String::from(
        "| | `work` | Device | Instructions: C | `Worker` | direct | ring C | ns: C | `Worker` | direct | ring C |\n\
         |---|---|---|--:|--:|--:|--:|--:|--:|--:|--:|\n",
    );
    for work @ Work { title, name, .. } in works::workloads() {
        for device in ["mlx5", "efa"] {
            let paths =
                ["worker", "direct", "ring-c"].map(|path| workload(rows, device, path, work));
            let Some(library) = paths[0] else { continue };
            let instructions = paths.map(|row| row.map(|row| row.instructions));
            let times = paths.map(|row| row?.ns);
            let show = |digits| {
                move |value: Option<f64>| {
                    value.map(|value| format!("{value:.digits$}")).unwrap_or_default()
                }
            };
            let names = match device {
                "mlx5" => [title.to_string(), format!("`{name}`"), device.into()],
                _ => [String::new(), String::new(), device.into()],
            };
            let counts =
                [Some(library.c_instructions)].into_iter().chain(instructions).map(show(0));
            let times = [library.c_ns].into_iter().chain(times).map(show(1));
            text += &line(names.into_iter().chain(counts).chain(times));
        }
    }
    text
}

fn microbenchmarks(rows: &[Row]) -> Result<String> {
    let mut tables = Vec::new();
    for work in works::MICRO.iter().chain([&works::COUNTER]) {
        let mut text = format!("#### {}: `{}`\n\n", work.title, work.name);
        text += "| Device | Batch | Path | Instructions | C | × C | ns | C | × C | Many QPs: instructions | ns | C's ns |\n";
        text += "|---|--:|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|\n";
        for row in rows.iter().filter(|row| row.name.work == work.name && row.name.qps == 1) {
            let Row { name, instructions, c_instructions, .. } = row;
            let (ns, c_ns) = row.ns.zip(row.c_ns).context("a row has no time")?;
            let many = Name { qps: super::plan::many_qps(&name.device), ..name.clone() };
            let many = find(rows, &many.to_string()).and_then(|row| {
                Some(format!("{:.0} | {:.0} | {:.0}", row.instructions, row.ns?, row.c_ns?))
            });
            text += &format!("| {} | {} | {} ", name.device, name.batch, label(&name.path));
            text += &format!("| {instructions:.0} | {c_instructions:.0} | {:.2} ", row.ratio());
            text += &format!("| {ns:.1} | {c_ns:.1} | {:.2} ", ns / c_ns);
            text += &format!("| {} |\n", many.as_deref().unwrap_or(" | | "));
        }
        tables.push(text);
    }
    Ok(tables.join("\n"))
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
