//! The example that serves RC and SRD alike.

use crate::capability::Capability::{Counters, Efa};
use crate::harness::{Env, Launch, Process, Result, free_port, test};

/// Starts the receiver and the sender of `layers`, on simulated devices of this kind if one is given.
fn start(env: &Env, layers: u32, device: Option<&str>) -> (Process, Process) {
    let port = free_port();
    let side = |role: &str| {
        let mut command = env.example("kv_transfer");
        command.args([role, &format!("127.0.0.1:{port}"), &layers.to_string()]);
        command.envs(device.map(|device| ("VERBS_SIM", device))).start()
    };
    let receiver = side("receive");
    receiver.wait_until_listening(port);
    (receiver, side("send"))
}

/// Runs three layers, and returns what the receiver printed.
fn transfer(env: &Env, device: Option<&str>) -> String {
    let (receiver, sender) = start(env, 3, device);
    assert!(sender.succeed().contains("layer 3 of 3"));
    let printed = receiver.succeed();
    assert!(printed.contains("Verified layer 3 of 3"), "{printed}");
    printed
}

test!(it_picks_the_transport_and_the_signal_that_the_device_has, Rdma);
fn it_picks_the_transport_and_the_signal_that_the_device_has(env: &Env) -> Result {
    let printed = transfer(env, None);
    assert!(printed.contains(if env.has(Efa) { "over SRD" } else { "over RC" }));
    assert!(printed.contains(if env.has(Counters) { "a counter" } else { "a message" }));
    Ok(())
}

test!(it_splits_pages_that_exceed_the_limit, Efa, Sim, Counters);
fn it_splits_pages_that_exceed_the_limit(env: &Env) -> Result {
    // Three layers of 48 pages in four writes each take this counter past its wrap.
    let counted = transfer(env, Some("efa:max-rdma=20000:counter-max=499"));
    assert!(counted.contains("192 writes") && counted.contains("a counter"));
    let signalled = transfer(env, Some("efa:max-rdma=20000:profile=no-counters"));
    assert!(signalled.contains("192 writes") && signalled.contains("a message"));
    Ok(())
}

test!(either_side_reports_that_its_peer_was_killed_and_ends, Rdma);
fn either_side_reports_that_its_peer_was_killed_and_ends(env: &Env) -> Result {
    for kill_the_sender in [true, false] {
        let (receiver, sender) = start(env, u32::MAX, None);
        receiver.wait_for_output("Verified layer 1 ");
        let (victim, survivor) =
            if kill_the_sender { (sender, receiver) } else { (receiver, sender) };
        victim.kill();
        let ended = survivor.wait();
        assert_eq!(ended.status.code(), Some(1));
        assert!(ended.stderr.contains("peer"), "{}", ended.stderr);
    }
    Ok(())
}

test!(without_writes_it_says_what_it_needs, Efa, Sim, !Rdma);
fn without_writes_it_says_what_it_needs(env: &Env) -> Result {
    let (receiver, sender) = start(env, 1, None);
    let ended = sender.wait();
    assert!(!ended.status.success() && ended.stderr.contains("rdma-core 46"), "{ended:?}");
    assert!(!receiver.wait().status.success());
    Ok(())
}
