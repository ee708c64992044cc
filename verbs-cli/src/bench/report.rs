//! The results. The fields are the keys of `--json`, and frozen once released.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use anyhow::Result;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::{Connection, Operation};
use crate::output;

#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    #[serde(deserialize_with = "super::untrusted::name")]
    pub version: String,
    pub operation: Operation,
    pub transport: Connection,
    pub loopback: bool,
    pub client: End,
    pub server: End,
    pub mtu: usize,
    pub qps: u16,
    pub tx_depth: u16,
    pub post_list: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pages: Option<u16>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ring: bool,
    #[serde(deserialize_with = "super::untrusted::list")]
    pub results: Vec<Row>,
    /// Each end has its own, so they are never taken from the other.
    #[serde(skip_deserializing, skip_serializing_if = "BTreeMap::is_empty")]
    pub error_counters: BTreeMap<String, u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct End {
    #[serde(deserialize_with = "super::untrusted::name")]
    pub device: String,
    pub port: u8,
    pub simulated: bool,
    pub events: bool,
    pub direct: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    pub size: u32,
    pub inline: bool,
    pub latency: Latency,
    pub bandwidth: Bandwidth,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Latency {
    samples: u64,
    min_ns: u64,
    mean_ns: u64,
    p50_ns: u64,
    p90_ns: u64,
    p99_ns: u64,
    p999_ns: u64,
    max_ns: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Bandwidth {
    pub messages: u64,
    seconds: f64,
    bytes_per_second: f64,
    messages_per_second: f64,
}

impl Latency {
    pub fn of(nanoseconds: &Histogram<u64>) -> Self {
        let at = |quantile| nanoseconds.value_at_quantile(quantile);
        Self {
            samples: nanoseconds.len(),
            min_ns: nanoseconds.min(),
            mean_ns: nanoseconds.mean().round() as u64,
            p50_ns: at(0.5),
            p90_ns: at(0.9),
            p99_ns: at(0.99),
            p999_ns: at(0.999),
            max_ns: nanoseconds.max(),
        }
    }
}

impl Bandwidth {
    pub fn of(messages: u64, size: u32, elapsed: Duration) -> Self {
        let seconds = elapsed.as_secs_f64();
        let messages_per_second = messages as f64 / seconds;
        let bytes_per_second = messages_per_second * f64::from(size);
        Self { messages, seconds, bytes_per_second, messages_per_second }
    }
}

impl Report {
    pub fn print_heading(&self) -> Result<()> {
        let Self { operation, transport, client, server, mtu, qps, tx_depth, post_list, .. } = self;
        let far = if self.loopback { "itself".into() } else { server.to_string() };
        output::line(format_args!("{operation} on {transport} from {client} to {far}"))?;
        let pages =
            self.pages.map(|count| format!(", {count} pages a request")).unwrap_or_default();
        let ring = if self.ring { ", receive rings" } else { "" };
        output::line(format_args!(
            "MTU {mtu}, QPs {qps}, depth {tx_depth}, post list {post_list}{pages}{ring}"
        ))?;
        let trip = if *operation == Operation::Read { "a whole" } else { "half a" };
        output::line(format_args!("Latency is {trip} round trip, in microseconds."))?;
        if client.simulated || server.simulated {
            output::line("These figures are the simulator's, and say nothing about a NIC.")?;
        }
        output::line("")?;
        print_cells([
            "bytes", "min", "p50", "p90", "p99", "p99.9", "max", "Gbit/s", "MiB/s", "Mmsg/s",
        ])
    }
}

impl Row {
    pub fn print(&self) -> Result<()> {
        let Latency { min_ns, p50_ns, p90_ns, p99_ns, p999_ns, max_ns, .. } = self.latency;
        let Bandwidth { bytes_per_second, messages_per_second, .. } = self.bandwidth;
        let times = [min_ns, p50_ns, p90_ns, p99_ns, p999_ns, max_ns];
        let times = times.map(|nanoseconds| format!("{:.2}", nanoseconds as f64 / 1e3));
        print_cells([self.size.to_string()].into_iter().chain(times).chain([
            format!("{:.3}", bytes_per_second * 8e-9),
            format!("{:.2}", bytes_per_second / f64::from(1 << 20)),
            format!("{:.6}", messages_per_second / 1e6),
        ]))
    }
}

fn print_cells(cells: impl IntoIterator<Item = impl fmt::Display>) -> Result<()> {
    let cells: Vec<_> = cells.into_iter().map(|cell| format!("{cell:>9}")).collect();
    output::line(cells.join(" "))
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device.escape_debug(), self.port)?;
        let notes =
            [(self.simulated, "simulated"), (self.events, "events"), (self.direct, "direct")];
        let notes: Vec<_> = notes.iter().filter(|note| note.0).map(|note| note.1).collect();
        if notes.is_empty() { Ok(()) } else { write!(f, " ({})", notes.join(", ")) }
    }
}

#[test]
fn the_figures_are_those_of_the_samples() {
    let mut times = Histogram::new(3).unwrap();
    (1..=1000).for_each(|nanoseconds| times.record(nanoseconds).unwrap());
    let Latency { samples, min_ns, p50_ns, p90_ns, p99_ns, p999_ns, max_ns, .. } =
        Latency::of(&times);
    assert_eq!(
        [samples, min_ns, p50_ns, p90_ns, p99_ns, p999_ns, max_ns],
        [1000, 1, 500, 900, 990, 999, 1000]
    );
    let bandwidth = Bandwidth::of(10, 4096, Duration::from_millis(500));
    assert_eq!((bandwidth.messages_per_second, bandwidth.bytes_per_second), (20.0, 81920.0));
}
