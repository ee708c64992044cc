//! `verbs bench`. No test here asserts a speed.

use super::{bare, fails, keys, server, start_both, verbs};
use crate::capability::Capability;
use crate::harness::{Env, Launch, Result, test};
use serde_json::Value;

/// Parses a report, and checks that its figures agree with each other.
fn parse(output: &str) -> Result<Value> {
    let report: Value = serde_json::from_str(output)?;
    for row in report["results"].as_array().expect("a list") {
        let order = ["min_ns", "p50_ns", "p90_ns", "p99_ns", "p999_ns", "max_ns"];
        let times = order.map(|key| row["latency"][key].as_u64().expect(key));
        assert!(times[0] > 0 && times.is_sorted(), "{row}");
        let figure = |key| row["bandwidth"][key].as_f64().expect(key);
        let bytes = figure("messages") * row["size"].as_f64().expect("a size");
        assert!((figure("bytes_per_second") * figure("seconds") / bytes - 1.0).abs() < 1e-6);
    }
    Ok(report)
}

fn loopback(env: &Env, words: &str) -> Result<Value> {
    parse(&verbs(env, &format!("bench {words} --loopback --json --timeout 60")).succeed())
}

/// One figure of each row.
fn column(report: &Value, path: &str) -> Vec<Value> {
    let rows = report["results"].as_array().expect("a list").iter();
    rows.map(|row| row.pointer(path).expect(path).clone()).collect()
}

fn measure_between_processes(env: &Env, operation: &str) -> Result {
    let common = format!("bench {operation} --json --timeout 60");
    let client = verbs(env, &format!("{common} -s 1,5000 -n 30 -q 2 -t 8 -l 4 -r 4"));
    let [server, client] = start_both(server(env, &common), client);
    let (report, servers) = (parse(&client.succeed())?, parse(&server.succeed())?);
    assert_eq!(column(&report, "/latency"), column(&servers, "/latency"));
    assert_eq!(report["operation"], operation);
    assert_eq!(report["transport"], if env.has(Capability::Efa) { "SRD" } else { "RC" });
    assert_eq!(report["server"]["simulated"], env.has(Capability::Sim));
    assert_eq!(column(&report, "/size"), [1, 5000]);
    assert_eq!(column(&report, "/latency/samples"), [30, 30]);
    assert_eq!(column(&report, "/bandwidth/messages"), [60, 60]);
    Ok(())
}

test!(sends_are_measured_between_processes, Reliable, !Memcheck, !Direct);
fn sends_are_measured_between_processes(env: &Env) -> Result {
    measure_between_processes(env, "send")
}

test!(writes_are_measured_between_processes, Rdma, !Memcheck, !Direct);
fn writes_are_measured_between_processes(env: &Env) -> Result {
    measure_between_processes(env, "write")
}

test!(reads_are_measured_between_processes, Rdma, !Memcheck, !Direct);
fn reads_are_measured_between_processes(env: &Env) -> Result {
    measure_between_processes(env, "read")
}

test!(the_direct_path_is_a_flag, Direct, !Memcheck);
fn the_direct_path_is_a_flag(env: &Env) -> Result {
    for words in ["send -e", "send", "write", "read"] {
        let report = loopback(env, &format!("{words} --direct -s 8,5000 -n 300 -q 2 -l 7"))?;
        assert_eq!(report["client"]["direct"], true);
        assert_eq!(column(&report, "/bandwidth/messages"), [600, 600]);
    }
    Ok(())
}

test!(pages_and_rings_run_on_the_direct_path, Direct, !Memcheck);
fn pages_and_rings_run_on_the_direct_path(env: &Env) -> Result {
    let works = [("write --pages 9", 9), ("read --pages 9", 9), ("send --ring", 1)];
    for (words, each) in works {
        let report = loopback(env, &format!("{words} --direct -s 8,5000 -n 50 -t 32 -r 8"))?;
        assert_eq!(report["server"]["direct"], true);
        assert_eq!(column(&report, "/bandwidth/messages"), [50 * each; 2]);
    }
    Ok(())
}

// The second depth is less than one request's pages.
test!(pages_are_measured_between_processes, Rdma, !Memcheck, !Direct);
fn pages_are_measured_between_processes(env: &Env) -> Result {
    for (operation, depth) in [("write", 64), ("write", 8), ("read", 64), ("read", 8)] {
        let common = format!("bench {operation} --json --timeout 60");
        let client = verbs(env, &format!("{common} --pages 21 -s 1,5000 -n 5 -q 2 -t {depth}"));
        for end in start_both(server(env, &common), client) {
            let report = parse(&end.succeed())?;
            assert_eq!(report["pages"], 21);
            assert_eq!(column(&report, "/inline"), [false, false]);
            assert_eq!(column(&report, "/latency/samples"), [5, 5]);
            assert_eq!(column(&report, "/bandwidth/messages"), [2 * 5 * 21; 2]);
        }
    }
    Ok(())
}

test!(rings_are_measured_between_processes, Reliable, !Memcheck, !Direct);
fn rings_are_measured_between_processes(env: &Env) -> Result {
    for (waiting, depth) in [("", 1), ("", 6), ("-e", 16)] {
        let common = format!("bench send {waiting} --json --timeout 60");
        let client = verbs(env, &format!("{common} --ring -s 1,5000 -n 40 -q 2 -t 8 -r {depth}"));
        for end in start_both(server(env, &common), client) {
            let report = parse(&end.succeed())?;
            assert_eq!(report["ring"], true);
            assert_eq!(column(&report, "/bandwidth/messages"), [80, 80]);
        }
    }
    Ok(())
}

test!(a_sweep_of_pages_stops_at_their_limit, Sim, Mlx5, !Memcheck, !Direct);
fn a_sweep_of_pages_stops_at_their_limit(env: &Env) -> Result {
    let report = loopback(env, "write --pages 4097 -n 1")?;
    assert_eq!(column(&report, "/size"), [8, 64, 512, 4096]);
    Ok(())
}

test!(a_sweep_goes_as_far_as_the_device, Sim, Reliable, !Memcheck, !Direct);
fn a_sweep_goes_as_far_as_the_device(env: &Env) -> Result {
    let efa = env.has(Capability::Efa);
    let usual = [8, 64, 512, 4096, 65536, 1 << 20];
    assert_eq!(column(&loopback(env, "send -n 2")?, "/size"), usual[..if efa { 4 } else { 6 }]);
    let all: Vec<_> = (1..=if efa { 13 } else { 23 }).map(|power| 1 << power).collect();
    assert_eq!(column(&loopback(env, "send -a -n 1 -r 2 -e -F")?, "/size"), all);
    Ok(())
}

test!(a_duration_ends_each_measurement, Sim, Rdma, !Memcheck, !Direct);
fn a_duration_ends_each_measurement(env: &Env) -> Result {
    for operation in ["send", "write", "read"] {
        let report = loopback(env, &format!("{operation} -s 8,8K -D 0.02 -t 5 -l 3 -e"))?;
        let seconds = column(&report, "/bandwidth/seconds");
        assert!(seconds.iter().all(|seconds| seconds.as_f64() >= Some(0.02)), "{seconds:?}");
    }
    Ok(())
}

test!(the_writes_mark_wraps, Sim, Rdma, !Memcheck, !Direct);
fn the_writes_mark_wraps(env: &Env) -> Result {
    assert_eq!(column(&loopback(env, "write -s 1 -n 300")?, "/latency/samples"), [300]);
    Ok(())
}

test!(inline_size_and_mtu_take_effect, Sim, Mlx5, !Memcheck, !Direct);
fn inline_size_and_mtu_take_effect(env: &Env) -> Result {
    for (flags, inline) in [("", [true, false]), ("-I 0", [false; 2]), ("-I 200", [true; 2])] {
        let report = loopback(env, &format!("write -s 8,200 -n 2 -m 512 {flags}"))?;
        assert_eq!(column(&report, "/inline"), inline);
        assert_eq!(report["mtu"], 512);
    }
    Ok(())
}

// Scripts read these. A later release may add keys, and never takes one away.
test!(the_json_keeps_its_keys, Sim, Mlx5, !Memcheck, !Direct);
fn the_json_keeps_its_keys(env: &Env) -> Result {
    let report = loopback(env, "read -s 8 -n 2")?;
    let row = &report["results"][0];
    assert_eq!(
        keys(&report),
        "client loopback mtu operation post_list qps results server transport tx_depth version"
    );
    assert_eq!(keys(&report["client"]), "device direct events port simulated");
    assert_eq!(keys(row), "bandwidth inline latency size");
    assert_eq!(keys(&row["latency"]), "max_ns mean_ns min_ns p50_ns p90_ns p999_ns p99_ns samples");
    assert_eq!(keys(&row["bandwidth"]), "bytes_per_second messages messages_per_second seconds");
    Ok(())
}

test!(
    the_table_says_that_it_is_simulated_and_a_pipe_gets_no_progress,
    Sim,
    Reliable,
    !Memcheck,
    !Direct
);
fn the_table_says_that_it_is_simulated_and_a_pipe_gets_no_progress(env: &Env) {
    let end = verbs(env, "bench send --loopback -s 8,64 -n 2").start().wait();
    assert!(end.status.success() && end.stderr.is_empty(), "{end:?}");
    assert!(end.stdout.contains("say nothing about a NIC"));
    let table = end.stdout.split_once("\n\n").expect("a heading").1.lines();
    let rows: Vec<Vec<_>> = table.map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), ["bytes", "8", "64"]);
    assert!(rows.iter().all(|row| row.len() == 10));
}

test!(a_peer_that_dies_is_an_error, Rdma, !Guest, !Memcheck, !Direct);
fn a_peer_that_dies_is_an_error(env: &Env) {
    for (victim, operation) in [(0, "write"), (1, "send"), (1, "read")] {
        let words = format!("bench {operation} -s 64 -D 1000");
        let mut ends = Vec::from(start_both(server(env, &words), verbs(env, &words)));
        ends[1].wait_for_output("Gbit/s");
        ends.remove(victim).kill();
        fails(ends.remove(0), 1, "peer");
    }
}

test!(each_end_learns_why_the_other_gives_up, Sim, Mlx5, !Memcheck, !Direct);
fn each_end_learns_why_the_other_gives_up(env: &Env) {
    for end in start_both(server(env, "bench read"), verbs(env, "bench write")) {
        fails(end, 1, "one end measures");
    }
    let small = bare(env, "--sim mlx5:memlock=1048576 bench write --bind 127.0.0.1");
    let [server, client] = start_both(small, verbs(env, "bench write -s 2M --json"));
    assert_eq!(fails(client, 1, "the peer failed: "), "");
    fails(server, 1, "2097152");
}

test!(an_efa_without_writes_says_so, Sim, Efa, !Memcheck);
fn an_efa_without_writes_says_so(env: &Env) {
    let bench = bare(env, "--sim efa:profile=no-write bench write --loopback").start();
    fails(bench, 1, "has no RDMA write on SRD");
}
