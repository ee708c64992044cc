//! The chart of `docs/speed.md`: the headline's workloads, as multiples of C's cost.

use super::report::label;
use super::{Row, workload, works};
use svg::Document;
use svg::node::element::{Circle, Group, Line, Rectangle, Text};

/// Each device, with its paths.
pub const PANELS: [(&str, &[&str]); 2] =
    [("mlx5", &["worker", "direct", "ring-c"]), ("efa", &["worker", "direct"])];

const LEFT: f64 = 250.0;
const TOP: f64 = 78.0;
const PANEL: f64 = 320.0;
/// The height of a bar, and of a workload's three with their gap.
const BAR: f64 = 9.0;
const LINE: f64 = 36.0;

fn text(x: f64, y: f64, words: &str) -> Text {
    Text::new(words).set("x", x).set("y", y)
}

fn bar(x: f64, y: f64, length: f64, path: &str) -> Rectangle {
    let colour = match path {
        "worker" => "#4a7fb5",
        "direct" => "#d9701a",
        _ => "#a0a0a0",
    };
    let corner = Rectangle::new().set("x", x).set("y", y);
    corner.set("width", length).set("height", BAR).set("fill", colour)
}

pub fn draw(rows: &[Row]) -> Document {
    let bottom = TOP + LINE * works::HEADLINE.len() as f64;
    let (width, height) = (LEFT + 2.0 * PANEL, bottom + 24.0);
    let title = "CPU cost on simulated devices, as a multiple of C's (shorter is better)";
    let mut chart = Document::new()
        .set("viewBox", (0, 0, width, height))
        .set("width", width)
        .set("font-family", "sans-serif")
        .set("font-size", 13)
        .add(Rectangle::new().set("width", width).set("height", height).set("fill", "white"))
        .add(text(10.0, 22.0, title).set("font-size", 15))
        .add(text(10.0, 44.0, "Bars: instructions. Dots: time."));
    for (path, x) in PANELS[0].1.iter().zip([0.0, 90.0, 225.0].map(|x| LEFT + x)) {
        chart = chart.add(bar(x, 35.0, 18.0, path)).add(text(x + 23.0, 44.0, label(path)));
    }
    for (index, work) in works::HEADLINE.iter().enumerate() {
        let (y, title) = (TOP + LINE * index as f64 + 17.0, work.title.replace('`', ""));
        chart = chart.add(text(LEFT - 8.0, y, &title).set("text-anchor", "end"));
    }
    let shown = |row: &&Row| works::HEADLINE.iter().any(|work| work.name == row.name.work);
    let longest = rows.iter().filter(shown).map(|row| row.ratio().max(time_ratio(row)));
    let most = longest.fold(1.0, f64::max).ceil();
    for (index, (device, paths)) in PANELS.into_iter().enumerate() {
        let shift = format!("translate({})", LEFT + PANEL * index as f64);
        chart = chart.add(panel(rows, device, paths, most, bottom).set("transform", shift));
    }
    chart
}

fn time_ratio(row: &Row) -> f64 {
    row.ns.zip(row.c_ns).map_or(0.0, |(ns, c_ns)| ns / c_ns)
}

/// One device's bars, on an axis that ends at `most` times C.
fn panel(rows: &[Row], device: &str, paths: &[&str], most: f64, bottom: f64) -> Group {
    let x = |ratio: f64| (ratio / most * (PANEL - 30.0)).round();
    let mut panel = Group::new().add(text(0.0, TOP - 8.0, device).set("font-weight", "bold"));
    for multiple in 1..=most as u32 {
        let at = x(multiple.into());
        let (colour, name) = if multiple == 1 {
            ("black", "C".into())
        } else {
            ("#c8c8c8", format!("{multiple} ×"))
        };
        let line = Line::new().set("x1", at).set("x2", at).set("y1", TOP - 4.0).set("y2", bottom);
        panel = panel
            .add(line.set("stroke", colour).set("stroke-dasharray", "3 3"))
            .add(text(at, bottom + 14.0, &name).set("text-anchor", "middle"));
    }
    for (index, work) in works::HEADLINE.iter().enumerate() {
        for (place, path) in paths.iter().enumerate() {
            let Some(row) = workload(rows, device, path, work) else { continue };
            let y = TOP + LINE * index as f64 + BAR * place as f64;
            let dot = Circle::new().set("cx", x(time_ratio(row))).set("cy", y + BAR / 2.0);
            panel = panel.add(bar(0.0, y, x(row.ratio()), path)).add(dot.set("r", 2.5));
        }
    }
    panel
}
