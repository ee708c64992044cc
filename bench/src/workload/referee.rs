//! Chooses each round's pages, fills them, and checks that the right bytes came to the right place.

use std::slice;

use anyhow::{Result, ensure};
use verbs_sim::Device;

use super::peer::Peer;
use super::task::{AREA_PAGES, HEADER, Offer, PAYLOAD, Task, Work};
use crate::rounds::Referee;

pub struct Checks {
    peer: Peer,
    /// The contender's queues are never destroyed, so neither is this.
    device: &'static Device,
    offer: Offer,
    work: Work,
    batch: usize,
    random: fastrand::Rng,
    /// All the pages of each side. A round uses the first.
    local: Vec<u32>,
    remote: Vec<u32>,
    /// What this round's requests move.
    payloads: Vec<[u8; PAYLOAD]>,
}

impl Checks {
    pub fn new(device: Device, peer: Peer, task: &Task, offer: Offer) -> Self {
        let pages = || (0..AREA_PAGES as u32).collect();
        let batch = if task.work == Work::EmptyPoll { 0 } else { task.batch as usize };
        Self {
            peer,
            device: Box::leak(Box::new(device)),
            offer,
            work: task.work,
            batch,
            random: fastrand::Rng::with_seed(0),
            local: pages(),
            remote: pages(),
            payloads: vec![[0; PAYLOAD]; batch],
        }
    }

    /// The contender's header and page for request `index`.
    fn near(&mut self, index: usize) -> (&mut [u8; HEADER], &mut [u8; PAYLOAD]) {
        let (Offer { headers, near, .. }, page) = (&self.offer, self.local[index] as usize);
        // SAFETY: both areas have that many, and no request uses them between rounds.
        unsafe { (&mut *headers.add(page * HEADER).cast(), &mut *near.add(page * PAYLOAD).cast()) }
    }

    fn far_offset(&self, index: usize) -> usize {
        self.remote[index] as usize * PAYLOAD
    }

    fn len(&self) -> usize {
        self.work.inline_len().unwrap_or(PAYLOAD)
    }

    fn expected_sum(&self) -> u64 {
        let first_word = |payload: &[u8; PAYLOAD]| super::loops::first_word(payload).unwrap_or(0);
        match self.batch as u64 {
            _ if self.work.receives() => {
                self.payloads.iter().map(|payload| PAYLOAD as u64 + first_word(payload)).sum()
            }
            batch if self.offer.reports_each => (1..=batch).sum(),
            batch => batch,
        }
    }

    /// SRD delivers in any order.
    fn check_arrivals(&mut self) -> Result<()> {
        let (work, len) = (self.work, if self.work.sends() { self.len() } else { 0 });
        let due = (1..).zip(&self.payloads).filter(|_| work.sends() || work.has_imm());
        let due = due.map(|(id, payload)| (work.has_imm().then_some(id), payload[..len].to_vec()));
        let (mut due, mut arrivals): (Vec<_>, _) = (due.collect(), self.peer.arrivals()?);
        due.sort_unstable();
        arrivals.sort_unstable();
        ensure!(arrivals == due, "the peer's receives are not what was sent");
        Ok(())
    }
}

impl Referee for Checks {
    fn prepare(&mut self) -> Result<()> {
        for index in 0..self.batch {
            self.local.swap(index, self.random.usize(index..AREA_PAGES));
            self.remote.swap(index, self.random.usize(index..AREA_PAGES));
            // A batch of these words has a sum that fits.
            let (mut payload, first) = ([0; PAYLOAD], self.random.u64(..1 << 48));
            for (bytes, word) in payload.chunks_exact_mut(8).zip(first..) {
                bytes.copy_from_slice(&word.to_ne_bytes());
            }
            self.payloads[index] = payload;
            if self.work.reads() || self.work.receives() {
                self.peer.far.write(self.far_offset(index), &payload)?;
            } else if self.work == Work::TwoSge {
                let (header, page) = self.near(index);
                header.copy_from_slice(&payload[..HEADER]);
                page[..PAYLOAD - HEADER].copy_from_slice(&payload[HEADER..]);
            } else {
                *self.near(index).1 = payload;
            }
        }
        for (list, pages) in [(self.offer.local, &self.local), (self.offer.remote, &self.remote)] {
            // SAFETY: the list has room for a batch, and nothing reads it between rounds.
            unsafe { slice::from_raw_parts_mut(list, self.batch) }
                .copy_from_slice(&pages[..self.batch]);
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        if self.work.receives() {
            self.peer.send(&self.remote[..self.batch])?;
        }
        self.device.step();
        Ok(())
    }

    fn check(&mut self, sum: u64) -> Result<()> {
        let expected = self.expected_sum();
        ensure!(sum == expected, "the poll gave {sum:#x}, not {expected:#x}");
        self.check_arrivals()?;
        if self.work.receives() || self.work.sends() {
            return Ok(());
        }
        let (mut arrived, len) = ([0; PAYLOAD], self.len());
        for index in 0..self.batch {
            match self.work.reads() {
                true => arrived = *self.near(index).1,
                false => self.peer.far.read(self.far_offset(index), &mut arrived[..len])?,
            }
            ensure!(arrived[..len] == self.payloads[index][..len], "page {index} did not arrive");
        }
        Ok(())
    }
}
