//! The kernel's connection manager, under librdmacm: RC connections in the TCP port space.
//!
//! The library moves the QPs itself, by attributes that it asks for, so this never touches one. Each
//! bound id listens on an abstract Unix socket that is named after its address, and each connection
//! is a stream between two ids. That gives port conflicts, refusals and a peer's death for nothing.

mod address;
mod binding;
mod channel;
mod commands;
mod handshake;
mod path;
mod thread;
mod wire;

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use commands::is_command_name;

use crate::Fabric;
use crate::abi::cm::*;
use crate::nic::Shared;
use crate::sys::{Map, Reply};
use address::{Local, Nic};
use channel::Channel;
use thread::Watcher;
use wire::{Door, Link, Message};

/// How far an id has come. The later stages are InfiniBand's states of a connection.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// A peer has come to the door of this id, and its request has not been read.
    Arriving(u32),
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    TimeWait,
    Ended,
    /// Its device has been removed.
    Removed,
}

/// What `rdma_set_option` sets.
#[derive(Clone, Copy, Default)]
struct Options {
    type_of_service: u8,
    reuses_address: bool,
    only_its_family: bool,
    ack_timeout: Option<u8>,
}

/// An `rdma_cm_id`.
#[derive(Default)]
struct Id {
    channel: RawFd,
    /// How the library names the id in events. That of a request has none until it is accepted.
    uid: u64,
    events_reported: u32,
    stage: Stage,
    options: Options,
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
    /// The port that it is bound to. A wildcard has none.
    local: Option<Local>,
    doors: Vec<Door>,
    link: Option<Link>,
    /// When the wait for an answer ends, or the time-wait.
    deadline: Option<Instant>,
    /// This end of the connection, and the other, as far as they are known.
    ours: Message,
    theirs: Message,
}

#[derive(Default)]
pub(crate) struct Manager {
    /// Oldest first.
    nics: Vec<Arc<Nic>>,
    channels: HashMap<RawFd, Channel>,
    ids: Map<Id>,
    last_id: u32,
    deadlines: BTreeSet<(Instant, u32)>,
    /// Present from the first channel on.
    watcher: Option<Watcher>,
}

impl Manager {
    pub fn add_nic(&mut self, device: &Arc<Shared>, fabric: &Fabric, timeout: Duration) {
        self.nics.push(Arc::new(Nic::new(device, fabric, timeout)));
    }

    pub fn has_nics(&self) -> bool {
        !self.nics.is_empty()
    }

    /// The ids that are bound to the device, oldest first, each with its port.
    fn ids_on(&self, device: &Arc<Shared>) -> Vec<(u32, u8)> {
        let locals = self.ids.iter().filter_map(|(&number, id)| Some((number, id.local.as_ref()?)));
        let on_it = locals.filter(|(_, local)| Arc::ptr_eq(&local.nic.device, device));
        let mut found: Vec<_> = on_it.map(|(number, local)| (number, local.port)).collect();
        found.sort_unstable();
        found
    }

    pub fn count_ids(&self, device: &Arc<Shared>) -> usize {
        self.ids_on(device).len()
    }

    pub fn announce_address_change(&mut self, device: &Arc<Shared>, port: u8) {
        for (number, _) in self.ids_on(device).into_iter().filter(|(_, on)| *on == port) {
            self.report(number, RDMA_CM_EVENT_ADDR_CHANGE, 0);
        }
    }

    /// Ends the ids of a device that is being removed. Their peers see them destroyed.
    pub fn remove_nic(&mut self, device: &Arc<Shared>) {
        self.nics.retain(|nic| !Arc::ptr_eq(&nic.device, device));
        for (number, _) in self.ids_on(device) {
            self.report(number, RDMA_CM_EVENT_DEVICE_REMOVAL, 0);
            if let Some(id) = self.ids.get_mut(&number) {
                id.hang_up(Stage::Removed);
                (id.local, id.doors) = (None, Vec::new());
            }
        }
        self.drop_requests_of_removed_ids();
    }

    fn add_id(&mut self, id: Id) -> u32 {
        self.last_id += 1;
        self.ids.insert(self.last_id, id);
        self.last_id
    }

    fn id(&mut self, number: u32) -> Reply<&mut Id> {
        self.ids.get_mut(&number).ok_or(libc::ENOENT)
    }

    /// Destroys an id, and the requests to it that the program has not read.
    fn destroy(&mut self, number: u32) {
        let Some(mut id) = self.ids.remove(&number) else { return };
        id.hang_up(Stage::Ended);
        for event in self.withdraw_events(id.channel, number) {
            if event.id != number {
                self.destroy(event.id);
            }
        }
    }
}
