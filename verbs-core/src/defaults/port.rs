//! Choosing the port, and its partition.

use super::Chosen;
use super::environment::{self, DEVICE, Inherited, PKEY};
use super::gid::{GidTable, Wanted};
use super::namespace::Standing;
use crate::device::{Context, LinkLayer, PORT_REMEDY, PkeyEntry, PortAttr, PortState};
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::qp::{QpSpec, Settings, Transport};

/// How well a port can carry this process's traffic now. The better compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fitness {
    Ready,
    /// It has only a link-local address, or only a limited membership.
    Restricted,
    /// All its addresses are another network namespace's.
    Foreign,
    /// It lacks the GID or the P_Key that is wanted, or their interface is down.
    Unfit,
    Inactive,
}

impl Fitness {
    /// Why the first `what` of this fitness was chosen, when there was no better.
    pub(super) fn reason(self, what: &str) -> String {
        let first = format!("it is the first {what}");
        match self {
            Self::Ready => format!("{first} that is active, with an address and a P_Key to use"),
            Self::Restricted => format!(
                "{first} that is active with a link-local address or a limited membership, \
                 and none has more"
            ),
            Self::Foreign => format!(
                "{first} that is active and has an address, though not in this network namespace"
            ),
            Self::Unfit => format!("{first} that is active, and none has a GID and a P_Key to use"),
            Self::Inactive => format!("{first} that opens, and none is active"),
        }
    }

    fn of(context: &Context, port: &PortAttr, settings: &Settings) -> Self {
        let inherited = settings.inherited.on(context, port);
        let judged = match port.link_layer {
            _ if port.state != PortState::ACTIVE => Ok(Self::Inactive),
            LinkLayer::INFINIBAND if settings.pkey_index.is_none() => {
                Self::of_partition(context, port, settings.pkey, &inherited)
            }
            _ if context.is_roce(port) && settings.gid_index.is_none() => {
                Self::of_addresses(context, port, Wanted::new(settings.gid.as_ref(), &inherited))
            }
            _ => Ok(Self::Ready),
        };
        judged.unwrap_or(Self::Unfit)
    }

    fn of_partition(
        context: &Context,
        port: &PortAttr,
        own: Option<u16>,
        inherited: &Inherited,
    ) -> Result<Self> {
        let is_full = choose_pkey(context, port, own, inherited)?.value.is_full_member();
        Ok(if is_full { Self::Ready } else { Self::Restricted })
    }

    fn of_addresses(context: &Context, port: &PortAttr, wanted: Wanted<'_>) -> Result<Self> {
        let table = GidTable::read(context, port)?;
        let entry = table.require(wanted)?;
        let is_enough = wanted.has_selector() || !entry.gid.is_link_local();
        Ok(match table.standing(&entry) {
            Standing::Usable if is_enough => Self::Ready,
            Standing::Usable => Self::Restricted,
            Standing::Foreign => Self::Foreign,
            Standing::Down => Self::Unfit,
        })
    }

    /// That of the device's default port.
    pub(super) fn of_device(context: &Context) -> Self {
        let settings = unchosen();
        let port = choose_port(context, &settings);
        port.map_or(Self::Inactive, |port| Self::of(context, &port.value, &settings))
    }
}

/// The settings of a spec that chooses nothing. A bad variable is left out: it is an error only for
/// a queue pair that needs it.
pub(super) fn unchosen() -> Settings {
    let (gid_subnet, pkey) = (environment::gid_subnet(), environment::pkey());
    let (gid_subnet, pkey) = (gid_subnet.unwrap_or_default(), pkey.unwrap_or_default());
    let inherited = Inherited { gid_subnet, pkey, ..Inherited::default() };
    Settings { inherited, ..QpSpec::new(Transport::Rc).0 }
}

/// The operator's port, or else the first of the fittest. It is active.
pub(super) fn choose_port(context: &Context, settings: &Settings) -> Result<Chosen<PortAttr>> {
    let inactive =
        |cause| Err(context.error(ErrorKind::Unreachable, cause).with_remedy(PORT_REMEDY));
    if let Some(port) = operators_port(context)? {
        return match port.state {
            PortState::ACTIVE => Ok(Chosen::new(port, format!("{DEVICE} names it"))),
            state => inactive(format!("port {}, which {DEVICE} names, is {state}", port.port)),
        };
    }
    let ports = context.ports().map(|port| context.query_port(port)).collect::<Result<Vec<_>>>()?;
    let active: Vec<_> = ports.iter().filter(|port| port.state == PortState::ACTIVE).collect();
    if let [only] = active[..] {
        return Ok(Chosen::new(only.clone(), "it is the only active port"));
    }
    let judged = active.into_iter().map(|port| (Fitness::of(context, port, settings), port));
    if let Some((fitness, port)) = judged.min_by_key(|&(fitness, _)| fitness) {
        return Ok(Chosen::new(port.clone(), fitness.reason("port")));
    }
    let states = ports.iter().map(|port| format!("port {} is {}", port.port, port.state));
    inactive(format!("no port is active ({})", states.collect::<Vec<_>>().join(", ")))
}

pub(super) fn operators_port(context: &Context) -> Result<Option<PortAttr>> {
    let port = environment::port_of(context.name())?.map(|port| context.query_port(port));
    port.transpose().map_err(|error| error.because(format_args!("{DEVICE} names that port")))
}

/// Finds the port of a new queue pair, and gives `settings` what it takes from the environment there.
///
/// A queue pair can be created while no port is up; connecting it is what fails.
pub(crate) fn settle(context: &Context, settings: &mut Settings) -> Result<PortAttr> {
    settings.inherited =
        Inherited::read(settings).map_err(|error| error.with_device(context.name()))?;
    let port = match settings.port {
        Some(port) => context.query_port(port)?,
        None => match choose_port(context, settings) {
            Err(error) if error.kind() == ErrorKind::Unreachable => {
                operators_port(context)?.map_or_else(|| context.query_port(1), Ok)?
            }
            chosen => chosen?.value,
        },
    };
    settings.inherited = settings.inherited.on(context, &port);
    Ok(port)
}

/// The program's partition, or else the operator's, or else the first that reaches every member.
pub(crate) fn choose_pkey(
    context: &Context,
    port: &PortAttr,
    own: Option<u16>,
    inherited: &Inherited,
) -> Result<Chosen<PkeyEntry>> {
    if let Some(pkey) = own {
        return Ok(Chosen::new(context.find_pkey_of(port, pkey)?, "the program names it"));
    }
    if let Some(pkey) = inherited.pkey {
        let entry = context.find_pkey_of(port, pkey);
        let entry = entry.map_err(|error| error.because(format_args!("{PKEY} asks for it")))?;
        return Ok(Chosen::new(entry, format!("{PKEY} names its partition")));
    }
    match context.best_pkey(port, |_| true)? {
        Some(entry) if entry.is_full_member() => {
            Ok(Chosen::new(entry, "it is the first full membership"))
        }
        Some(entry) => Ok(Chosen::new(entry, "it is the first, and no membership is a full one")),
        None => {
            Err(context.error(ErrorKind::Unreachable, format!("port {} has no P_Key", port.port)))
        }
    }
}
