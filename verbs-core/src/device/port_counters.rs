//! A port's counters, from sysfs.

use std::collections::BTreeMap;
use std::{fs, io};

use super::Context;
use crate::error::{Error, ErrorExt, ErrorKind, Result};

/// Parts of the names of counters that count trouble. Drivers have no common list.
const TROUBLE: [&str; 20] = [
    "err",
    "drop",
    "discard",
    "timeout",
    "retrans",
    "retry",
    "retries",
    "nak",
    "rnr",
    "out_of_",
    "oos",
    "duplicate",
    "dup_req",
    "downed",
    "unresponsive",
    "impaired",
    "cnp",
    "ecn_marked",
    "exceeded",
    "slow_restart",
];

/// A reading of a port's counters, by the kernel's names. They count the traffic of every process.
///
/// It has InfiniBand's standard `counters` and the driver's own `hw_counters`. The kernel refreshes
/// the latter at most every 10 ms.
///
/// ```
/// # use verbs_doctest::*;
/// # let Pair { ctx, pd, mut worker, a, .. } = pair();
/// # let inbox = pd.alloc_region(4096, Access::REMOTE_WRITE)?;
/// let before = ctx.port_counters(1)?;
/// worker.post(a, Op::write(pd.alloc_buf(4096)?, inbox.remote()), 0)?;
/// worker.wait(Duration::from_secs(5))?;
///
/// let rise = ctx.port_counters(1)?.since(&before);
/// assert!(rise.bytes_sent() >= Some(4096));
/// for (name, count) in rise.errors() {
///     println!("{name} rose by {count}");
/// }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortCounters {
    values: BTreeMap<String, u64>,
    unreadable: Vec<String>,
}

impl Context {
    /// Reads the counters of `port`. A driver may have none.
    ///
    /// # Errors
    /// `InvalidInput` if the device has no such port, and the kind of the errno if sysfs cannot be
    /// listed. A single counter that cannot be read is only [`unreadable`](PortCounters::unreadable).
    #[doc(alias = "hw_counters")]
    pub fn port_counters(&self, port: u8) -> Result<PortCounters> {
        self.require_port(port)?;
        let device = self.device();
        let root = device.current_sysfs_path().unwrap_or_else(|| device.sysfs.clone());
        let (directory, mut counters) =
            (root.join(format!("ports/{port}")), PortCounters::default());
        let failed = |error: io::Error| {
            let error = Error::from_io("open", &error).with_device(self.name());
            error.because(format_args!("reading the counters in {}", directory.display()))
        };
        for group in ["counters", "hw_counters"] {
            let entries = match fs::read_dir(directory.join(group)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && directory.exists() => {
                    continue;
                }
                entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>),
            };
            for entry in entries.map_err(failed)? {
                let name = entry.file_name().to_string_lossy().into_owned();
                match fs::read_to_string(entry.path()).map_err(failed) {
                    Err(error) if error.kind() == ErrorKind::DescriptorLimit => return Err(error),
                    text => counters.add(name, &text.unwrap_or_default()),
                }
            }
        }
        counters.unreadable.sort();
        Ok(counters)
    }
}

impl PortCounters {
    /// The counter called `name`, in the kernel's unit. `port_xmit_data` and `port_rcv_data` count
    /// words of four bytes.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.values.get(name).copied()
    }

    /// Every counter, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.values.iter().map(|(name, &value)| (name.as_str(), value))
    }

    /// The counters above zero whose names speak of errors, drops, retries or congestion.
    pub fn errors(&self) -> impl Iterator<Item = (&str, u64)> {
        let is_trouble = |name: &str| {
            // rxe's `ack_deferred` has "err" in it, and counts ordinary acknowledgements.
            let name = name.to_lowercase().replace("deferred", "");
            TROUBLE.iter().any(|part| name.contains(part))
        };
        self.iter().filter(move |&(name, value)| value > 0 && is_trouble(name))
    }

    /// The counters that are listed and have no value, as on some virtual functions.
    pub fn unreadable(&self) -> impl Iterator<Item = &str> {
        self.unreadable.iter().map(String::as_str)
    }

    /// The bytes that the port has sent, if it counts them.
    pub fn bytes_sent(&self) -> Option<u64> {
        self.bytes("port_xmit_data", "tx_bytes")
    }

    /// The bytes that the port has received, if it counts them.
    pub fn bytes_received(&self) -> Option<u64> {
        self.bytes("port_rcv_data", "rx_bytes")
    }

    /// How far each counter of both readings has risen. One that is lower now has been reset or has
    /// wrapped, and is taken to have started from zero.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let rise = |(name, now): (&str, u64)| {
            Some((name.to_owned(), now.checked_sub(earlier.get(name)?).unwrap_or(now)))
        };
        Self { values: self.iter().filter_map(rise).collect(), unreadable: self.unreadable.clone() }
    }

    fn bytes(&self, in_words: &str, in_bytes: &str) -> Option<u64> {
        self.get(in_words).map(|words| words.saturating_mul(4)).or_else(|| self.get(in_bytes))
    }

    fn add(&mut self, name: String, text: &str) {
        match text.trim().parse() {
            // This is a setting: how long the kernel keeps a reading.
            _ if name == "lifespan" => {}
            Ok(value) => drop(self.values.insert(name, value)),
            Err(_) => self.unreadable.push(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(files: &[(&str, &str)]) -> PortCounters {
        let mut counters = PortCounters::default();
        files.iter().for_each(|&(name, text)| counters.add(name.into(), text));
        counters
    }

    #[test]
    fn data_is_in_words_and_what_is_no_number_is_set_apart() {
        let counters = reading(&[
            ("port_xmit_data", "10\n"),
            ("rx_bytes", "7\n"),
            ("symbol_error", "N/A (no PMA)\n"),
            ("lifespan", "10\n"),
        ]);
        assert_eq!((counters.bytes_sent(), counters.bytes_received()), (Some(40), Some(7)));
        assert_eq!(counters.iter().count(), 2);
        assert!(counters.unreadable().eq(["symbol_error"]));
    }

    #[test]
    fn the_errors_that_rose_are_found_across_a_reset() {
        let names =
            ["out_of_buffer", "packet_seq_err", "ip4InDiscards", "ack_deferred", "link_downed"];
        let at = |values: [&str; 5]| reading(&names.into_iter().zip(values).collect::<Vec<_>>());
        let rise = at(["9", "2", "1", "50", "3"]).since(&at(["4", "100", "0", "0", "3"]));
        let expected = [("ip4InDiscards", 1), ("out_of_buffer", 5), ("packet_seq_err", 2)];
        assert!(rise.errors().eq(expected));
    }
}
