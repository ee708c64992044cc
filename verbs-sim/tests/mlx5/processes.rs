//! Devices on one fabric, in one process and in several.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use verbs_sim::{Builder, Device, Fabric, Link, Model};

use crate::c;
use crate::ffi::*;
use crate::host::*;

fn threaded() -> Builder {
    Device::builder(Model::Mlx5)
}

test!(devices_reach_each_other_until_one_is_lost);
fn devices_reach_each_other_until_one_is_lost() {
    for link in [Link::InfiniBand, Link::Roce] {
        let here = Host::new(threaded().link(link));
        let there = Host::new(threaded().link(link).fabric(here.device.fabric()));
        let a = here.qp(RC);
        here.join(a, &there, there.qp(RC));
        there.write(0, &pattern(BUFFER));
        here.rdma(a, 1, READ, here.range(0, BUFFER), there.range(0, BUFFER));
        assert_eq!(here.wait()[0].status, SUCCESS);
        assert!(here.read(0, BUFFER) == pattern(BUFFER));
        there.device.lose_peer(&here.device);
        here.rdma(a, 2, READ, here.range(0, 8), there.range(0, 8));
        assert_eq!(here.wait()[0].status, RETRY_EXC_ERR);
    }
}

test!(nothing_is_written_once_deregistration_has_returned);
fn nothing_is_written_once_deregistration_has_returned() {
    let here = Host::new(threaded());
    let there = Host::new(threaded().fabric(here.device.fabric()));
    here.write(0, &pattern(BUFFER));
    for _ in 0..10 {
        let (a, target) = (here.qp(RC), there.range(0, BUFFER));
        here.join(a, &there, there.qp(RC));
        let mr = c!(ibv_reg_mr(there.pd, target.address, BUFFER, 3) -> Object);
        let target = Sge { key: field(mr, 40), ..target };
        (0..50).for_each(|id| here.rdma(a, id, WRITE, here.range(0, BUFFER), target));
        let mut done = here.wait();
        assert_eq!(c!(ibv_dereg_mr(mr) -> i32), 0);
        there.write(0, &vec![0; BUFFER]);
        while done.len() < 50 {
            done.extend(here.wait());
        }
        assert!(there.read(0, BUFFER).iter().all(|&byte| byte == 0));
    }
}

const PEER: &str = "VERBS_SIM_TEST_PEER";

/// Connects to the parent's QP, says how to reach its own, and stops its device when told to.
fn be_the_peer(parent: &str) {
    // libibverbs has looked at the real sysfs before the first device appears.
    c!(ibv_get_device_list(0) -> Object);
    let host = Host::new(threaded().fabric(&Fabric::from_env().unwrap()));
    let (lid, dest_qp) = parent.split_once(' ').unwrap();
    let (qp, mut attr) = (host.qp(RC), host.towards(dest_qp.parse().unwrap()));
    attr.path.lid = lid.parse().unwrap();
    bring_up(qp, attr);
    let memory = host.range(0, 8);
    eprintln!("{} {} {} {}", host.path().lid, number(qp), memory.address, memory.key);
    for _ in std::io::stdin().lines() {
        host.device.pause();
        eprintln!("0");
    }
}

fn spawn_peer(
    host: &Host,
    qp: Object,
    scratch: &Path,
) -> (Child, impl Iterator<Item = Vec<u64>> + use<>) {
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["a_killed_process", "--nocapture"])
        .env(PEER, format!("{} {}", host.path().lid, number(qp)))
        .env(Fabric::ENV, host.device.fabric().name())
        .env("TMPDIR", scratch)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(child.stderr.take().unwrap()).lines();
    (child, lines.map(|line| line.unwrap().split(' ').map(|word| word.parse().unwrap()).collect()))
}

test!(a_killed_process_is_a_dead_peer_and_its_files_are_swept_away);
fn a_killed_process_is_a_dead_peer_and_its_files_are_swept_away() {
    if let Ok(parent) = std::env::var(PEER) {
        return be_the_peer(&parent);
    }
    let scratch = std::env::temp_dir().join(Fabric::private().name());
    std::fs::create_dir(&scratch).unwrap();
    let host = Host::new(threaded());
    let qp = host.qp(RC);
    let (mut child, mut lines) = spawn_peer(&host, qp, &scratch);
    let [lid, dest_qp, address, key] = lines.next().unwrap()[..] else { panic!("no address") };
    let (mut attr, remote) =
        (host.towards(dest_qp as u32), Sge { address, len: 8, key: key as u32 });
    attr.path.lid = lid as u16;
    bring_up(qp, attr);
    host.rdma(qp, 1, WRITE, host.range(0, 8), remote);
    assert_eq!(host.wait()[0].status, SUCCESS);

    writeln!(child.stdin.as_mut().unwrap()).unwrap();
    lines.next().unwrap();
    host.rdma(qp, 2, WRITE, host.range(0, 8), remote);
    host.device.step();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(host.wait()[0].status, RETRY_EXC_ERR);

    let (mut next, _lines) = spawn_peer(&host, qp, &scratch);
    assert!(next.wait().unwrap().success());
    std::fs::remove_dir(scratch).expect("nothing is left");
}
