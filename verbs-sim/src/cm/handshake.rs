//! Making and ending a connection: what each command, message and timeout does at each stage.

use std::time::Duration;

use super::address::{decode, encode, port_among};
use super::path::ACK_TIMEOUT;
use super::wire::{self, Link, Message};
use super::{Id, Manager, Stage};
use crate::abi::cm::*;
use crate::nic::port::pkeys_match;
use crate::sys::{Reply, errno_of, require};

// The room for private data in each message. It arrives padded to that.
const IN_A_REQUEST: u8 = 56;
const IN_A_REPLY: u8 = 196;
const IN_A_REJECTION: u8 = 148;

// The reasons for a rejection.
const INVALID_SERVICE: u32 = 8;
const CONSUMER_DEFINED: u32 = 28;
const VENDOR_OPTION_NOT_SUPPORTED: u32 = 35;

/// The kernel holds an ended connection for as long as its packets may be under way.
const TIME_WAIT: Duration = Duration::from_nanos(4096 << ACK_TIMEOUT);

/// An offer as it goes on the wire, in a message with `room` for private data.
fn padded(mut offer: rdma_ucm_conn_param, room: u8) -> Reply<rdma_ucm_conn_param> {
    require(offer.private_data_len <= room, libc::EINVAL)?;
    offer.private_data[offer.private_data_len.into()..].fill(0);
    let (retry_count, rnr_retry_count) = (offer.retry_count.min(7), offer.rnr_retry_count.min(7));
    Ok(rdma_ucm_conn_param { private_data_len: room, retry_count, rnr_retry_count, ..offer })
}

/// The event for a peer's message. What the peer may have under way is what this side must serve.
fn event(id: u32, event: u32, message: &Message) -> rdma_ucm_event_resp {
    let offer = message.offer;
    let conn = rdma_ucm_conn_param {
        responder_resources: offer.initiator_depth,
        initiator_depth: offer.responder_resources,
        ..offer
    };
    rdma_ucm_event_resp { id, event, status: message.reason as i32, conn, ..Default::default() }
}

fn rejection(reason: u32) -> Message {
    let offer = rdma_ucm_conn_param { private_data_len: IN_A_REJECTION, ..Default::default() };
    Message { kind: wire::REJECT, reason, offer, ..Default::default() }
}

impl Id {
    /// Whether the network carries this connection's messages now.
    fn is_in_touch(&self) -> bool {
        let way = self.local.as_ref().zip(self.destination);
        way.is_none_or(|(local, peer)| local.reaches(self.theirs.address, peer.ip()))
    }

    fn send(&self, message: &Message) {
        if let Some(link) = self.link.as_ref().filter(|_| self.is_in_touch()) {
            link.send(message);
        }
    }

    /// Sends a message that says nothing but its kind.
    fn signal(&self, kind: u8) {
        self.send(&Message { kind, ..Default::default() });
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.deadline) = (stage, None);
    }

    /// Ends the stream, which tells the peer what the kernel would on destroying the id.
    pub(super) fn hang_up(&mut self, stage: Stage) {
        if let Some(link) = self.link.take().filter(|_| !self.is_in_touch()) {
            link.send(&Message { kind: wire::SILENCE, ..Default::default() });
        }
        self.enter(stage);
    }
}

/// What the program does.
impl Manager {
    fn await_answer(&mut self, number: u32, stage: Stage) -> Reply {
        let id = self.id(number)?;
        let timeout = id.local.as_ref().ok_or(libc::EINVAL)?.nic.timeout;
        id.enter(stage);
        self.wait_for(number, timeout);
        Ok(())
    }

    pub(super) fn connect(&mut self, number: u32, offer: rdma_ucm_conn_param) -> Reply {
        let id = self.id(number)?;
        require(id.stage == Stage::RouteResolved && offer.valid != 0, libc::EINVAL)?;
        let (local, to) = id.local.clone().zip(id.destination).ok_or(libc::EINVAL)?;
        id.ours = Message {
            kind: wire::REQUEST,
            source: encode(id.source),
            destination: encode(id.destination),
            offer: padded(offer, IN_A_REQUEST)?,
            ..id.ours
        };
        if local.with(|_, faults| std::mem::take(&mut faults.lose_connect)) || !id.is_in_touch() {
            return self.await_answer(number, Stage::RequestSent);
        }
        let link = Link::to(&local.nic.fabric, to).map_err(errno_of)?;
        link.iter().try_for_each(|link| self.watch(number, link))?;
        self.await_answer(number, Stage::RequestSent)?;
        let id = self.id(number)?;
        id.link = link;
        match &id.link {
            Some(link) => link.send(&id.ours),
            None => self.hear(number, &rejection(INVALID_SERVICE)),
        }
        Ok(())
    }

    pub(super) fn accept(&mut self, number: u32, uid: u64, offer: rdma_ucm_conn_param) -> Reply {
        let id = self.id(number)?;
        require(id.stage == Stage::RequestReceived, libc::EINVAL)?;
        let offer = padded(offer, IN_A_REPLY).inspect_err(|_| id.hang_up(Stage::Ended))?;
        // Only a request has a count of retries.
        let offer = rdma_ucm_conn_param { retry_count: 0, ..offer };
        (id.uid, id.ours) = (uid, Message { kind: wire::REPLY, offer, ..id.ours });
        id.send(&id.ours);
        self.await_answer(number, Stage::ReplySent)
    }

    /// The client's confirmation of an acceptance.
    pub(super) fn establish(&mut self, number: u32) -> Reply {
        let id = self.id(number)?;
        require(id.stage == Stage::ReplyReceived, libc::EINVAL)?;
        id.signal(wire::READY);
        id.enter(Stage::Established);
        Ok(())
    }

    pub(super) fn reject(&mut self, command: &rdma_ucm_reject) -> Reply {
        use Stage::{ReplyReceived, ReplySent, RequestReceived, RequestSent};
        let reason = if command.reason == 0 { CONSUMER_DEFINED } else { command.reason.into() };
        require([CONSUMER_DEFINED, VENDOR_OPTION_NOT_SUPPORTED].contains(&reason), libc::EINVAL)?;
        let rdma_ucm_reject { private_data, private_data_len, .. } = *command;
        let offer = rdma_ucm_conn_param { private_data, private_data_len, ..Default::default() };
        let (offer, id) = (padded(offer, IN_A_REJECTION)?, self.id(command.id)?);
        let is_open = matches!(id.stage, RequestSent | RequestReceived | ReplySent | ReplyReceived);
        require(is_open, libc::EINVAL)?;
        id.send(&Message { offer, ..rejection(reason) });
        id.hang_up(Stage::Ended);
        Ok(())
    }

    /// Asks for the end or agrees to it. At any other stage of a connection it succeeds and does nothing.
    pub(super) fn disconnect(&mut self, number: u32) -> Reply {
        use Stage::{AddressResolved, Bound, Idle, Listening, RouteResolved};
        let id = self.id(number)?;
        match id.stage {
            Idle | Bound | Listening | AddressResolved | RouteResolved => return Err(libc::EINVAL),
            Stage::Established => {
                id.signal(wire::DISCONNECT);
                self.await_answer(number, Stage::DisconnectSent)?;
            }
            Stage::DisconnectReceived => {
                id.signal(wire::DISCONNECT_REPLY);
                self.enter_time_wait(number);
            }
            _ => {}
        }
        Ok(())
    }

    /// The server has had data, which is as good as the client's confirmation.
    pub(super) fn notify(&mut self, number: u32) -> Reply {
        match self.id(number)?.stage {
            Stage::ReplySent => self.confirm(number),
            Stage::Established => return Err(libc::EISCONN),
            _ => return Err(libc::EINVAL),
        }
        Ok(())
    }
}

/// What the peer does, or fails to.
impl Manager {
    /// Reads all that has come on the sockets of an id.
    pub(super) fn serve(&mut self, number: u32) {
        let Ok(id) = self.id(number) else { return };
        let visitors: Vec<_> = id.doors.iter().flat_map(|door| door.visitors()).collect();
        let (messages, has_ended) = id.link.as_mut().map(Link::receive).unwrap_or_default();
        if let Some(local) = id.local.as_ref().filter(|_| has_ended || !messages.is_empty()) {
            // On a wire a disconnect cannot overtake the acknowledgements that were sent before it.
            local.nic.device.lock().catch_up();
        }
        for link in visitors {
            let stage = Stage::Arriving(number);
            let new = self.add_id(Id { channel: -1, stage, ..Id::default() });
            match (self.watch(new, &link), self.id(new)) {
                (Ok(()), Ok(id)) => id.link = Some(link),
                _ => self.destroy(new),
            }
        }
        messages.iter().for_each(|message| self.hear(number, message));
        if has_ended
            && let Ok(id) = self.id(number)
            && id.link.take().is_some()
        {
            // This is what the peer's kernel sends for an id that is destroyed.
            let last_word = match id.stage {
                Stage::Arriving(_) => return self.destroy(number),
                Stage::Established => Message { kind: wire::DISCONNECT, ..Default::default() },
                Stage::DisconnectSent => {
                    Message { kind: wire::DISCONNECT_REPLY, ..Default::default() }
                }
                _ => rejection(CONSUMER_DEFINED),
            };
            self.hear(number, &last_word);
        }
    }

    fn hear(&mut self, number: u32, message: &Message) {
        use Stage::*;
        let Ok(id) = self.id(number) else { return };
        if message.kind == wire::REPLY {
            // A peer at an address of the machine is known only now.
            id.theirs.address = message.address;
        }
        match (message.kind, id.stage) {
            (wire::SILENCE, Arriving(_)) => self.destroy(number),
            (wire::SILENCE, _) => id.link = None,
            _ if !id.is_in_touch() => {}
            (wire::REQUEST, Arriving(listener)) => self.admit(number, listener, message),
            (wire::REPLY, RequestSent) => {
                id.enter(ReplyReceived);
                id.theirs = *message;
                id.ours.mtu = message.mtu;
                id.ours.offer.responder_resources = message.offer.initiator_depth;
                id.ours.offer.initiator_depth = message.offer.responder_resources;
                self.queue(number, event(number, RDMA_CM_EVENT_CONNECT_RESPONSE, message));
            }
            (wire::READY, ReplySent) => self.confirm(number),
            (
                wire::REJECT,
                RequestSent | RequestReceived | ReplySent | ReplyReceived | Established,
            ) => {
                id.hang_up(Ended);
                self.queue(number, event(number, RDMA_CM_EVENT_REJECTED, message));
            }
            (wire::DISCONNECT, ReplySent | Established | DisconnectSent) => {
                id.enter(DisconnectReceived);
                self.report(number, RDMA_CM_EVENT_DISCONNECTED, 0);
            }
            (wire::DISCONNECT_REPLY, DisconnectSent) => {
                self.report(number, RDMA_CM_EVENT_DISCONNECTED, 0);
                self.enter_time_wait(number);
            }
            (wire::DISCONNECT_REPLY, DisconnectReceived) => self.enter_time_wait(number),
            _ => {}
        }
    }

    /// Turns the id of a visitor into that of its request, or sends the visitor away.
    fn admit(&mut self, number: u32, listener: u32, request: &Message) {
        let Some(link) = self.id(number).ok().and_then(|id| id.link.take()) else { return };
        match self.id_for(listener, &link, request) {
            Ok(id) => {
                self.ids.insert(number, Id { link: Some(link), ..id });
                self.queue(listener, event(number, RDMA_CM_EVENT_CONNECT_REQUEST, request));
            }
            Err(answer) => {
                link.send(&Message { kind: answer, ..rejection(INVALID_SERVICE) });
                self.destroy(number);
            }
        }
    }

    /// The new id for a request, or the kind of message that ends it.
    fn id_for(&self, listener: u32, link: &Link, request: &Message) -> Result<Id, u8> {
        let listener = self.ids.get(&listener).filter(|id| id.stage == Stage::Listening);
        let ends = decode(&request.destination).ok().zip(decode(&request.source).ok());
        let (listener, (source, peer)) = listener.zip(ends).ok_or(wire::REJECT)?;
        let nics: Vec<_> =
            self.nics.iter().filter(|nic| nic.fabric == link.fabric).cloned().collect();
        let now = port_among(&nics, nics.first(), source.ip()).ok_or(wire::REJECT)?;
        let local = listener.local.clone().unwrap_or(now);
        let pkey = local.with(|port, _| {
            let partners = port.pkeys.iter().copied().filter(|&own| pkeys_match(own, request.pkey));
            partners.max().filter(|_| port.layer as u8 == request.layer)
        });
        let mut id = Id {
            channel: listener.channel,
            stage: Stage::RequestReceived,
            source: Some(source),
            destination: Some(peer),
            local: Some(local),
            ..Id::default()
        };
        id.sketch_path();
        id.theirs = *request;
        id.ours = Message {
            mtu: id.ours.mtu.min(request.mtu),
            traffic_class: request.traffic_class,
            pkey: pkey.filter(|_| id.is_in_touch()).ok_or(wire::SILENCE)?,
            offer: event(0, 0, request).conn,
            ..id.ours
        };
        Ok(id)
    }

    fn confirm(&mut self, number: u32) {
        self.id(number).into_iter().for_each(|id| id.enter(Stage::Established));
        self.report(number, RDMA_CM_EVENT_ESTABLISHED, 0);
    }

    fn enter_time_wait(&mut self, number: u32) {
        self.id(number).into_iter().for_each(|id| id.hang_up(Stage::TimeWait));
        self.wait_for(number, TIME_WAIT);
    }

    pub(super) fn time_out(&mut self, number: u32) {
        let Ok(id) = self.id(number) else { return };
        if id.stage == Stage::DisconnectSent {
            self.report(number, RDMA_CM_EVENT_DISCONNECTED, -libc::ETIMEDOUT);
            return self.enter_time_wait(number);
        }
        let (event, status) = match id.stage {
            Stage::TimeWait => (RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
            _ => (RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
        };
        id.hang_up(Stage::Ended);
        self.report(number, event, status);
    }
}
