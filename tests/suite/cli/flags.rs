//! Wrong flags, and `--sim`.

use super::{bare, fails, server, verbs};
use crate::harness::{ClosedPort, Env, Launch, Result, test};
use std::net::TcpListener;

test!(a_value_that_is_always_wrong_is_a_usage_error, Sim, Mlx5, !Memcheck, !Direct);
fn a_value_that_is_always_wrong_is_a_usage_error(env: &Env) {
    for (flags, words) in [
        ("pingpong --loopback 127.0.0.1", "cannot be used with"),
        ("pingpong --loopback -n 0", "--iters"),
        ("pingpong --loopback -r 0", "--rx-depth"),
        ("pingpong --loopback -i 0", "--ib-port"),
        ("pingpong --loopback -l 16", "--sl"),
        ("pingpong --loopback -g 256", "--gid-idx"),
        ("pingpong --loopback --gid 192.0.2.0/33", "selects no GID"),
        ("pingpong --loopback --gid eth0 -g 1", "cannot be used with"),
        ("pingpong --loopback --pkey 0x8000", "as in 0x8001"),
        ("pingpong --loopback --tclass 256", "0 to 255"),
        ("bench send --loopback --gid eth0 -x 1", "cannot be used with"),
        ("pingpong --loopback -m 1500", "256, 512, 1024, 2048 or 4096"),
        ("pingpong --loopback -s 4294967297", "longer than 2G"),
        ("pingpong --loopback -s 4KB", "as in 4096, 64K or 1M"),
        ("pingpong --loopback --timeout NaN", "give seconds"),
        ("pingpong 127.0.0.1 -p 65536", "--port"),
        ("bench --loopback", "<OPERATION>"),
        ("bench atomic --loopback", "send, write, read"),
        ("bench send --loopback -c UD", "RC, SRD"),
        ("bench send --loopback -s 8,0", "at least 1 byte"),
        ("bench send --loopback -s 8 -a", "cannot be used with"),
        ("bench send --loopback -n 8 -D 1", "cannot be used with"),
        ("bench send --loopback -D 0", "give seconds"),
        ("bench send --loopback -t 0", "--tx-depth"),
        ("bench send --loopback -q 0", "--qp"),
        ("bench write --loopback --pages 0", "--pages"),
        ("bench write --loopback --pages 65536", "--pages"),
        ("bench write --loopback --pages 4 -l 2", "cannot be used with"),
    ] {
        assert_eq!(fails(bare(env, flags).start(), 2, words), "", "{flags}");
    }
}

test!(a_value_that_the_device_refuses_is_named, Sim, Mlx5, !Memcheck, !Direct);
fn a_value_that_the_device_refuses_is_named(env: &Env) {
    for (device, flags, words) in [
        ("mlx5", "pingpong -d absent_9", "absent_9"),
        ("mlx5", "pingpong -i 7", "port"),
        ("mlx5", "pingpong -g 200", "no GID in slot 200"),
        ("mlx5:link=roce", "pingpong --gid 192.0.2.0/24", "no GID in 192.0.2.0/24"),
        ("mlx5", "bench write --pkey 0x8001", "no P_Key 0x8001"),
        ("mlx5:mtu=1024", "pingpong -m 2048", "above the 1024 bytes"),
        ("mlx5", "pingpong -s 2G", "at most 1073741824"),
        ("efa", "pingpong -s 64K", "--size is 65536"),
        ("mlx5", "bench write -x 200", "no GID in slot 200"),
        ("mlx5", "bench write -c SRD", "SRD"),
        ("mlx5", "bench write -t 4 -l 5", "--post_list is longer"),
        ("mlx5", "bench write -I 1M", "max_inline"),
        ("efa", "bench write -c RC", "RC"),
        ("efa", "bench send -s 8,64K", "--size is 65536"),
        ("efa:profile=no-rdma", "bench send --direct", "--direct: "),
        ("mlx5", "bench send --pages 2", "--pages is for writes and reads"),
        ("mlx5", "bench read --ring", "--ring is for sends"),
        ("mlx5", "bench write --pages 257 -s 8,1M", "more than the limit of 256 MiB"),
        ("mlx5", "bench send --ring -q 129 -s 1M", "more than the limit of 256 MiB"),
        ("mlx6", "pingpong", "--sim"),
    ] {
        fails(bare(env, &format!("--sim {device} {flags} --loopback")).start(), 1, words);
    }
}

test!(flags_overrule_the_environment_and_find_their_device, Sim, Infiniband, !Memcheck);
fn flags_overrule_the_environment_and_find_their_device(env: &Env) {
    let run = |flags: &str| {
        let devices = "mlx5,mlx5:pkeys=7fff+8001,mlx5:link=roce";
        let mut command = bare(env, &format!("--sim {devices} {flags} --loopback -n 5 -s 8"));
        command.env("VERBS_PKEY", "0x8002").env("VERBS_TRAFFIC_CLASS", "high").start()
    };
    fails(run("pingpong"), 1, "VERBS_TRAFFIC_CLASS is \"high\"");
    fails(run("bench send --tclass 0 -d mlx5_0"), 1, "VERBS_PKEY");
    for (flags, device) in [
        ("pingpong --pkey 0x8001", "mlx5_1"),
        ("bench send --pkey 1", "mlx5_1"),
        ("pingpong --gid 198.18.0.0/16", "mlx5_2"),
    ] {
        assert!(run(&format!("{flags} --tclass 0x6a")).succeed().contains(device), "{flags}");
    }
}

test!(a_closed_port_and_a_taken_one_are_errors, Sim, Reliable, !Memcheck, !Direct);
fn a_closed_port_and_a_taken_one_are_errors(env: &Env) -> Result {
    let (closed, taken) = (ClosedPort::reserve()?, TcpListener::bind("127.0.0.1:0")?);
    for command in ["pingpong", "bench read"] {
        let client = verbs(env, &format!("{command} 127.0.0.1 -p {}", closed.number())).start();
        fails(client, 1, "start the server first");
        let second = server(env, &format!("{command} -p {}", taken.local_addr()?.port())).start();
        fails(second, 1, "cannot listen on port");
    }
    Ok(())
}

test!(the_binary_has_its_own_simulator, Sim, Reliable, !Memcheck, !Direct);
fn the_binary_has_its_own_simulator(env: &Env) {
    let kind = env.plan().simulate.as_deref().expect("the row is simulated");
    let end = |more| {
        let mut command = bare(env, &format!("--sim {kind} pingpong -c -n 20 {more}"));
        command.env("VERBS_SIM_FABRIC", env.sim().fabric().name());
        command
    };
    for end in super::start_both(end("--bind 127.0.0.1"), end("")) {
        assert!(end.succeed().contains("(simulated)"));
    }
}

test!(iwarp_is_refused_with_the_reason, Iwarp);
fn iwarp_is_refused_with_the_reason(env: &Env) {
    for command in ["pingpong --loopback", "bench send --loopback"] {
        fails(verbs(env, command).start(), 1, "connection manager");
    }
}
