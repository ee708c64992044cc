//! The chart of `docs/speed.md`: an 8-byte write on mlx5, as a multiple of C's cost.

use super::Row;
use super::report::label;
use svg::Document;
use svg::node::element::{Line, Rectangle, Text};

const LEFT: f64 = 120.0;
const PANEL: f64 = 330.0;
/// The length of a bar that equals C.
const UNIT: f64 = 150.0;
const LINE: f64 = 24.0;

pub fn draw(rows: &[Row]) -> Document {
    let text = |x: f64, y: f64, words: &str| Text::new(words).set("x", x).set("y", y);
    let (width, height) = (LEFT + 2.0 * PANEL, 360.0);
    let mut chart = Document::new()
        .set("viewBox", (0, 0, width, height))
        .set("width", width)
        .set("font-family", "sans-serif")
        .set("font-size", 13)
        .add(Rectangle::new().set("width", width).set("height", height).set("fill", "white"))
        .add(
            text(
                10.0,
                22.0,
                "CPU cost of an 8-byte write on simulated mlx5, against C (shorter is better)",
            )
            .set("font-size", 15),
        );
    for (batch, title, top) in [(1, "alone", 58.0), (32, "in batches of 32", 210.0)] {
        let shown = |row: &&Row| {
            let name = &row.name;
            (name.device.as_str(), name.work.as_str(), name.batch, name.qps)
                == ("mlx5", "write", batch, 1)
        };
        let rows: Vec<_> = rows.iter().filter(shown).collect();
        let middle = |index: usize| top + LINE * (index as f64 + 0.9);
        for (index, row) in rows.iter().enumerate() {
            chart = chart.add(
                text(LEFT - 8.0, middle(index) + 4.0, label(&row.name.path))
                    .set("text-anchor", "end"),
            );
        }
        for (timed, left) in [(false, LEFT), (true, LEFT + PANEL)] {
            let unit = if timed { "Time" } else { "Instructions" };
            let (c, bottom) = (left + UNIT, middle(rows.len()) - 10.0);
            chart = chart
                .add(text(left, top, &format!("{unit}, {title}")).set("font-weight", "bold"))
                .add(text(c, bottom + 14.0, "C").set("text-anchor", "middle"));
            for (index, row) in rows.iter().enumerate() {
                let time = row.ns.zip(row.c_ns).map_or(0.0, |(ns, c_ns)| ns / c_ns);
                let ratio = if timed { time } else { row.ratio() };
                let length = (ratio * UNIT).min(PANEL - 55.0).round();
                let colour = match row.name.path.as_str() {
                    "sideway" => "#a0a0a0",
                    "direct" => "#d9701a",
                    _ => "#4a7fb5",
                };
                let bar = Rectangle::new()
                    .set("x", left)
                    .set("y", middle(index) - 9.0)
                    .set("fill", colour);
                chart = chart.add(bar.set("width", length).set("height", 18)).add(text(
                    left + length + 5.0,
                    middle(index) + 4.0,
                    &format!("{ratio:.2}"),
                ));
            }
            let line = Line::new().set("x1", c).set("x2", c).set("y1", top + 8.0).set("y2", bottom);
            chart = chart.add(line.set("stroke", "black").set("stroke-dasharray", "3 3"));
        }
    }
    chart
}
