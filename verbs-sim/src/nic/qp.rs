//! A queue pair, and what entering each state does to it.

use std::collections::VecDeque;

use super::Core;
use super::events::{LAST_WQE_REACHED, Report};
use super::port::Address;
use crate::Status;
use crate::devices::{NewQp, QpRings};
use crate::sys::Reply;
use crate::transport::{Completion, Incoming, Request};

/// A transport service.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Service {
    Rc,
    Uc,
    Ud,
    /// A DC initiator: reliable and ordered, with a destination in each request.
    Dci,
    /// A DC target. It only responds, and one initiator's mistake does not fail it.
    Dct,
    /// EFA's reliable datagrams: each request is sent, retried and completed on its own.
    Srd,
}

impl Service {
    pub fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud)
    }

    pub fn is_connected(self) -> bool {
        matches!(self, Self::Rc | Self::Uc)
    }
}

/// `ibv_qp_state`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum State {
    #[default]
    Reset,
    Init,
    Rtr,
    Rts,
    Draining,
    SendError,
    Error,
}

/// `ibv_qp_cap`.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub send_wr: u32,
    pub recv_wr: u32,
    pub send_sge: u32,
    pub recv_sge: u32,
    pub inline: u32,
}

/// What `ibv_modify_qp` sets.
#[derive(Clone, Default)]
pub(crate) struct QpAttr {
    pub state: State,
    pub port: u8,
    pub pkey_index: u16,
    pub path: Address,
    /// In bytes.
    pub mtu: u32,
    pub access: u32,
    pub qkey: u32,
    pub dest_qp: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub notify_drained: bool,
    /// A DC target's access key.
    pub dc_key: u64,
    /// The port of a bond from which it sends, or 0.
    pub lag_port: u8,
    /// The source port of its RoCE v2 packets.
    pub udp_port: u16,
}

pub(crate) struct Qp {
    pub handle: u32,
    pub number: u32,
    pub service: Service,
    pub pd: u32,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub srq: Option<u32>,
    pub capacity: Capacity,
    pub signal_all: bool,
    pub attr: QpAttr,
    pub rings: Box<dyn QpRings>,
    /// Send requests fetched and not completed, oldest first.
    pub requests: VecDeque<Request>,
    /// Receives that hold part of a message.
    pub incoming: Vec<Incoming>,
    /// Whether anything has arrived since RESET.
    pub heard: bool,
    pub in_active_list: bool,
    pub in_failed_list: bool,
}

impl Core {
    pub fn free_qp_number(&mut self) -> Reply<u32> {
        let all = self.spec.qp_numbers.clone();
        let first = if self.spec.reuses_qp_numbers { all.start } else { self.next_qp };
        let number = (first..all.end).chain(all.start..first).find(|n| !self.qps.contains_key(n));
        let number = number.ok_or(libc::ENOMEM)?;
        self.next_qp = number + 1;
        Ok(number)
    }

    /// Adds a QP in RESET.
    pub fn add_qp(
        &mut self,
        new: &NewQp,
        service: Service,
        srq: Option<u32>,
        rings: Box<dyn QpRings>,
    ) {
        let qp = Qp {
            handle: new.handle,
            number: new.number,
            service,
            pd: new.pd,
            send_cq: new.send_cq,
            recv_cq: new.recv_cq,
            srq,
            capacity: new.capacity,
            signal_all: new.signal_all,
            attr: QpAttr::default(),
            rings,
            requests: VecDeque::new(),
            incoming: Vec::new(),
            heard: false,
            in_active_list: false,
            in_failed_list: false,
        };
        self.qps.insert(new.number, Some(Box::new(qp)));
    }

    /// Lends out a QP together with the rest of the device.
    pub fn with_qp<T>(
        &mut self,
        number: u32,
        action: impl FnOnce(&mut Self, &mut Qp) -> T,
    ) -> Option<T> {
        let mut qp = self.qps.get_mut(&number)?.take()?;
        let result = action(self, &mut qp);
        self.qps.insert(number, Some(qp));
        Some(result)
    }

    /// The send doorbell of this QP was rung. Before RTS that has no effect.
    pub fn ring(&mut self, number: u32) {
        self.with_qp(number, |core, qp| {
            if qp.attr.state >= State::Rts {
                qp.rings.ring();
                core.activate(qp);
            }
        });
    }

    pub fn activate(&mut self, qp: &mut Qp) {
        if !std::mem::replace(&mut qp.in_active_list, true) {
            self.active.push_back(qp.number);
        }
    }

    /// Gives the QP new attributes, and does what its new state calls for.
    pub fn transition(&mut self, qp: &mut Qp, next: QpAttr) {
        match next.state {
            State::Reset => {
                qp.attr = QpAttr::default();
                qp.requests.clear();
                qp.incoming.clear();
                qp.heard = false;
                qp.rings.reset();
                self.forget_reports(qp.number);
            }
            State::Error => self.fail(qp),
            _ => {
                qp.attr = next;
                self.activate(qp);
            }
        }
    }

    /// Moves the QP to the error state, and flushes everything posted.
    pub fn fail(&mut self, qp: &mut Qp) {
        let was = std::mem::replace(&mut qp.attr.state, State::Error);
        qp.rings.ring();
        self.flush_sends(qp);
        self.flush_receives(qp);
        if was != State::Error && qp.srq.is_some() {
            self.report_late(Report::Event(qp.handle, LAST_WQE_REACHED), 2);
        }
        if qp.srq.is_none() && !std::mem::replace(&mut qp.in_failed_list, true) {
            self.failed.push_back(qp.number);
        }
    }

    pub fn flush_sends(&mut self, qp: &mut Qp) {
        while let Some(work) = qp
            .requests
            .pop_front()
            .map(|r| r.work)
            .or_else(|| qp.rings.next_send(self.trace.as_mut()))
        {
            self.complete(qp, Completion::of_send(qp.number, &work, Err(Status::Flushed)), true);
        }
    }

    pub fn flush_receives(&mut self, qp: &mut Qp) {
        while let Some(work) = qp.incoming.pop().map(|i| i.work).or_else(|| qp.rings.next_recv()) {
            self.complete(qp, Completion::of_receive(qp.number, &work, Err(Status::Flushed)), true);
        }
    }

    pub fn complete(&mut self, qp: &mut Qp, mut completion: Completion, signalled: bool) {
        qp.rings.completed(&completion);
        if signalled {
            completion.owner = qp.rings.owner();
            let cq = if completion.send_queue { qp.send_cq } else { qp.recv_cq };
            let delays = u32::from(completion.result == Err(Status::Flushed));
            self.report_late(Report::Completion(cq, completion), delays);
        }
    }
}
