//! The handle of a simulated device.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::thread::JoinHandle;

use super::outages;
use crate::fabric::PORTS_PER_NODE;
use crate::interpose::{self, Entry};
use crate::nic::faults::CommandFault;
use crate::nic::port::{Layer, Port};
use crate::nic::qp::State;
use crate::nic::{Core, Nic, Shared, events};
use crate::{Builder, Error, Fabric, FailedCommand, Gid, LiveObject, Model, Status, Trace};

/// A simulated NIC, which libibverbs lists under [`name`](Self::name). Dropping it unplugs it.
///
/// Each device has its own objects, faults and thread, so tests that make one each can run in
/// parallel. Methods that take a port count from 1, and panic if there is no such port.
#[must_use = "dropping a device unplugs it"]
pub struct Device {
    shared: Arc<Shared>,
    entry: Entry,
    model: Model,
    fabric: Fabric,
    thread: Option<JoinHandle<()>>,
}

impl Device {
    /// Plugs in a device with the default options.
    ///
    /// # Errors
    /// Those of [`Builder::build`].
    pub fn new(model: Model) -> Result<Self, Error> {
        Self::builder(model).build()
    }

    /// Starts to describe a device.
    pub fn builder(model: Model) -> Builder {
        Builder::new(model)
    }

    pub(crate) fn plug_in(options: &Builder) -> Result<Self, Error> {
        let fabric = options.fabric.clone().unwrap_or_else(Fabric::private);
        let shared = Shared::new(Nic::new(options, fabric.name())?)
            .map_err(Error::system("create a socket"))?;
        let entry = interpose::publish(&shared, options)?;
        let mut device = Self { shared, entry, model: options.model, fabric, thread: None };
        // The program itself loads hbl's provider, perhaps later.
        if options.model != Model::Hbl && interpose::is_left_out(device.name()) {
            return Err(Error::Library(format!("it has no provider for {}", options.model)));
        }
        if device.with(|core| core.spec.has_cm) {
            interpose::manager().add_nic(&device.shared, &device.fabric, options.cm_timeout);
        }
        if !options.stepped {
            let entry = device.entry.clone();
            let thread = device.shared.spawn(move |shared| outages::strike(shared, &entry));
            device.thread = Some(thread.map_err(Error::system("start a thread"))?);
        }
        Ok(device)
    }

    fn with<T>(&self, action: impl FnOnce(&mut Core) -> T) -> T {
        action(&mut self.shared.lock().core)
    }

    /// The name to open, such as `mlx5_3`. No other device of the process ever has it.
    pub fn name(&self) -> &str {
        &self.entry.place.name
    }

    /// The kind of NIC.
    pub fn model(&self) -> Model {
        self.model
    }

    /// The fabric that the device has joined.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// The objects that have not been destroyed, oldest first. Closing a context destroys all of
    /// its objects, so look for leaks before that too.
    pub fn live_objects(&self) -> Vec<LiveObject> {
        self.with(|core| core.objects.list())
    }
}

/// Stepping.
impl Device {
    /// Does all the work that needs neither the program nor another device, on this thread, and
    /// says whether there was any. On a [stepped](Builder::stepped) device, a request that waits
    /// for a timeout or an RNR timer is tried again once in each step.
    pub fn step(&self) -> bool {
        let worked = self.shared.lock().step();
        outages::strike(&self.shared, &self.entry);
        worked
    }

    /// Stops the device's thread between two pieces of work. Commands and [`step`](Self::step)
    /// still work, and peers wait without timing out.
    pub fn pause(&self) {
        self.with(|core| core.faults.paused = true);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.with(|core| core.faults.paused = false);
        self.shared.wake();
    }

    /// Starts to record the doorbells and WQEs of an mlx5 or EFA device. A register holds only its
    /// latest write, so use a stepped device, and step after each doorbell. EFA can also
    /// [trap](Builder::trap_doorbells) them.
    pub fn start_trace(&self) {
        self.with(|core| core.trace = Some(Vec::new()));
    }

    /// What has been recorded since the last call. Recording goes on.
    pub fn take_trace(&self) -> Vec<Trace> {
        self.with(|core| core.trace.as_mut().map(std::mem::take).unwrap_or_default())
    }
}

/// Faults.
impl Device {
    /// How many commands the device has received, failed ones included.
    pub fn commands(&self) -> u64 {
        self.with(|core| core.faults.commands)
    }

    /// Makes the `n`-th command from now (1 is the next) fail with `errno`, and do nothing.
    ///
    /// The libraries get over some failures, so ask [`failed_command`](Self::failed_command)
    /// whether this one struck. A sweep over `n` is done when it no longer does. A device keeps one
    /// such fault, so this replaces any that has not struck.
    ///
    /// # Panics
    /// If `n` or `errno` is not positive.
    pub fn fail_command(&self, n: u64, errno: i32) {
        self.arm_command_fault(CommandFault { remaining: n, name: None, errno });
    }

    /// As [`fail_command`](Self::fail_command), for the next command with this
    /// [name](FailedCommand::name), or this [name of its own](FailedCommand::own_name).
    ///
    /// # Panics
    /// If no command has the name, or `errno` is not positive.
    pub fn fail_next(&self, name: &str, errno: i32) {
        let is_known = crate::uverbs::is_command_name(name, &*self.shared.lock().driver)
            || crate::cm::is_command_name(name);
        assert!(is_known, "no command is called `{name}`");
        self.arm_command_fault(CommandFault { remaining: 1, name: Some(name.into()), errno });
    }

    fn arm_command_fault(&self, fault: CommandFault) {
        assert!(fault.remaining > 0, "commands count from 1");
        assert!(fault.errno > 0, "an errno is positive");
        self.with(|core| (core.faults.command, core.faults.failed_command) = (Some(fault), None));
    }

    /// The command that the latest [`fail_command`](Self::fail_command) or
    /// [`fail_next`](Self::fail_next) struck, if it has.
    pub fn failed_command(&self) -> Option<FailedCommand> {
        self.with(|core| core.faults.failed_command)
    }

    /// Makes the `n`-th send-queue request that the device fetches from now (1 is the next) fail
    /// with `status`. It moves no data, and its QP reacts as to a real failure.
    ///
    /// # Panics
    /// If `n` is 0.
    pub fn fail_request(&self, n: u64, status: Status) {
        assert!(n > 0, "requests count from 1");
        self.with(|core| core.faults.request = Some((n, status)));
    }

    /// Calls off the command, request and connect faults that have not struck yet.
    pub fn cancel_failures(&self) {
        self.with(|core| {
            (core.faults.command, core.faults.request, core.faults.lose_connect) =
                (None, None, false)
        });
    }

    /// Keeps completions back while data goes on moving: flushes too, and the asynchronous events
    /// of QPs and SRQs. The completions of a QP that is destroyed or reset meanwhile are lost.
    pub fn hold_completions(&self) {
        self.with(|core| core.faults.hold_completions = true);
    }

    /// Delivers the completions that were held, in order, and holds no more.
    pub fn release_completions(&self) {
        self.with(|core| {
            core.faults.hold_completions = false;
            core.publish();
        });
    }

    /// Drops all requests between this device and `peer`, in both directions.
    pub fn lose_peer(&self, peer: &Device) {
        let node = peer.with(|core| core.wires.node);
        self.with(|core| core.faults.lost_nodes.push(node));
    }

    /// Drops all requests from and to this device's QP with the number.
    pub fn lose_qp(&self, number: u32) {
        self.with(|core| core.faults.lost_qps.push(number));
    }

    /// Drops all requests from and to this device, even between its own QPs. No event says so.
    pub fn lose_all_peers(&self) {
        self.with(|core| core.faults.isolated = true);
    }

    /// Undoes every `lose_` call.
    pub fn restore_peers(&self) {
        self.with(|core| {
            core.faults.isolated = false;
            core.faults.lost_nodes.clear();
            core.faults.lost_qps.clear();
        });
    }

    /// Whether requests that this device sends from or to a link-local GID arrive, as they do at
    /// first. In a routed network they do not.
    pub fn set_link_local_reachable(&self, reachable: bool) {
        self.with(|core| core.faults.link_local_unreachable = !reachable);
    }

    /// Moves a QP to the error state with `IBV_EVENT_QP_FATAL`, and says whether it exists.
    pub fn fail_qp(&self, number: u32) -> bool {
        self.with(|core| {
            let found = core.with_qp(number, |core, qp| {
                if qp.attr.state != State::Error {
                    core.raise(qp.handle, events::QP_FATAL);
                    core.fail(qp);
                }
            });
            core.publish();
            found.is_some()
        })
    }

    /// Takes a port down or up, with `IBV_EVENT_PORT_ERR` or `IBV_EVENT_PORT_ACTIVE`. A port that
    /// is down carries no requests, not even between its own QPs.
    pub fn set_port_up(&self, port: u8, up: bool) {
        outages::set_port_up(&self.shared, &self.entry, port, up);
    }

    /// An entry of a port's GID table.
    pub fn gid(&self, port: u8, index: usize) -> Option<Gid> {
        self.with(|core| port_of(core, port).gid(index))
    }

    /// Sets or empties an entry of a port's GID table, with `IBV_EVENT_GID_CHANGE`. Traffic that
    /// used the old entry stops arriving.
    ///
    /// # Panics
    /// If the index is beyond the table.
    pub fn set_gid(&self, port: u8, index: usize, gid: Option<Gid>) {
        self.with(|core| port_of(core, port).gids[index] = gid);
        self.entry.show(port, |tree, place, now| tree.write_gid(place, port, now, index));
        self.with(|core| core.broadcast(events::GID_CHANGE, port));
    }

    /// Sets an entry of a port's [P_Key table](Builder::pkeys), with `IBV_EVENT_PKEY_CHANGE`. QPs
    /// name a slot, so they are in the new partition at once. 0 empties the slot.
    ///
    /// # Panics
    /// If the index is beyond the table.
    pub fn set_pkey(&self, port: u8, index: usize, pkey: u16) {
        self.with(|core| port_of(core, port).pkeys[index] = pkey);
        self.entry.show(port, |tree, place, now| tree.write_pkey(place, port, now, index));
        self.with(|core| core.broadcast(events::PKEY_CHANGE, port));
    }

    /// Gives an InfiniBand port another LID, with `IBV_EVENT_LID_CHANGE`. Traffic to the old one stops
    /// arriving. The port keeps its GIDs, and gets other [IP addresses](Self::ip_addresses).
    ///
    /// # Panics
    /// If the port is not on InfiniBand, or the device has four ports and so no LID to spare.
    pub fn change_lid(&self, port: u8) {
        self.with(|core| {
            assert!(port_of(core, port).layer == Layer::InfiniBand, "only InfiniBand has LIDs");
            let mut own = (0..PORTS_PER_NODE).map(|i| core.wires.node * PORTS_PER_NODE + i);
            let spare = own.find(|&lid| core.ports.iter().all(|port| port.address != lid));
            port_of(core, port).address = spare.expect("the device has no LID to spare");
        });
        self.entry.show(port, |tree, place, now| tree.write_lid(place, port, now));
        self.with(|core| core.broadcast(events::LID_CHANGE, port));
    }

    /// Unplugs the device. It leaves the list, contexts get `IBV_EVENT_DEVICE_FATAL`, nothing more
    /// completes or touches memory, and every command fails with `EIO`, destroys included. The
    /// connection manager's ids on it get `RDMA_CM_EVENT_DEVICE_REMOVAL`, and can only be destroyed.
    pub fn remove(&self) {
        outages::remove(&self.shared, &self.entry);
    }
}

/// The connection manager, which serves mlx5 devices.
impl Device {
    /// The addresses that lead to a port, IPv4 first. At first they are one of 198.18.0.0/16 and a
    /// link-local one. On RoCE they are the port's RoCE v2 GIDs, and so follow
    /// [`set_gid`](Self::set_gid). Other models than mlx5 have none.
    pub fn ip_addresses(&self, port: u8) -> Vec<IpAddr> {
        let mut addresses = self.with(|core| port_of(core, port).ip_addresses());
        addresses.retain(|_| self.model == Model::Mlx5);
        addresses
    }

    /// How many of the connection manager's ids are bound to this device and not destroyed.
    pub fn cm_ids(&self) -> usize {
        interpose::manager().count_ids(&self.shared)
    }

    /// Loses the next connection request that this device sends, and its retries. The id gets
    /// `RDMA_CM_EVENT_UNREACHABLE` after the [timeout](Builder::cm_timeout).
    pub fn lose_next_connect(&self) {
        self.with(|core| core.faults.lose_connect = true);
    }

    /// Gives each id that is bound to the port `RDMA_CM_EVENT_ADDR_CHANGE`, as a bond's failover does.
    pub fn announce_address_change(&self, port: u8) {
        self.with(|core| _ = port_of(core, port));
        interpose::manager().announce_address_change(&self.shared, port);
    }
}

pub(super) fn port_of(core: &mut Core, number: u8) -> &mut Port {
    assert!(core.port(number).is_ok(), "the device has no port {number}");
    &mut core.ports[usize::from(number) - 1]
}

impl Drop for Device {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.entry.is_ours() {
            return std::mem::forget(thread);
        }
        self.remove();
        if let Some(thread) = thread {
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("name", &self.name())
            .field("fabric", &self.fabric)
            .finish_non_exhaustive()
    }
}
