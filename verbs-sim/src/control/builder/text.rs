//! Reading a device's description from text.

use std::str::FromStr;
use std::time::Duration;

use super::Builder;
use crate::pci::hexadecimal;
use crate::{Error, Link};

impl Builder {
    fn option(self, option: &str) -> Option<Self> {
        Some(match option.split_once('=')? {
            ("link", "ib") => self.link(Link::InfiniBand),
            ("link", "roce") => self.link(Link::Roce),
            ("ports", count) => self.ports(count.parse().ok()?),
            ("mtu", bytes) => self.mtu(bytes.parse().ok()?),
            ("profile", name) => self.profile(name),
            ("seed", seed) => self.seed(seed.parse().ok()?),
            ("counter-max", value) => self.counter_max(value.parse().ok()?),
            ("max-rdma", bytes) => self.max_rdma_size(bytes.parse().ok()?),
            ("doorbells", "polled") => Self { trap_doorbells: false, ..self },
            ("doorbells", "trapped") => self.trap_doorbells(),
            ("memlock", "rlimit") => self.memlock_limit(memlock_rlimit()),
            ("memlock", bytes) => self.memlock_limit(bytes.parse().ok()?),
            ("late-flush", micros) => self.late_flush(Duration::from_micros(micros.parse().ok()?)),
            ("small-receives", "checked") => Self { unchecked_small_receives: false, ..self },
            ("small-receives", "unchecked") => self.unchecked_small_receives(),
            ("checks", "usual") => Self { strict: false, ..self },
            ("checks", "strict") => self.strict(),
            ("port-down-after", count) => self.port_down_after(count.parse().ok()?),
            ("remove-after", count) => self.remove_after(count.parse().ok()?),
            ("pci", path) => self.pci(path),
            ("numa", node) => self.numa_node(node.parse().ok()?),
            ("pkeys", list) => {
                self.pkeys(&list.split('+').map(hexadecimal).collect::<Option<Vec<_>>>()?)
            }
            ("cm-timeout", millis) => self.cm_timeout(Duration::from_millis(millis.parse().ok()?)),
            ("interface", name) => self.interface(name),
            ("odp", "on") => self.odp(true),
            ("odp", "off") => self.odp(false),
            ("devx", "on") => self.devx(true),
            ("devx", "off") => self.devx(false),
            ("ece", options) => self.ece(hexadecimal(options)?),
            ("port-speed", mbps) => self.port_speed(mbps.parse().ok()?),
            ("lag", ports) => self.lag(ports.parse().ok()?),
            _ => return None,
        })
    }
}

fn memlock_rlimit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    limit.rlim_cur
}

impl FromStr for Builder {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut parts = text.split(':');
        let plain = Self::new(parts.next().unwrap_or_default().parse()?);
        let builder = parts.try_fold(plain, |builder, option| {
            builder.option(option).ok_or_else(|| {
                Error::Options(format!(
                    "bad device option `{option}`; the options are link=ib|roce, ports=N, mtu=BYTES, \
                     profile=NAME, seed=N, memlock=BYTES|rlimit, late-flush=MICROSECONDS, \
                     checks=usual|strict, pci=PATH (with hyphens for colons), numa=N, \
                     port-down-after=REQUESTS, remove-after=REQUESTS, \
                     pkeys=HEX+HEX, interface=NAME, cm-timeout=MILLISECONDS, \
                     devx=on|off, odp=on|off, lag=PORTS, ece=HEX, port-speed=MBPS, \
                     small-receives=checked|unchecked, doorbells=polled|trapped, \
                     counter-max=N and max-rdma=BYTES"
                ))
            })
        })?;
        builder.check().map(|()| builder)
    }
}
