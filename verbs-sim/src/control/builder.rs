//! Describing a device, in code or in text.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::fabric::PORTS_PER_NODE;
use crate::pci::{self, hexadecimal};
use crate::sys::nonce;
use crate::{Device, Error};

/// A kind of NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Model {
    /// NVIDIA ConnectX, under libmlx5. Its profiles are `connectx-7` (the default); `connectx-8`,
    /// whose lanes are twice as fast; `connectx-4`,
    /// which neither pads nor compresses 128-byte CQEs; `connect-ib`, which compresses none; and
    /// `no-blueflame`, a ConnectX-7 in a machine without write combining.
    Mlx5,
    /// AWS EFA, under libefa. Its profiles are `newest` (the default), and for ever older devices
    /// `no-counters`, `no-write` and `no-rdma`.
    Efa,
    /// Intel Gaudi's control path, under Habana's public libhbl. Its profiles are `gaudi2` (the
    /// default), and `minimal`, without mappable registers or congestion control.
    Hbl,
}

const MODELS: &[(Model, &str)] = &[(Model::Mlx5, "mlx5"), (Model::Efa, "efa"), (Model::Hbl, "hbl")];

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(MODELS.iter().find(|(model, _)| model == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for Model {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        MODELS.iter().find(|(_, name)| *name == text).map(|(model, _)| *model).ok_or_else(|| {
            let names = MODELS.iter().map(|(_, name)| *name).collect::<Vec<_>>().join(", ");
            Error::Options(format!("there is no simulated device `{text}`; there are: {names}"))
        })
    }
}

/// Linux sends a message of the connection manager 16 times, 4.3 s apart.
const CM_TIMEOUT: Duration = Duration::from_nanos(16 * (4096 << 20));

/// The link layer of an mlx5 device's ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// LIDs, and one GID.
    #[default]
    InfiniBand,
    /// Ethernet, with four GIDs: link-local v1 and v2, then IPv4 v1 and v2.
    Roce,
}

/// A network. Devices of one user that join the same fabric reach each other, from any process.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fabric(String);

impl Fabric {
    /// The environment variable that [`from_env`](Self::from_env) reads.
    pub const ENV: &str = "VERBS_SIM_FABRIC";

    /// A fabric that nobody has joined.
    pub fn private() -> Self {
        Self(format!("private-{:016x}", nonce()))
    }

    /// The fabric of this name, which has 1 to 64 bytes.
    ///
    /// # Errors
    /// [`Error::Options`] for a name of another length.
    pub fn named(name: &str) -> Result<Self, Error> {
        if !(1..=64).contains(&name.len()) {
            return Err(Error::Options(format!(
                "the fabric name `{name}` must have 1 to 64 bytes"
            )));
        }
        Ok(Self(name.into()))
    }

    /// The fabric that `VERBS_SIM_FABRIC` names, or else the one called `default`.
    ///
    /// # Errors
    /// Those of [`named`](Self::named).
    pub fn from_env() -> Result<Self, Error> {
        Self::named(&std::env::var_os(Self::ENV).unwrap_or("default".into()).to_string_lossy())
    }

    /// The name, to hand to another process.
    pub fn name(&self) -> &str {
        &self.0
    }
}

/// The description of a device.
///
/// As text it is a model followed by options: `mlx5:link=roce:ports=2:mtu=1024`. The options are
/// `link` (`ib` or `roce`), `ports`, `mtu`, `profile`, `seed`, `memlock` (bytes, or `rlimit`),
/// `late-flush` (microseconds), `checks` (`usual` or `strict`), `pci`, `numa`, `port-down-after` and
/// `remove-after` (requests); for mlx5 `small-receives` (`checked` or `unchecked`), `pkeys` (as in
/// `7fff+ffff`), `interface`, `devx` and `odp` (`on` or `off`), `lag` (ports), `ece` (in hex),
/// `port-speed` (Mb/s) and
/// `cm-timeout` (milliseconds); and for EFA `counter-max`, `max-rdma` (bytes) and `doorbells`
/// (`polled` or `trapped`).
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) model: Model,
    pub(crate) link: Link,
    pub(crate) ports: u8,
    pub(crate) mtu: u32,
    pub(crate) profile: Option<String>,
    pub(crate) seed: u64,
    /// Whether the seed was given, and so decides the memory keys.
    pub(crate) seeded: bool,
    pub(crate) strict: bool,
    pub(crate) cm_timeout: Duration,
    pci: Option<String>,
    pub(crate) numa_node: u32,
    pub(crate) pkeys: Option<Vec<u16>>,
    pub(crate) interface: Option<String>,
    pub(crate) devx: bool,
    pub(crate) odp: bool,
    pub(crate) lag_ports: Option<u8>,
    pub(crate) ece: u32,
    pub(crate) port_speed: Option<u64>,
    pub(crate) stepped: bool,
    pub(crate) memlock_limit: Option<u64>,
    pub(crate) late_flush: Duration,
    pub(crate) unchecked_small_receives: bool,
    pub(crate) counter_max: Option<u64>,
    pub(crate) max_rdma_size: Option<u32>,
    pub(crate) trap_doorbells: bool,
    pub(crate) port_down_after: Option<u64>,
    pub(crate) remove_after: Option<u64>,
    pub(crate) fabric: Option<Fabric>,
}

impl Builder {
    pub(crate) fn new(model: Model) -> Self {
        Self {
            model,
            link: Link::default(),
            ports: 1,
            mtu: 4096,
            profile: None,
            seed: 0,
            seeded: false,
            strict: false,
            cm_timeout: CM_TIMEOUT,
            pci: None,
            numa_node: 0,
            pkeys: None,
            interface: None,
            devx: false,
            odp: false,
            lag_ports: None,
            ece: 0,
            port_speed: None,
            stepped: false,
            memlock_limit: None,
            late_flush: Duration::ZERO,
            unchecked_small_receives: false,
            counter_max: None,
            max_rdma_size: None,
            trap_doorbells: false,
            port_down_after: None,
            remove_after: None,
            fabric: None,
        }
    }

    /// The link layer of an mlx5 device. The default is InfiniBand.
    pub fn link(self, link: Link) -> Self {
        Self { link, ..self }
    }

    /// The number of an mlx5 device's ports, from 1 (the default) to 4. EFA has 1, and hbl 24.
    pub fn ports(self, ports: u8) -> Self {
        Self { ports, ..self }
    }

    /// The ports' active MTU in bytes: a power of two from 256 to 4096 (the default).
    pub fn mtu(self, mtu: u32) -> Self {
        Self { mtu, ..self }
    }

    /// A generation of the device. Each [`Model`] lists its own.
    pub fn profile(self, profile: &str) -> Self {
        Self { profile: Some(profile.into()), ..self }
    }

    /// Decides the memory keys, and the order in which unordered requests complete. Without a seed no
    /// two devices of a fabric issue the same keys, so give each device a seed of its own.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, seeded: true, ..self }
    }

    /// Adds the checks that hardware probably makes, and that programs may not have met. mlx5 counts
    /// its rings against the [locked-memory limit](Self::memlock_limit). EFA fails a read or write
    /// of no bytes unless it has one SGE with a valid lkey, and a valid remote address.
    pub fn strict(self) -> Self {
        Self { strict: true, ..self }
    }

    /// The device's place in the PCI hierarchy: the addresses of its bridges from the root port
    /// down, then its own, as in `0000:10:01.0/0000:11:00.0`. The domain may be left out, and among
    /// options a hyphen stands for each colon. A process has one hierarchy, so give each test that
    /// runs beside others a domain of its own. The default is a free slot of a root bus.
    pub fn pci(self, path: &str) -> Self {
        Self { pci: Some(path.into()), ..self }
    }

    /// The NUMA node that sysfs gives for the device and its new bridges. The default is 0.
    pub fn numa_node(self, node: u32) -> Self {
        Self { numa_node: node, ..self }
    }

    /// The P_Key table of each InfiniBand port, of 1 to 128 entries. Two QPs reach each other if their
    /// keys are of one partition and either has the top bit, which makes a full member. The default
    /// is `0xffff` alone.
    pub fn pkeys(self, pkeys: &[u16]) -> Self {
        Self { pkeys: Some(pkeys.into()), ..self }
    }

    /// The network interface that sysfs names for an mlx5 device and its RoCE GIDs. No traffic takes
    /// it. The default is `lo` under the preloaded library, and otherwise none.
    pub fn interface(self, name: &str) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// Whether an mlx5 device offers on-demand paging, explicit and implicit, and prefetching. By default
    /// it does not.
    pub fn odp(self, offered: bool) -> Self {
        Self { odp: offered, ..self }
    }

    /// Whether an mlx5 device offers DEVX, by which a program sends commands to the firmware. libmlx5
    /// then uses it in every context. The default is not to.
    pub fn devx(self, offered: bool) -> Self {
        Self { devx: offered, ..self }
    }

    /// Makes an mlx5 device on RoCE a bond of 2 to 4 ports, which programs see as one. Each QP gets
    /// the next of them in turn, which a program can query and change through [DEVX](Self::devx).
    pub fn lag(self, ports: u8) -> Self {
        Self { lag_ports: Some(ports), ..self }
    }

    /// The ECE options that an mlx5 device offers: a version in the top four bits, and then a bit for
    /// each feature. Of a peer's it takes the lower version and the common bits. The default is 0, for
    /// a device without ECE.
    pub fn ece(self, options: u32) -> Self {
        Self { ece: options, ..self }
    }

    /// The effective speed of an mlx5 device's ports in Mb/s, a multiple of 100. The default is a kernel
    /// that cannot tell it.
    pub fn port_speed(self, mbps: u64) -> Self {
        Self { port_speed: Some(mbps), ..self }
    }

    /// Gives the device no thread, so that it works only in [`Device::step`].
    pub fn stepped(self) -> Self {
        Self { stepped: true, ..self }
    }

    /// Counts the device's registrations against a limit, as the kernel counts them against
    /// `RLIMIT_MEMLOCK`: `ENOMEM` beyond it, and `EPERM` if it is 0. The default is no limit.
    pub fn memlock_limit(self, bytes: u64) -> Self {
        Self { memlock_limit: Some(bytes), ..self }
    }

    /// Reports each flushed request `delay` after its QP has failed, and the QP's last-WQE event as
    /// long after that, up to a minute each. So a move to ERR returns before its flush, as it may on
    /// hardware, and a QP that is destroyed meanwhile loses both. On a [stepped](Self::stepped) device
    /// any delay is one step. The default is none.
    pub fn late_flush(self, delay: Duration) -> Self {
        Self { late_flush: delay, ..self }
    }

    /// Makes an mlx5 device accept any message that it can put in a CQE, even one that is longer than
    /// its receive. No public source says whether NICs check that first.
    pub fn unchecked_small_receives(self) -> Self {
        Self { unchecked_small_receives: true, ..self }
    }

    /// Makes an EFA device see every write to a doorbell, and not only the latest. It can then hold
    /// each to the send queue's `max_batch`, and a trace has them all.
    ///
    /// Each write costs a signal: the process gets a handler for `SIGSEGV`, which it must not replace
    /// or block. This has no effect under valgrind, or on other architectures than x86-64.
    pub fn trap_doorbells(self) -> Self {
        Self { trap_doorbells: true, ..self }
    }

    /// The value after which an EFA completion counter wraps to 0. The default is 2³¹ − 1.
    pub fn counter_max(self, value: u64) -> Self {
        Self { counter_max: Some(value), ..self }
    }

    /// The longest read or write of an EFA device that has them. The default is 1 GiB.
    pub fn max_rdma_size(self, bytes: u32) -> Self {
        Self { max_rdma_size: Some(bytes), ..self }
    }

    /// How long the connection manager waits for the answer to a request, an acceptance or a disconnect
    /// of an mlx5 device, up to an hour. The default is Linux's, 69 s.
    pub fn cm_timeout(self, timeout: Duration) -> Self {
        Self { cm_timeout: timeout, ..self }
    }

    /// Takes a port down, as [`Device::set_port_up`] does, once the device has carried this many
    /// work requests. It is the port that carried the last of them, and it carries no more.
    ///
    /// A request counts once, when its last byte first leaves for another device or is accepted by
    /// this one. Each page of a transfer is a work request.
    pub fn port_down_after(self, requests: u64) -> Self {
        Self { port_down_after: Some(requests), ..self }
    }

    /// Unplugs the device, as [`Device::remove`] does, once it has carried this many work requests.
    /// They count as for [`port_down_after`](Self::port_down_after). The last that it sent reach
    /// their peer, and may never complete.
    pub fn remove_after(self, requests: u64) -> Self {
        Self { remove_after: Some(requests), ..self }
    }

    /// The fabric to join. The default is a private one.
    pub fn fabric(self, fabric: &Fabric) -> Self {
        Self { fabric: Some(fabric.clone()), ..self }
    }

    /// Plugs the device in. libibverbs lists it from now on, beside any real ones.
    ///
    /// # Errors
    /// [`Error::Options`] if the options describe no device, or its PCI address is taken.
    /// [`Error::Library`] without libibverbs or the model's provider. [`Error::System`] if a socket, a
    /// thread or a file under `TMPDIR` cannot be made.
    pub fn build(&self) -> Result<Device, Error> {
        self.check()?;
        Device::plug_in(self)
    }

    /// Empty if the device may be anywhere.
    pub(crate) fn pci_path(&self) -> Result<Vec<pci::Address>, Error> {
        self.pci.as_deref().map_or(Ok(Vec::new()), pci::parse_path)
    }

    fn check(&self) -> Result<(), Error> {
        let Self { ports, mtu, .. } = *self;
        if !(1..=PORTS_PER_NODE).contains(&ports.into()) {
            return Err(Error::Options(format!(
                "a device has 1 to {PORTS_PER_NODE} ports, not {ports}"
            )));
        }
        if !(mtu.is_power_of_two() && (256..=4096).contains(&mtu)) {
            return Err(Error::Options(format!(
                "the MTU is 256, 512, 1024, 2048 or 4096, not {mtu}"
            )));
        }
        if self.model != Model::Mlx5 && self.link != Link::default() {
            return Err(Error::Options("link is an option of mlx5 alone".into()));
        }
        if self.model != Model::Mlx5 && self.odp {
            return Err(Error::Options("odp is an option of mlx5 alone".into()));
        }
        if self.model != Model::Mlx5 && self.unchecked_small_receives {
            return Err(Error::Options("small-receives is an option of mlx5 alone".into()));
        }
        if self.model != Model::Mlx5 && self.interface.is_some() {
            return Err(Error::Options("interface is an option of mlx5 alone".into()));
        }
        if self.model != Model::Mlx5 && (self.devx || self.ece != 0 || self.port_speed.is_some()) {
            return Err(Error::Options(
                "devx, ece and port-speed are options of mlx5 alone".into(),
            ));
        }
        if let Some(mbps) = self.port_speed.filter(|mbps| !mbps.is_multiple_of(100)) {
            return Err(Error::Options(format!(
                "port-speed is a multiple of 100 Mb/s, not {mbps}"
            )));
        }
        if self.lag_ports.is_some() && (self.link, ports) != (Link::Roce, 1) {
            return Err(Error::Options("lag is an option of mlx5 with one RoCE port alone".into()));
        }
        if let Some(count) = self.lag_ports.filter(|count| !(2..=4).contains(count)) {
            return Err(Error::Options(format!("a bond has 2 to 4 ports, not {count}")));
        }
        self.interface.iter().try_for_each(|name| check_name("interface", name, 15))?;
        if self.pkeys.is_some() && (self.model, self.link) != (Model::Mlx5, Link::InfiniBand) {
            return Err(Error::Options("pkeys is an option of mlx5 on InfiniBand alone".into()));
        }
        if let Some(count) = self.pkeys.as_ref().map(Vec::len).filter(|n| !(1..=128).contains(n)) {
            return Err(Error::Options(format!("a port has 1 to 128 P_Keys, not {count}")));
        }
        self.pci_path()?;
        if self.model != Model::Mlx5 && self.cm_timeout != CM_TIMEOUT {
            return Err(Error::Options("cm-timeout is an option of mlx5 alone".into()));
        }
        if self.cm_timeout > Duration::from_secs(3600) {
            return Err(Error::Options("cm-timeout must be at most an hour".into()));
        }
        if self.late_flush > Duration::from_secs(60) {
            return Err(Error::Options("late-flush must be at most a minute".into()));
        }
        if self.model != Model::Efa && (self.counter_max.is_some() || self.max_rdma_size.is_some())
        {
            return Err(Error::Options("counter-max and max-rdma are options of efa alone".into()));
        }
        if self.model != Model::Efa && self.trap_doorbells {
            return Err(Error::Options("doorbells is an option of efa alone".into()));
        }
        if self.counter_max == Some(0) || self.max_rdma_size == Some(0) {
            return Err(Error::Options("counter-max and max-rdma must be at least 1".into()));
        }
        let outages = [self.port_down_after, self.remove_after];
        if outages.contains(&Some(0)) {
            return Err(Error::Options(
                "port-down-after and remove-after must be at least 1".into(),
            ));
        }
        if self.model == Model::Hbl && outages != [None; 2] {
            return Err(Error::Options(
                "port-down-after and remove-after count requests, and hbl carries none".into(),
            ));
        }
        match crate::devices::create(self)?.1.ports {
            Some(fixed) if ports != 1 => Err(Error::Options(format!(
                "the ports of {} cannot be chosen; it has {fixed}",
                self.model
            ))),
            _ => Ok(()),
        }
    }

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

/// Refuses a name that could not be that of a file in sysfs.
pub(super) fn check_name(what: &str, name: &str, most: usize) -> Result<(), Error> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if (1..=most).contains(&name.len()) && name.chars().all(is_plain) && !name.starts_with('.') {
        return Ok(());
    }
    Err(Error::Options(format!(
        "the {what} name {name:?} must be 1 to {most} letters, digits, `_`, `-` or inner dots"
    )))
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
