//! `verbs bench` against a peer that the test plays, on the control connection alone.

use super::{bare, fails, verbs};
use crate::harness::{Env, Launch, Result, free_port, test};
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
    let end =
        json!({"device": "x", "port": 1, "simulated": true, "events": false, "direct": false});
    exchange(Some(json!({"Hello": {"protocol": 1, "operation": operation, "end": end}})))?;
    Ok(exchange)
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
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    let client = verbs(env, &format!("bench write 127.0.0.1 -p {port} --pages 2 -s 8")).start();
    let mut exchange = speak(accept(&listener)?, "write")?;
    let mut queues = exchange(None)?;
    queues["Queues"][0].as_object_mut().expect("a shape").remove("pages");
    exchange(Some(queues))?;
    fails(client, 1, "without --pages and --ring");
    Ok(())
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
