//! Serving many peers with one piece of code, on a connected transport or not.

use super::Worker;
use super::event::{Done, Sender, Unsolicited};
use super::id::{PeerId, QpId, QueueId, SrqId};
use super::message::Message;
use super::op::Op;
use super::pages::Pages;
use super::refusal::Refused;
use super::source::Source;
use crate::endpoint::Endpoint;
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::qp::QpSpec;
use crate::srq::SrqOptions;

/// Where requests to one peer go, whatever the transport: on RC and UC that peer's queue pair, and on
/// the others a queue pair and one of its peers. It can be the key of a map of your peers.
///
/// | To | Call | On RC and UC | On SRD and UD |
/// |---|---|---|---|
/// | receive from all peers | [`create_shared_queue`](Worker::create_shared_queue) | an SRQ | the one queue pair |
/// | get an endpoint for a peer | [`qp_for_peer`](Worker::qp_for_peer) | a new queue pair on the SRQ | that same queue pair |
/// | reach the peer | [`open_destination`](Worker::open_destination) | `connect` | `add_peer` |
/// | send | [`post_to`](Worker::post_to) | `post` | `post`, with `Op::to` |
/// | answer | [`destination_of`](Worker::destination_of) | the receive's queue pair | `reply_to` |
/// | part | [`close_destination`](Worker::close_destination) | `stop_qp` | `remove_peer` |
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { ctx, pd, mut worker, .. } = rig("mlx5");
/// use rdma_verbs::QpSpec;
///
/// # let mut client = Worker::new(&pd, ctx.create_cq(8)?)?;
/// # let far = client.create_qp(Rc::new())?;
/// # let theirs = client.endpoint(far)?;
/// let spec: QpSpec = Rc::new().into(); // or efa::reliable(&ctx)
/// let queue = worker.create_shared_queue(spec.clone())?;
/// worker.recv(queue, pd.alloc_buf(64)?, 0)?;
///
/// // For each peer:
/// let qp = worker.qp_for_peer(queue, spec.clone())?;
/// let mine = worker.endpoint(qp)?;
/// let peer = worker.open_destination(qp, &theirs)?;
/// # client.connect(far, &mine)?;
/// # client.post(far, Op::send_inline(b"ping"), 0)?;
/// # client.flush();
///
/// let request = worker.wait(Duration::from_secs(30))?.into_done().unwrap();
/// assert_eq!(worker.destination_of(&request)?, peer);
/// worker.post_to(peer, Op::send_inline(b"pong"), 1)?;
/// worker.close_destination(peer)?;
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Destination {
    qp: QpId,
    peer: Option<PeerId>,
}

impl Destination {
    /// The queue pair that carries its requests.
    pub fn qp(self) -> QpId {
        self.qp
    }

    /// The peer that its requests name, unless that is the one that the queue pair is connected to.
    pub fn peer(self) -> Option<PeerId> {
        self.peer
    }
}

impl From<QpId> for Destination {
    fn from(qp: QpId) -> Self {
        Self { qp, peer: None }
    }
}

impl From<(QpId, PeerId)> for Destination {
    fn from((qp, peer): (QpId, PeerId)) -> Self {
        Self { qp, peer: Some(peer) }
    }
}

/// Something that a peer sent: a receive's [`Done`], a [`Message`] or an [`Unsolicited`] write.
pub trait Received: sealed::Origin {}

mod sealed {
    pub trait Origin {
        fn origin(&self) -> (Option<super::QpId>, Option<super::Sender>);
    }
}

macro_rules! received {
    ($($type:ty),*) => {$(
        impl Received for $type {}

        impl sealed::Origin for $type {
            fn origin(&self) -> (Option<QpId>, Option<Sender>) {
                (self.qp().into(), self.sender())
            }
        }
    )*};
}

received!(Done, Message<'_>, Unsolicited);

impl Worker {
    /// Creates the one queue that receives from all peers of `spec`'s transport, with the spec's
    /// `recv_depth` and `recv_sge`. See [`Destination`].
    ///
    /// # Errors
    /// Those of [`create_srq`](Self::create_srq) on RC and UC, and else of [`create_qp`](Self::create_qp).
    pub fn create_shared_queue(&mut self, spec: impl Into<QpSpec>) -> Result<QueueId> {
        let spec = spec.into();
        if !spec.transport().is_connected() {
            return self.create_qp(spec).map(QueueId::from);
        }
        self.create_srq(&SrqOptions::new(spec.0.recv_depth).sge(spec.0.recv_sge)).map(QueueId::from)
    }

    /// The queue pair whose [`endpoint`](Self::endpoint) a new peer is to get, so that its messages arrive
    /// in `queue`. For an SRQ it is created from `spec`.
    ///
    /// # Errors
    /// Those of [`create_qp`](Self::create_qp), and `InvalidInput` if `queue` is a connected queue pair.
    pub fn qp_for_peer(&mut self, queue: QueueId, spec: impl Into<QpSpec>) -> Result<QpId> {
        match self.queue(queue.0, "queue")?.limits().caps.map(|caps| caps.transport) {
            None => self.create_qp(spec.into().srq(SrqId(queue.0))),
            Some(transport) if !transport.is_connected() => Ok(QpId(queue.0)),
            Some(transport) => {
                let cause = format!("one {transport} QP cannot serve many peers");
                let error = self.context().error(ErrorKind::InvalidInput, cause);
                Err(error.with_remedy("make the queue with `create_shared_queue`"))
            }
        }
    }

    /// Lets `qp` reach the peer with `endpoint`, who does the same.
    ///
    /// # Errors
    /// Those of [`connect`](Self::connect) on RC and UC, and else of [`add_peer`](Self::add_peer). Give `qp`
    /// to [`close_destination`](Self::close_destination) then.
    pub fn open_destination(&mut self, qp: QpId, endpoint: &Endpoint) -> Result<Destination> {
        match self.qp_caps(qp)?.transport.is_connected() {
            true => self.connect(qp, endpoint).map(|()| qp.into()),
            false => self.add_peer(qp, endpoint).map(|peer| (qp, peer).into()),
        }
    }

    /// Where to answer what was `received`. For a peer that is open, it equals what
    /// [`open_destination`](Self::open_destination) returned.
    ///
    /// # Errors
    /// `NoDestination` if a datagram does not say who sent it: it has failed, or its ring was made without
    /// [`senders`](crate::RingOptions::senders). `UnknownId` if its queue pair is closed. Those of
    /// [`reply_to`](Self::reply_to), which on EFA's UD needs an `EfaCq`.
    pub fn destination_of(&mut self, received: &impl Received) -> Result<Destination> {
        match received.origin() {
            (Some(qp), Some(sender)) => self.reply_to(&sender).map(|peer| (qp, peer).into()),
            (Some(qp), None) if self.qp_caps(qp)?.transport.is_connected() => Ok(qp.into()),
            _ => {
                let error =
                    self.context().error(ErrorKind::NoDestination, "its sender is not known");
                Err(error.with_remedy("a receive must succeed, and a ring needs `senders()`"))
            }
        }
    }

    /// Parts with a peer, and does not block. Requests to it that are outstanding come back flushed on RC and
    /// UC, and otherwise go on until the device ends them. A queue pair that serves many peers stays open.
    ///
    /// # Errors
    /// `UnknownId` if it is closed already.
    pub fn close_destination(&mut self, destination: impl Into<Destination>) -> Result<()> {
        match destination.into() {
            Destination { peer: Some(peer), .. } => self.remove_peer(peer),
            Destination { qp, .. } if self.qp_caps(qp)?.transport.is_connected() => {
                self.stop_qp(qp)
            }
            _ => Ok(()),
        }
    }

    /// [`post`](Self::post), to a destination.
    ///
    /// # Errors
    /// As for that.
    #[inline(always)]
    pub fn post_to<L: Source>(
        &mut self,
        to: Destination,
        op: Op<L>,
        tag: u64,
    ) -> Result<(), Refused> {
        match to.peer {
            Some(peer) => self.post(to.qp, op.to(peer), tag),
            None => self.post(to.qp, op, tag),
        }
    }

    /// [`post_pages`](Self::post_pages), to a destination.
    ///
    /// # Errors
    /// As for that.
    pub fn post_pages_to(
        &mut self,
        to: Destination,
        pages: Pages<'_>,
        tag: u64,
    ) -> Result<(), Refused> {
        self.post_pages(to.qp, to.peer.into_iter().fold(pages, Pages::to), tag)
    }
}
