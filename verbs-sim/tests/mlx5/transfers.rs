//! Data arrives intact, and what hardware would refuse is refused.

use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use verbs_sim::Link;

use crate::c;
use crate::ffi::*;
use crate::host::*;

const FAR: usize = BUFFER / 2;
const SIZES: [usize; 8] = [1, 32, 33, 1024, 1025, 65536, 65537, 1_500_000];

test!(sends_and_writes_of_every_size_arrive_on_rc_and_uc);
fn sends_and_writes_of_every_size_arrive_on_rc_and_uc() {
    for kind in [RC, UC] {
        let (host, a, b) = Host::with_pair(kind);
        for (len, opcode) in SIZES.into_iter().flat_map(|len| [(len, SEND), (len, WRITE_WITH_IMM)])
        {
            host.write(0, &pattern(len));
            host.write(FAR, &vec![0; len + 1]);
            host.receive(b, 2, host.range(FAR, FAR));
            host.rdma(a, 1, opcode, host.range(0, len), host.range(FAR, len));
            let done = host.settle();
            assert_eq!(
                (done[0].status, done[1].status, done[1].len),
                (SUCCESS, SUCCESS, len as u32)
            );
            assert!(host.read(FAR, len + 1) == [pattern(len), vec![0]].concat(), "{len} bytes");
        }
    }
}

test!(reads_scatter_over_their_list);
fn reads_scatter_over_their_list() {
    let (host, a, _) = Host::with_pair(RC);
    host.write(FAR, &pattern(200_000));
    let operands = [host.range(FAR, 0).address, host.key.into(), 0, 0];
    let list = [host.range(500_000, 70_001), host.range(0, 129_999)];
    host.post(a, Wr { opcode: READ, flags: SIGNALED, operands, ..Wr::default() }, &list);
    assert_eq!(host.statuses(), [SUCCESS]);
    assert!([host.read(500_000, 70_001), host.read(0, 129_999)].concat() == pattern(200_000));
}

test!(atomics_return_the_old_value_and_need_alignment);
fn atomics_return_the_old_value_and_need_alignment() {
    let (host, a, _) = Host::with_pair(RC);
    let word = |offset| u64::from_ne_bytes(host.read(offset, 8).try_into().unwrap());
    let atomic = |opcode, offset, first, second| {
        let operands = [host.range(offset, 8).address, first, second, host.key.into()];
        host.post(
            a,
            Wr { opcode, flags: SIGNALED, operands, ..Wr::default() },
            &[host.range(0, 8)],
        );
        (host.statuses()[0], word(0), word(64))
    };
    assert_eq!(atomic(FETCH_ADD, 64, 5, 0), (SUCCESS, 0, 5));
    assert_eq!(atomic(COMPARE_SWAP, 64, 4, 9), (SUCCESS, 5, 5));
    assert_eq!(atomic(COMPARE_SWAP, 64, 5, 9), (SUCCESS, 5, 9));
    assert_eq!(atomic(FETCH_ADD, 68, 1, 0), (REM_INV_REQ_ERR, 5, 9));
}

test!(rings_and_counters_wrap);
fn rings_and_counters_wrap() {
    let (host, a, b) = Host::with_pair(RC);
    for id in 0..70_000u64 {
        // Inline data of varying length makes WQEs of one and two blocks, which straddle the end.
        let message = &id.to_ne_bytes().repeat(8)[..8 + id as usize % 57];
        let from = Sge { address: message.as_ptr() as u64, len: message.len() as u32, key: 0 };
        host.receive(b, id, host.range(0, 64));
        host.post(a, Wr { id, opcode: SEND, flags: SIGNALED | INLINE, ..Wr::default() }, &[from]);
        host.device.step();
        assert_eq!(
            host.poll().iter().map(|wc| (wc.id, wc.status)).collect::<Vec<_>>(),
            [(id, SUCCESS); 2]
        );
        assert_eq!(host.read(0, message.len()), message);
    }
}

test!(a_small_receive_travels_in_its_completion);
fn a_small_receive_travels_in_its_completion() {
    let (host, a, b) = Host::with_pair(RC);
    host.write(0, b"in the entry");
    host.receive(b, 2, host.range(FAR, 64));
    host.send(a, 1, host.range(0, 12));
    host.device.step();
    assert_eq!(host.read(FAR, 12), [0; 12]);
    assert_eq!(host.statuses(), [SUCCESS; 2]);
    assert_eq!(host.read(FAR, 12), b"in the entry");
}

test!(one_srq_feeds_a_thousand_qps);
fn one_srq_feeds_a_thousand_qps() {
    let host = Host::new(stepped());
    let srq = host.srq(16);
    let pairs: Vec<_> =
        (0..1000).map(|_| (host.qp(RC), host.create_qp(host.qp_init(RC, srq)))).collect();
    for (id, &(a, b)) in (1..).zip(&pairs) {
        host.join(a, &host, b);
        host.post_to(POST_SRQ_RECV, srq, Wr { id, ..Wr::default() }, &[host.range(FAR, 100)]);
        host.send(a, 0, host.range(0, 100));
        let done = host.settle();
        assert_eq!((done[1].id, done[1].status, done[1].qp), (id, SUCCESS, number(b)));
    }
}

test!(a_datagram_names_its_sender_well_enough_to_be_answered);
fn a_datagram_names_its_sender_well_enough_to_be_answered() {
    for link in [Link::InfiniBand, Link::Roce] {
        let host = Host::new(stepped().link(link));
        let (a, b) = host.pair(UD, |_, _| {});
        let datagram = |from, ah: Object, to: u32, qkey: u32, len| {
            let operands = [ah as u64, u64::from(qkey) << 32 | u64::from(to), 0, 0];
            host.post(
                from,
                Wr { opcode: SEND, flags: SIGNALED, operands, ..Wr::default() },
                &[host.range(0, len)],
            );
            host.settle()
        };
        let ah = c!(ibv_create_ah(host.pd, &host.path() as *const _) -> Object);
        host.write(0, &pattern(100));
        host.receive(b, 1, host.range(FAR, 140));
        assert_eq!(datagram(a, ah, number(b), QKEY + 1, 100).len(), 1, "a wrong Q_Key is dropped");
        let arrival = datagram(a, ah, number(b), QKEY, 100)[1];
        assert_eq!(
            (arrival.len, arrival.source_qp, host.read(FAR + 40, 100)),
            (140, number(a), pattern(100))
        );

        let back = c!(ibv_create_ah_from_wc(host.pd, &raw const arrival, host.range(FAR, 0).address, 1) -> Object);
        assert!(!back.is_null());
        host.receive(a, 1, host.range(FAR, 140));
        assert_eq!(datagram(b, back, arrival.source_qp, QKEY, 100)[1].qp, number(a));

        assert_eq!(
            (datagram(a, ah, number(b), QKEY, 4097)[0].status, state(a)),
            (LOC_LEN_ERR, SQE)
        );
        assert_eq!(modify(a, RTS, QpAttr::default(), 0), 0);
    }
}

test!(a_dma_buf_is_addressed_by_its_iova);
fn a_dma_buf_is_addressed_by_its_iova() {
    let (host, a, _) = Host::with_pair(RC);
    // SAFETY: the name is a C string, and the descriptor is new.
    let file: std::fs::File =
        unsafe { std::os::fd::FromRawFd::from_raw_fd(libc::memfd_create(c"buffer".as_ptr(), 0)) };
    file.set_len(1 << 20).unwrap();
    let mr =
        c!(ibv_reg_dmabuf_mr(host.pd, 0x1_0010, 4096, 0x70_0010, file.as_raw_fd(), 7) -> Object);
    host.write(0, b"to the file");
    host.rdma(
        a,
        1,
        WRITE,
        host.range(0, 11),
        Sge { address: 0x70_0020, len: 11, key: field(mr, 40) },
    );
    assert_eq!(host.statuses(), [SUCCESS]);
    let mut bytes = [0; 11];
    file.read_exact_at(&mut bytes, 0x1_0020).unwrap();
    assert_eq!(&bytes, b"to the file");
}

test!(bad_keys_bounds_and_rights_fail_before_any_byte_moves);
fn bad_keys_bounds_and_rights_fail_before_any_byte_moves() {
    let host = Host::new(stepped());
    host.write(0, &pattern(200_000));
    let register = |pd: Object, access| {
        field::<u32>(c!(ibv_reg_mr(pd, host.range(0, 0).address, BUFFER, access) -> Object), 36)
    };
    let (read_only, foreign) =
        (register(host.pd, 4), register(c!(ibv_alloc_pd(host.context) -> Object), 15));
    let (local, remote) = (host.range(0, 200_000), host.range(BUFFER - 200_000, 200_000));
    for (opcode, local, remote, status) in [
        (WRITE, Sge { key: host.key + 1, ..local }, remote, LOC_PROT_ERR),
        (WRITE, Sge { key: foreign, ..local }, remote, LOC_PROT_ERR),
        (READ, Sge { key: read_only, ..remote }, local, LOC_PROT_ERR),
        (WRITE, Sge { len: (1 << 30) + 1, ..local }, remote, LOC_LEN_ERR),
        (WRITE, local, Sge { key: host.key + 1, ..remote }, REM_ACCESS_ERR),
        (WRITE, local, Sge { key: foreign, ..remote }, REM_ACCESS_ERR),
        (WRITE, local, Sge { key: read_only, ..remote }, REM_ACCESS_ERR),
        (WRITE, local, Sge { address: remote.address + 1, ..remote }, REM_ACCESS_ERR),
        (WRITE, local, Sge { address: u64::MAX, ..remote }, REM_ACCESS_ERR),
    ] {
        let (a, b) = host.pair(RC, |_, _| {});
        host.rdma(a, 1, opcode, local, remote);
        host.ping(a, 2);
        assert_eq!(host.statuses(), [status, FLUSH_ERR]);
        assert_eq!((state(a), state(b)), (ERR, if status == REM_ACCESS_ERR { ERR } else { RTS }));
        assert!(host.read(BUFFER - 200_000, 200_000).iter().all(|&byte| byte == 0));
    }
}

test!(a_receive_that_is_short_or_deregistered_fails_both_ends);
fn a_receive_that_is_short_or_deregistered_fails_both_ends() {
    let (host, a, b) = Host::with_pair(RC);
    host.write(0, &pattern(100));
    host.receive(b, 2, host.range(FAR, 99));
    host.send(a, 1, host.range(0, 100));
    assert_eq!(host.statuses(), [REM_INV_REQ_ERR, LOC_LEN_ERR]);

    let (a, b) = host.pair(RC, |_, _| {});
    let mr = c!(ibv_reg_mr(host.pd, host.range(FAR, 0).address, 100, 1) -> Object);
    host.receive(b, 2, Sge { key: field(mr, 36), ..host.range(FAR, 100) });
    assert_eq!(c!(ibv_dereg_mr(mr) -> i32), 0);
    host.send(a, 1, host.range(0, 100));
    assert_eq!(
        (host.statuses(), host.read(FAR, 100)),
        (vec![REM_OP_ERR, LOC_PROT_ERR], vec![0; 100])
    );
}

test!(ends_that_disagree_connect_and_fail_later);
fn ends_that_disagree_connect_and_fail_later() {
    let host = Host::new(stepped());
    type Mistake = fn(&mut QpAttr, &mut QpAttr);
    let mistakes: [(Mistake, u32); 6] = [
        (|a, _| a.mtu = 5, REM_INV_REQ_ERR),
        (|_, b| b.access = 0, REM_INV_REQ_ERR),
        (|a, _| a.sq_psn = 7, RETRY_EXC_ERR),
        (|a, _| a.dest_qp += 100, RETRY_EXC_ERR),
        (|_, b| b.dest_qp += 100, RETRY_EXC_ERR),
        (|a, _| a.path.lid ^= 8, RETRY_EXC_ERR),
    ];
    for (mistake, status) in mistakes {
        let (a, _) = host.pair(RC, mistake);
        host.rdma(a, 1, WRITE, host.range(0, 2000), host.range(FAR, 2000));
        assert_eq!(host.statuses(), [status]);
    }
}

test!(a_send_waits_for_a_receive_as_long_as_rnr_retry_allows);
fn a_send_waits_for_a_receive_as_long_as_rnr_retry_allows() {
    let (host, a, b) = Host::with_pair(RC);
    host.send(a, 1, host.range(0, 200_000));
    host.ping(a, 2);
    assert_eq!(host.statuses(), []);
    host.receive(b, 3, host.range(FAR, FAR));
    assert_eq!(host.statuses(), [SUCCESS; 3]);

    let (a, b) = host.pair(RC, |a, _| a.rnr_retries = 6);
    host.send(a, 1, host.range(0, 8));
    assert_eq!((host.statuses(), state(a), state(b)), (vec![RNR_RETRY_EXC_ERR], ERR, RTS));
}

test!(the_error_state_flushes_everything_and_reset_starts_afresh);
fn the_error_state_flushes_everything_and_reset_starts_afresh() {
    let (host, a, b) = Host::with_pair(RC);
    host.post(a, Wr { id: 1, opcode: SEND, ..Wr::default() }, &[]);
    host.receive(a, 2, host.range(0, 8));
    assert_eq!(modify(a, ERR, QpAttr::default(), 0), 0);
    assert_eq!(host.statuses(), [FLUSH_ERR; 2]);
    host.receive(a, 3, host.range(0, 8));
    host.ping(a, 4);
    assert_eq!(host.statuses(), [FLUSH_ERR; 2]);

    for qp in [a, b] {
        assert_eq!(modify(qp, 0, QpAttr::default(), 0), 0);
    }
    host.join(a, &host, b);
    (0..2).for_each(|id| host.ping(a, id));
    assert_eq!(host.statuses(), [SUCCESS; 2]);
}

test!(a_datagrams_completion_names_its_headers_on_ethernet_and_its_level_elsewhere);
fn a_datagrams_completion_names_its_headers_on_ethernet_and_its_level_elsewhere() {
    // By GID: link-local v1 and v2, then IPv4 v1 and v2.
    let roce = [(0, 0), (1, 9), (2, 0), (3, 10)].map(|(index, bits)| (Link::Roce, index, bits));
    for (link, gid_index, expected) in roce.into_iter().chain([(Link::InfiniBand, 0, 5)]) {
        let host = Host::new(stepped().link(link));
        let (a, b) = host.pair(UD, |_, _| {});
        let gid = host.device.gid(1, gid_index.into()).unwrap().address.octets();
        let path = AhAttr { gid, gid_index, level_bits_rate: [5, 0, 0], ..host.path() };
        let ah = c!(ibv_create_ah(host.pd, &raw const path) -> Object);
        let operands = [ah as u64, u64::from(QKEY) << 32 | u64::from(number(b)), 0, 0];
        host.receive(b, 1, host.range(FAR, 48));
        host.post(a, Wr { opcode: SEND, operands, ..Wr::default() }, &[host.range(0, 8)]);
        assert_eq!(host.settle()[0].rest.to_ne_bytes()[0], expected, "{link:?} {gid_index}");
    }
}

test!(memory_can_be_unmapped_under_a_stream_of_requests);
fn memory_can_be_unmapped_under_a_stream_of_requests() {
    const LEN: usize = 1 << 16;
    let host = Host::new(verbs_sim::Device::builder(verbs_sim::Model::Mlx5));
    let (a, _) = host.pair(RC, |_, _| {});
    let map = |at: Object, rights, flags| {
        // SAFETY: this makes a new mapping, or replaces the test's own. Unlike a hole, one without
        // rights cannot be given to another test.
        unsafe {
            libc::mmap(at, LEN, rights, flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
        }
    };
    for _ in 0..50 {
        let start = map(std::ptr::null_mut(), libc::PROT_READ | libc::PROT_WRITE, 0);
        let mr = c!(ibv_reg_mr(host.pd, start, LEN, 15) -> Object);
        let far = Sge { address: start as u64, len: LEN as u32, key: field(mr, 40) };
        (0..40).for_each(|id| {
            host.rdma(a, id, [WRITE, READ][id as usize % 2], host.range(0, LEN), far)
        });
        let mut completions = host.wait();
        map(start, libc::PROT_NONE, libc::MAP_FIXED);
        let operands = [far.address, 1, 0, far.key.into()];
        let add = Wr { opcode: FETCH_ADD, flags: SIGNALED, operands, ..Wr::default() };
        host.post(a, add, &[host.range(0, 8)]);
        while completions.len() < 41 {
            completions.extend(host.wait());
        }
        assert!(completions.iter().all(|wc| wc.status == SUCCESS));
        assert_eq!(host.read(0, 8), [0; 8]);
    }
}
