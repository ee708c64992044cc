//! What the client decides for both ends, and the limits that each end holds it to.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Connection, Operation};
use crate::nic::affordable_receives;

/// The most bytes in the pages of one request, and in all the rings of one end.
const MOST_BYTES: u64 = 256 << 20;

/// Generous guesses at what a provider and a worker take for a queue pair, and for each work request
/// that can be outstanding.
const QP_BYTES: u64 = 16 << 10;
const REQUEST_BYTES: u64 = 512;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub operation: Operation,
    pub connection: Connection,
    pub size: u32,
    pub qps: u16,
    pub tx_depth: u16,
    pub rx_depth: u16,
    pub inline_size: Option<u32>,
    /// The pages in each request of the bandwidth measurement. A peer may not know this field.
    #[serde(default)]
    pub pages: Option<u16>,
    /// Messages arrive in receive rings. A peer may not know this field.
    #[serde(default)]
    pub ring: bool,
}

impl Shape {
    /// Fails unless the values make sense together. A server has them from its peer.
    pub fn check(&self) -> Result<()> {
        let &Self { operation, size, qps, tx_depth, rx_depth, pages, ring, .. } = self;
        let counts = [qps, tx_depth, rx_depth, pages.unwrap_or(1)];
        ensure!(size > 0 && !counts.contains(&0), "there is nothing to measure");
        let sends = operation == Operation::Send;
        ensure!(pages.is_none() || !sends, "--pages is for writes and reads, not sends");
        ensure!(!ring || sends, "--ring is for sends, since a {operation} takes no receive");
        let what = match pages {
            Some(pages) => format!("--pages {pages}"),
            None => format!("--ring, with two receives on each of {qps} QPs,"),
        };
        ensure!(
            size <= self.largest_size(),
            "{what} of {size} bytes each is more than the limit of {} MiB",
            MOST_BYTES >> 20
        );
        Ok(())
    }

    /// The largest size that keeps the pages or the rings within their limit.
    pub fn largest_size(&self) -> u32 {
        let count = match self.pages {
            Some(pages) => u64::from(pages),
            None if self.ring => 2 * u64::from(self.qps),
            None => return u32::MAX,
        };
        (MOST_BYTES / count.max(1)) as u32
    }

    /// About how many bytes a server takes for this.
    pub fn server_memory(&self) -> u64 {
        let (size, receives) = (u64::from(self.size), u64::from(self.receives(self.rx_depth)));
        // The source, the target or else the first message, and what they are compared with.
        let messages = 3 * size * u64::from(self.messages_per_request());
        let send = REQUEST_BYTES + u64::from(self.inline_size.unwrap_or(0));
        let sends = u64::from(self.send_entries()) * send;
        let each_qp = QP_BYTES + sends + receives * (REQUEST_BYTES + size);
        messages.saturating_add(each_qp.saturating_mul(self.qps.into()))
    }

    /// The entries of the CQ for each queue pair's sends.
    pub fn send_entries(&self) -> u32 {
        // A worker rations pages if its queues, as the device rounds them up, could overfill the CQ.
        let depth = u32::from(self.tx_depth);
        if self.pages.is_some() { 2 * depth + 64 } else { depth }
    }

    /// The messages in one request of the bandwidth measurement.
    pub fn messages_per_request(&self) -> u16 {
        self.pages.unwrap_or(1)
    }

    /// How many receives each queue pair gets, if `wanted` are asked for.
    pub fn receives(&self, wanted: u16) -> u32 {
        let on_all = u64::from(self.size) * u64::from(self.qps);
        if self.operation == Operation::Send {
            affordable_receives(wanted.into(), on_all)
        } else {
            0
        }
    }
}
