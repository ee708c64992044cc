//! What the simulated EFA makes of rings and doorbells that a program writes itself.

use super::*;
use crate::harness::test;
use rdma_verbs::efa::{QpRings, Ring};
use rdma_verbs::{Ah, AsyncEvent, Qp};
use verbs_sim::{Builder, Trace};

const ARM: u32 = 1 << 31;
const FIRST: u32 = 1 << 30;
const LAST: u32 = 1 << 31;

/// A queue pair that talks to itself, on a stepped device.
struct Bench {
    qp: Qp,
    cq: EfaCq,
    ah: Ah,
    memory: Region,
    efa: EfaContext,
    rings: QpRings,
    sends: u32,
    receives: u32,
    nic: verbs_sim::Device,
}

impl Bench {
    fn new(env: &Env, cq: u32, adjust: fn(Builder) -> Builder) -> Result<Self> {
        let nic = adjust(verbs_sim::Device::builder(verbs_sim::Model::Efa).stepped());
        let nic = nic.fabric(env.sim().fabric()).build()?;
        let efa = EfaContext::try_from(Context::open(nic.name())?)?;
        let (pd, cq) = (efa.alloc_pd()?, EfaCq::new(&efa, cq)?);
        let qp = Qp::builder(&pd, Srd::new().send_depth(64).recv_depth(64), &cq).build()?;
        qp.start()?;
        let ah = pd.create_ah(&qp.path_to(&qp.endpoint()?)?)?;
        let (memory, rings) = (pd.alloc_region(64, READ_WRITE)?, efa.qp_rings(&qp)?);
        Ok(Self { qp, cq, ah, memory, efa, rings, sends: 0, receives: 0, nic })
    }

    fn lkey(&self) -> u32 {
        self.memory.slice(..).and_then(|all| all.sge()).expect("it is short").lkey()
    }

    /// A valid entry for the first lap, which writes the region's first 8 bytes to its second 8.
    fn write_entry(&self) -> Result<[u8; 64]> {
        let (me, remote) = (self.qp.endpoint()?, self.memory.remote());
        let mut entry = [0; 64];
        let mut put = |at: usize, bytes: &[u8]| entry[at..][..bytes.len()].copy_from_slice(bytes);
        put(2, &[0x82, 0x1c]);
        put(4, &(me.qp_num() as u16).to_le_bytes());
        put(6, &[1]);
        put(12, &self.efa.address_number(&self.ah)?.to_le_bytes());
        put(16, &(me.key() as u32).to_le_bytes());
        for (at, key, offset) in [(32, remote.key().raw(), 8), (48, self.lkey(), 0)] {
            put(at, &[8]);
            put(at + 4, &key.to_le_bytes());
            put(at + 8, &(remote.address() + offset).to_le_bytes());
        }
        Ok(entry)
    }

    /// Writes `count` copies of `entry`, and rings once.
    fn post(&mut self, entry: [u8; 64], count: u32) {
        (self.sends..self.sends + count).for_each(|index| store(&self.rings.send, index, &entry));
        self.sends += count;
        ring(&self.rings.send, self.sends);
    }

    /// Writes a descriptor of 32 bytes for each of `flags`, and rings once.
    fn receive(&mut self, flags: &[u32]) {
        for flags in flags {
            let address = self.memory.remote().address().to_le_bytes();
            let lkey_ctrl = (self.lkey() | flags).to_le_bytes();
            let descriptor = [&address[..], &[0, 0, 32, 0], &lkey_ctrl].concat();
            store(&self.rings.recv, self.receives, &descriptor);
            self.receives += 1;
        }
        ring(&self.rings.recv, self.receives);
    }

    /// Steps, and returns the queue type and the status of the CQ's first `count` entries.
    fn entries(&self, count: usize) -> Result<Vec<(u8, u8)>> {
        self.nic.step();
        let cq = self.efa.cq_ring(&self.cq)?;
        let entry = |index| {
            // SAFETY: the tests ask for fewer entries than the live CQ has, and the device is idle.
            let [_, _, status, flags] =
                unsafe { cq.start.unwrap().add(index * cq.stride as usize).cast().read() };
            (flags >> 1 & 3u8, status)
        };
        Ok((0..count).map(entry).collect())
    }

    fn ring_cq(&self, value: u32) -> Result {
        ring(&self.efa.cq_ring(&self.cq)?, value);
        Ok(())
    }

    /// Steps, and takes the channel's event if it has one.
    fn has_event(&self) -> Result<bool> {
        self.nic.step();
        Ok(self.cq.channel().expect("it has one").poll_event()?.is_some())
    }
}

// The results of `Bench::entries`.
const SENT: (u8, u8) = (1, 0);
const MALFORMED: (u8, u8) = (1, 4);
const RECEIVED: (u8, u8) = (2, 0);
const BAD_KEY: (u8, u8) = (2, 5);

fn store(ring: &Ring, index: u32, bytes: &[u8]) {
    assert!(index < ring.entries && bytes.len() == ring.stride as usize);
    // SAFETY: the entry is within the ring of a live queue.
    unsafe {
        let entry = ring.start.unwrap().as_ptr().add(index as usize * bytes.len());
        entry.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
    }
}

fn ring(ring: &Ring, value: u32) {
    // SAFETY: the doorbell is that of a live queue, whose device runs on this thread.
    unsafe { ring.doorbell.unwrap().write_volatile(value) }
}

test!(each_fixed_bit_of_a_send_entry_is_checked, Efa, Sim, RdmaCore65);
fn each_fixed_bit_of_a_send_entry_is_checked(env: &Env) -> Result {
    let status = |adjust, at: usize, bits: u8| -> Result<_> {
        let mut bench = Bench::new(env, 16, adjust)?;
        let mut entry = bench.write_entry()?;
        entry[at] ^= bits;
        bench.post(entry, 1);
        Ok(bench.entries(1)?[0])
    };
    let ctrl1 = [(2, 0x20), (2, 0x40), (2, 0x80)];
    let ctrl2 = (0..8).map(|bit| (3, 1 << bit));
    let reserved = [(14, 4), (14, 0x80), (15, 1), (20, 1), (25, 0x80), (55, 1)];
    for (at, bits) in ctrl1.into_iter().chain(ctrl2).chain(reserved) {
        assert_eq!(status(|nic| nic, at, bits)?, MALFORMED, "{bits:#x} of byte {at}");
    }
    for (at, bits) in [(0, 0), (0, 1), (14, 1), (26, 1), (31, 0x80)] {
        assert_eq!(status(|nic| nic, at, bits)?, SENT, "{bits:#x} of byte {at}");
    }
    assert_eq!(status(|nic| nic.profile("no-counters"), 26, 1)?, MALFORMED, "ids have 16 bits");
    Ok(())
}

test!(a_receive_has_one_first_and_one_last_descriptor, Efa, Sim, RdmaCore65);
fn a_receive_has_one_first_and_one_last_descriptor(env: &Env) -> Result {
    let cases: [(&[u32], _); 6] = [
        (&[FIRST | LAST], RECEIVED),
        (&[FIRST, 0, LAST], RECEIVED),
        (&[LAST], BAD_KEY),
        (&[FIRST], BAD_KEY),
        (&[FIRST, FIRST | LAST], BAD_KEY),
        (&[FIRST | LAST | 1 << 24], BAD_KEY),
    ];
    for (flags, expected) in cases {
        let mut bench = Bench::new(env, 16, |nic| nic)?;
        bench.receive(flags);
        let mut send = bench.write_entry()?;
        send.copy_within(48.., 32);
        send[2] = 0x80;
        bench.post(send, 1);
        assert_eq!(bench.entries(1)?, [expected], "{flags:x?}");
    }
    Ok(())
}

#[cfg(target_arch = "x86_64")]
test!(a_doorbell_announces_at_most_max_batch, Efa, Sim, RdmaCore65, !Memcheck);
#[cfg(target_arch = "x86_64")]
fn a_doorbell_announces_at_most_max_batch(env: &Env) -> Result {
    let mut bench = Bench::new(env, 64, Builder::trap_doorbells)?;
    let (entry, most) = (bench.write_entry()?, bench.rings.send.max_batch.unwrap());
    bench.post(entry, most);
    bench.post(entry, most);
    assert_eq!(bench.entries(2 * most as usize)?, vec![SENT; 2 * most as usize]);
    bench.post(entry, most + 1);
    let entries = bench.entries(3 * most as usize + 1)?;
    assert_eq!(entries.iter().filter(|&&entry| entry == MALFORMED).count(), 1);
    Ok(())
}

#[cfg(target_arch = "x86_64")]
test!(a_trapped_arming_survives_the_next_write, Efa, Sim, RdmaCore65, !Memcheck);
#[cfg(target_arch = "x86_64")]
fn a_trapped_arming_survives_the_next_write(env: &Env) -> Result {
    let mut bench = Bench::new(env, 16, Builder::trap_doorbells)?;
    bench.ring_cq(ARM)?;
    bench.ring_cq(0)?;
    assert!(!bench.has_event()?);
    bench.post(bench.write_entry()?, 1);
    assert!(bench.has_event()?);
    Ok(())
}

test!(an_arming_needs_the_count_of_events, Efa, Sim, RdmaCore65);
fn an_arming_needs_the_count_of_events(env: &Env) -> Result {
    let mut bench = Bench::new(env, 16, |nic| nic)?;
    for events in 0..6 {
        bench.post(bench.write_entry()?, 1);
        assert!(!bench.has_event()?, "it is not armed");
        for wrong in 1..4 {
            bench.ring_cq(ARM | ((events + wrong) % 4) << 29 | events)?;
            assert!(!bench.has_event()?, "{wrong} more than {events}");
        }
        bench.ring_cq(ARM | (events % 4) << 29 | events)?;
        assert!(bench.has_event()?);
    }
    Ok(())
}

test!(an_overrun_is_reported_at_the_next_doorbell, Efa, Sim, RdmaCore65);
fn an_overrun_is_reported_at_the_next_doorbell(env: &Env) -> Result {
    let mut bench = Bench::new(env, 8, |nic| nic)?;
    for (count, expected) in [(8, None), (1, Some(AsyncEvent::CqError(bench.cq.id())))] {
        bench.post(bench.write_entry()?, count);
        bench.nic.step();
        bench.cq.arm()?;
        bench.nic.step();
        assert_eq!(bench.efa.poll_event()?, expected);
    }
    Ok(())
}

test!(a_trace_has_entries_descriptors_and_doorbells, Efa, Sim, RdmaCore65);
fn a_trace_has_entries_descriptors_and_doorbells(env: &Env) -> Result {
    for adjust in [|nic| nic, Builder::trap_doorbells] {
        let mut bench = Bench::new(env, 16, adjust)?;
        let (entry, number) = (bench.write_entry()?, bench.qp.qp_num());
        bench.nic.start_trace();
        bench.receive(&[FIRST | LAST]);
        bench.post(entry, 1);
        bench.ring_cq(ARM)?;
        bench.nic.step();
        let trace = bench.nic.take_trace();
        let [
            Trace::RecvDescriptor { index: 0, bytes: descriptor, .. },
            Trace::RecvDoorbell { value: 1, .. },
            Trace::SendDoorbell { qp, value: 1, .. },
            Trace::CqDoorbell { value: ARM, .. },
            Trace::Wqe { index: 0, bytes, .. },
        ] = &trace[..]
        else {
            panic!("{trace:?}")
        };
        assert_eq!((*qp, &bytes[..], &descriptor[8..12]), (number, &entry[..], &[0, 0, 32, 0][..]));
    }
    Ok(())
}
