//! `verbs bench` against a peer that the test plays, on the control connection alone.

use super::{bare, fails, server, start_both, verbs};
use crate::fixture::{Reports, worker};
use crate::harness::{Env, Launch, Process, Result, free_port, test};
use rdma_verbs::prelude::*;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Greets as one end of the control connection. The result sends a message, if any, and reads one.
fn speak(stream: TcpStream, operation: &str) -> Result<impl FnMut(Option<Value>) -> Result<Value>> {
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    let mut reader = BufReader::new(stream);
    let mut exchange = move |message: Option<Value>| -> Result<Value> {
        if let Some(message) = message {
            writeln!(reader.get_mut(), "{message}")?;
        }
        let mut line = String::new();
        reader.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    };
    let end = end("x");
    exchange(Some(json!({"Hello": {"protocol": 1, "operation": operation, "end": end}})))?;
    Ok(exchange)
}

fn end(device: &str) -> Value {
    json!({"device": device, "port": 1, "simulated": true, "events": false, "direct": false})
}

/// `verbs WORDS` as a server, and a connection to it.
fn serve(env: &Env, words: &str) -> Result<(Process, TcpStream)> {
    let port = free_port();
    let server = server(env, &format!("{words} -p {port}")).start();
    server.wait_until_listening(port);
    Ok((server, TcpStream::connect(("127.0.0.1", port))?))
}

/// `verbs WORDS` as a client, and its connection.
fn call(env: &Env, words: &str) -> Result<(Process, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    let client = verbs(env, &format!("{words} 127.0.0.1 -p {port}")).start();
    Ok((client, accept(&listener)?))
}

// With so little locked memory, an allocation for any of these would fail with another message.
test!(a_server_holds_its_client_to_the_limits, Sim, Mlx5, !Memcheck, !Direct);
fn a_server_holds_its_client_to_the_limits(env: &Env) -> Result {
    for (operation, key, value, words) in [
        ("write", "pages", json!(65535), "more than the limit of 256 MiB"),
        ("write", "pages", json!(0), "nothing to measure"),
        ("write", "ring", json!(true), "--ring is for sends"),
        ("write", "size", json!(u32::MAX), "has at most"),
        ("send", "pages", json!(2), "--pages is for writes and reads"),
        ("send", "ring", json!(true), "more than the limit of 256 MiB"),
        ("write", "size", json!(1 << 29), "1537 MiB on the server, more than the limit of 1024"),
        ("read", "qps", json!(65535), "--max-memory"),
        ("send", "qps", json!(2), "--max-memory"),
        ("write", "inline_size", json!(u32::MAX), "--max-memory"),
        ("write", "qps", json!(1), "the peer has other queue pairs"),
        ("send", "rx_depth", json!(0), "nothing to measure"),
    ] {
        let port = free_port();
        let flags = format!("bench {operation} --bind 127.0.0.1 -p {port}");
        let server = bare(env, &format!("--sim mlx5:memlock=1048576 {flags}")).start();
        server.wait_until_listening(port);
        let mut shape = json!({"operation": operation, "connection": "RC", "size": 1 << 28,
            "qps": 1, "tx_depth": 1, "rx_depth": 1, "inline_size": null});
        shape[key] = value;
        let mut exchange = speak(TcpStream::connect(("127.0.0.1", port))?, operation)?;
        let answer = exchange(Some(json!({"Queues": [shape, {"endpoints": [], "region": []}]})))?;
        assert!(answer["Failed"].as_str().is_some_and(|why| why.contains(words)), "{answer}");
        fails(server, 1, words);
    }
    Ok(())
}

test!(a_server_that_ignores_pages_is_an_error, Sim, Mlx5, !Memcheck, !Direct);
fn a_server_that_ignores_pages_is_an_error(env: &Env) -> Result {
    let (client, stream) = call(env, "bench write --pages 2 -s 8")?;
    let mut exchange = speak(stream, "write")?;
    let mut queues = exchange(None)?;
    queues["Queues"][0].as_object_mut().expect("a shape").remove("pages");
    exchange(Some(queues))?;
    fails(client, 1, "without --pages and --ring");
    Ok(())
}

test!(a_servers_memory_limit_is_a_flag, Sim, Roce, !Memcheck, !Direct);
fn a_servers_memory_limit_is_a_flag(env: &Env) {
    let client = verbs(env, "bench write -n 2 -s 512K,1M");
    let [server, client] = start_both(server(env, "bench write --max-memory 2"), client);
    assert!(fails(client, 1, "4 MiB on the server, more than the limit of 2").contains("524288"));
    fails(server, 1, "--max-memory");
}

test!(a_message_past_the_limits_is_refused_by_either_end, Sim, Roce, !Memcheck, !Direct);
fn a_message_past_the_limits_is_refused_by_either_end(env: &Env) -> Result {
    let shape = json!({"operation": "send", "connection": "RC", "size": 1, "qps": 1, "tx_depth": 1,
        "rx_depth": 1});
    let many = json!({"Queues": [shape, {"endpoints": vec![[0; 0]; 1 << 16], "region": []}]});
    let lines = [(format!("{many}\n"), "at most 65535 items"), ("{".repeat(32 << 20), "32 MiB")];
    for (line, words) in &lines {
        for meet in [serve, call] {
            let (program, mut stream) = meet(env, "bench send --timeout 60")?;
            stream.write_all(line.as_bytes())?;
            fails(program, 1, words);
        }
    }
    Ok(())
}

test!(a_peers_text_stays_text_and_is_cut, Sim, Roce, !Memcheck, !Direct);
fn a_peers_text_stays_text_and_is_cut(env: &Env) -> Result {
    let text = "peer\x1b[2J\u{9b}2J\u{202e}\x07\r\n".repeat(1000);
    let check = |program: Process| {
        let end = program.wait();
        let printed = end.stdout + &end.stderr;
        assert!(printed.contains("peer [2J 2J") && printed.len() < 2000, "{printed:?}");
        assert!(printed.chars().all(|c| matches!(c, '\n' | ' '..='~')), "{printed:?}");
    };
    for message in [json!({"Failed": text}), json!({&text: 1})] {
        for meet in [serve, call] {
            let (program, mut stream) = meet(env, "bench send")?;
            writeln!(stream, "{message}")?;
            check(program);
        }
    }
    let report = json!({"Report": {"version": text, "operation": "send", "transport": "RC",
        "loopback": false, "client": end(&text), "server": end(&text), "mtu": 0, "qps": 1,
        "tx_depth": 1, "post_list": 1, "results": []}});
    for words in ["bench send", "bench send --json"] {
        let (server, mut stream) = serve(env, words)?;
        let _greeted = speak(stream.try_clone()?, "send")?;
        writeln!(stream, "{report}")?;
        check(server);
    }
    Ok(())
}

test!(a_peer_that_drips_bytes_does_not_stretch_the_timeout, Sim, Roce, !Memcheck, !Direct);
fn a_peer_that_drips_bytes_does_not_stretch_the_timeout(env: &Env) -> Result {
    for command in ["pingpong", "bench send"] {
        for meet in [serve, call] {
            let (program, mut stream) = meet(env, &format!("{command} --timeout 0.2"))?;
            // A whole address of pingpong's would be refused with other words.
            while stream.write_all(b"{").is_ok() {
                sleep(Duration::from_millis(50));
            }
            fails(program, 1, "does not answer");
        }
    }
    Ok(())
}

test!(a_server_gives_up_on_a_stopped_client_and_on_no_other, Sim, Roce, !Memcheck, !Direct);
fn a_server_gives_up_on_a_stopped_client_and_on_no_other(env: &Env) {
    let pair = |operation: &str, work: &str| {
        let server = server(env, &format!("bench {operation} -e --timeout 2"));
        start_both(server, verbs(env, &format!("bench {operation} -e -s 8 {work}")))
    };
    // Its server sees none of the reads, for longer than its timeout.
    let slow = pair("read", "-D 2.2");
    let stopped = ["send", "write", "read"].map(|operation| {
        let [server, client] = pair(operation, "-D 1000");
        client.wait_for_output("Gbit/s");
        // SAFETY: `kill` takes no pointers, and the process is our child.
        assert_eq!(unsafe { libc::kill(client.id() as libc::pid_t, libc::SIGSTOP) }, 0);
        (server, client)
    });
    for (server, _client) in stopped {
        // The client's simulated device has stopped too, which can fail an answer first.
        let end = server.wait();
        let says = |words| end.stderr.contains(words);
        assert!(end.status.code() == Some(1) && (says("--timeout") || says("retry")), "{end:?}");
    }
    slow.into_iter().for_each(|end| drop(end.succeed()));
}

/// The first connection, which must come within a minute.
fn accept(listener: &TcpListener) -> Result<TcpStream> {
    listener.set_nonblocking(true)?;
    let started = Instant::now();
    loop {
        match listener.accept() {
            Err(_) if started.elapsed().as_secs() < 60 => sleep(Duration::from_millis(5)),
            accepted => return Ok(accepted?.0),
        }
    }
}

test!(a_client_without_heartbeats_is_served_while_it_reads, Sim, Roce, !Memcheck, !Direct);
fn a_client_without_heartbeats_is_served_while_it_reads(env: &Env) -> Result {
    let (server, stream) = serve(env, "bench read --timeout 1")?;
    let (mut exchange, mut worker) = (speak(stream, "read")?, worker(env)?);
    let qp = worker.create_qp(Rc::new())?;
    let sink = worker.pd().alloc_region(1, Access::LOCAL_WRITE)?;
    let shape = json!({"operation": "read", "connection": "RC", "size": 1, "qps": 1, "tx_depth": 1,
        "rx_depth": 1});
    let (endpoint, region) = (worker.endpoint(qp)?.to_bytes(), sink.remote().to_bytes());
    let ours = json!({"Queues": [shape, {"endpoints": [endpoint], "region": region}]});
    let theirs = &exchange(Some(ours))?["Queues"][1];
    let bytes = |value: &Value| serde_json::from_value::<Vec<u8>>(value.clone());
    worker.connect(qp, &Endpoint::from_bytes(&bytes(&theirs["endpoints"][0])?)?)?;
    let source = RemoteRegion::from_bytes(&bytes(&theirs["region"])?)?;

    let started = Instant::now();
    while started.elapsed() < Duration::from_millis(1500) {
        worker.post(qp, Op::read(&sink, source), 0)?;
        worker.successes::<1>()?;
    }
    fails(server, 1, "--timeout");
    Ok(())
}
