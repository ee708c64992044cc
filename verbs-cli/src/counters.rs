//! `verbs counters`: the counters of each port.

use std::collections::BTreeMap;

use anyhow::Result;
use rdma_verbs::{Context, Device};
use serde::Serialize;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Show this device only
    #[arg(short = 'd', long, value_name = "NAME")]
    ib_dev: Option<String>,

    /// Show this port only
    #[arg(short = 'i', long, value_name = "PORT")]
    ib_port: Option<u8>,

    /// Show only the counters of errors, drops, retries and congestion that are above zero
    #[arg(long)]
    errors: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The fields are the keys of `--json`, and frozen once released.
#[derive(Serialize)]
struct Port {
    device: String,
    port: u8,
    bytes_sent: Option<u64>,
    bytes_received: Option<u64>,
    counters: BTreeMap<String, u64>,
    unreadable: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let devices = match &args.ib_dev {
        Some(name) => vec![Device::find(name)?],
        None => Device::list()?,
    };
    let read = |device: &Device| -> Result<Vec<Port>> {
        let context = device.open()?;
        let ports = args.ib_port.map_or_else(|| context.ports().collect(), |port| vec![port]);
        ports.into_iter().map(|port| Port::read(&context, port, args.errors)).collect()
    };
    let (mut ports, mut failures) = (Vec::new(), Vec::new());
    for device in &devices {
        match read(device) {
            Ok(more) => ports.extend(more),
            Err(error) => failures.push(error),
        }
    }
    if ports.is_empty() && !failures.is_empty() {
        return Err(failures.remove(0));
    }
    failures.iter().for_each(|error| output::note(format_args!("left out: {error:#}")));
    if args.json {
        return output::json(&BTreeMap::from([("ports", ports)]));
    }
    ports.iter().try_for_each(Port::print)
}

impl Port {
    fn read(context: &Context, port: u8, only_errors: bool) -> Result<Self> {
        let all = context.port_counters(port)?;
        let shown: Vec<_> = if only_errors { all.errors().collect() } else { all.iter().collect() };
        Ok(Self {
            device: context.name().into(),
            port,
            bytes_sent: all.bytes_sent(),
            bytes_received: all.bytes_received(),
            counters: shown.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            unreadable: all.unreadable().map(str::to_owned).collect(),
        })
    }

    fn print(&self) -> Result<()> {
        let bytes = self.bytes_sent.zip(self.bytes_received);
        let bytes =
            bytes.map(|(sent, received)| format!(": {sent} bytes sent, {received} received"));
        let device = self.device.escape_debug();
        output::line(format_args!("{device} port {}{}", self.port, bytes.unwrap_or_default()))?;
        let values = self.counters.iter().map(|(name, value)| (name, value.to_string()));
        let unreadable = self.unreadable.iter().map(|name| (name, "unreadable".to_owned()));
        let mut rows = values.chain(unreadable);
        rows.try_for_each(|(name, value)| output::line(format_args!("  {name:<34} {value:>20}")))
    }
}
