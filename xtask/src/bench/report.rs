//! The rows as text, and the comparisons of time that matter most.

use super::{Row, find};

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
    for (index, Race { title, rival, ns, rival_ns }) in races(rows).into_iter().enumerate() {
        text += if index == 0 { "\nThe direct path on mlx5, in time:\n" } else { "" };
        text += &format!("{title}: {:.2} x {rival} ({ns:.1} ns, {rival_ns:.1})\n", ns / rival_ns);
    }
    text
}

/// The time of mlx5's direct path, and of a rival that took turns with it.
pub struct Race {
    pub title: &'static str,
    pub rival: &'static str,
    pub ns: f64,
    pub rival_ns: f64,
}

/// Those whose rows were timed.
pub fn races(rows: &[Row]) -> Vec<Race> {
    let race = |(title, work, by_hand)| {
        let direct = find(rows, &format!("mlx5/direct/{work}"))?;
        let (rival, rival_ns) = match by_hand {
            true => ("ring C", find(rows, &format!("mlx5/ring-c/{work}"))?.ns?),
            false => ("C", direct.c_ns?),
        };
        Some(Race { title, rival, ns: direct.ns?, rival_ns })
    };
    let races = [
        ("A page", "pages/256/1", true),
        ("A message from a receive ring", "ring/32/1", false),
        ("A lone write, on 2,000 QPs in turn", "write/1/2000", false),
        ("A write in a batch, on 2,000 QPs in turn", "write/32/2000", false),
    ];
    races.into_iter().filter_map(race).collect()
}

/// What the manual calls a path.
pub fn label(path: &str) -> &str {
    match path {
        "raw" => "raw tier",
        "worker" => "Worker",
        "direct" => "Worker, direct",
        "ring-c" => "ring C",
        other => other,
    }
}

#[test]
fn pages_race_against_ring_c_and_only_when_both_were_timed() {
    let timed = |name: super::Name| {
        let ns = Some(if name.path == "direct" { 6.0 } else { 4.0 });
        Row { name, instructions: 1.0, c_instructions: 1.0, ns, c_ns: Some(20.0) }
    };
    let name = |path: &str| super::Name {
        device: "mlx5".into(),
        path: path.into(),
        work: "pages".into(),
        batch: 256,
        qps: 1,
    };
    let rows = ["direct", "ring-c"].map(name).map(timed);
    assert!(table(&rows).ends_with("A page: 1.50 x ring C (6.0 ns, 4.0)\n"));
    assert!(races(&rows[..1]).is_empty());
}
