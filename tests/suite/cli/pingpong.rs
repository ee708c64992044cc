//! `verbs pingpong`, against the C program, against itself, and against a peer that misbehaves.

use super::{fails, on_row, server, start_both, verbs};
use crate::capability::Capability;
use crate::fixture::{self, PATIENCE, Reports};
use crate::harness::{Env, Launch, Process, Result, free_port, test};
use rdma_verbs::prelude::*;
use std::io::{Read, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::process::Command;

const CHECKED: &str = "every byte that arrived was right";

/// The C program, which on RoCE must be told its GID.
fn stock(env: &Env, flags: &str) -> Result<Command> {
    let mut command = on_row(env, env.stock("ibv_rc_pingpong"), flags);
    if env.has(Capability::Roce) {
        let ctx = env.open()?;
        let port = env.port().unwrap_or(ctx.default_port()?.port);
        command.args(["-g", &ctx.default_gid(port)?.index.to_string()]);
    }
    Ok(command)
}

fn both_succeed(ends: [Process; 2], exchanges: u32) -> [String; 2] {
    let [server, client] = ends;
    let outputs = [client.succeed(), server.succeed()];
    for output in &outputs {
        assert!(output.contains(&format!("\n{exchanges} iters in ")), "{output}");
        // The C program says so, and still succeeds.
        assert!(!output.contains("invalid data"), "{output}");
    }
    outputs
}

fn serve_stock(env: &Env, flags: &str) -> Result {
    let ours = server(env, &format!("pingpong --timeout 60 {flags}"));
    let [_, ours] = both_succeed(start_both(ours, stock(env, flags)?), 1000);
    assert!(ours.contains(CHECKED));
    Ok(())
}

fn call_stock(env: &Env, flags: &str) -> Result {
    let ours = verbs(env, &format!("pingpong --timeout 60 {flags}"));
    let [ours, _] = both_succeed(start_both(stock(env, flags)?, ours), 1000);
    assert!(ours.contains(CHECKED));
    Ok(())
}

test!(it_serves_the_c_program_polling, StockPrograms, Rc, !Memcheck, !Direct);
fn it_serves_the_c_program_polling(env: &Env) -> Result {
    serve_stock(env, "-c")
}

test!(it_serves_the_c_program_with_events, StockPrograms, Rc, !Memcheck, !Direct);
fn it_serves_the_c_program_with_events(env: &Env) -> Result {
    serve_stock(env, "-c -e")
}

test!(it_calls_the_c_program_polling, StockPrograms, Rc, !Memcheck, !Direct);
fn it_calls_the_c_program_polling(env: &Env) -> Result {
    call_stock(env, "-c")
}

test!(it_calls_the_c_program_with_events, StockPrograms, Rc, !Memcheck, !Direct);
fn it_calls_the_c_program_with_events(env: &Env) -> Result {
    call_stock(env, "-c -e")
}

test!(the_c_programs_flags_mean_the_same, StockPrograms, Rc, !Memcheck, !Direct);
fn the_c_programs_flags_mean_the_same(env: &Env) -> Result {
    let flags = "-s 9001 -m 512 -r 1 -n 20 -l 0 -g 0 -c -e";
    let ours = format!("pingpong {flags}");
    let theirs = || on_row(env, env.stock("ibv_rc_pingpong"), flags);
    for (server, client) in [(server(env, &ours), theirs()), (theirs(), verbs(env, &ours))] {
        for output in both_succeed(start_both(server, client), 20) {
            assert!(output.contains("\n360040 bytes in "), "{output}");
        }
    }
    Ok(())
}

test!(two_of_ours_need_no_flags, Reliable, !Memcheck, !Direct);
fn two_of_ours_need_no_flags(env: &Env) {
    both_succeed(start_both(server(env, "pingpong -n 50"), verbs(env, "pingpong -n 50")), 50);
}

test!(loopback_checks_every_byte, Reliable, !Memcheck, !Direct);
fn loopback_checks_every_byte(env: &Env) {
    for flags in ["", "-e -s 0 -r 1", "-s 5001"] {
        let output = verbs(env, &format!("pingpong --loopback -n 50 {flags}")).succeed();
        assert!(output.contains("\n50 iters in ") && output.contains(CHECKED), "{output}");
        assert_eq!(output.contains("(simulated)"), env.has(Capability::Sim));
    }
}

test!(a_peer_that_dies_is_an_error, Reliable, !Memcheck, !Direct);
fn a_peer_that_dies_is_an_error(env: &Env) {
    for (victim, flags) in [(0, ""), (1, "-e")] {
        let words = format!("pingpong -n 1000000000 --timeout 2 {flags}");
        let mut ends = Vec::from(start_both(server(env, &words), verbs(env, &words)));
        ends.iter().for_each(|end| end.wait_for_output("remote address"));
        ends.remove(victim).kill();
        fails(ends.remove(0), 1, "of 1000000000 exchanges");
    }
}

test!(unequal_sizes_are_an_error, Sim, Reliable, !Memcheck, !Direct);
fn unequal_sizes_are_an_error(env: &Env) {
    let [server, _client] = start_both(server(env, "pingpong"), verbs(env, "pingpong -s 100"));
    fails(server, 1, "sent 100 bytes, not 4096");
}

test!(a_changed_byte_is_noticed, Sim, Rc, !Memcheck, !Direct);
fn a_changed_byte_is_noticed(env: &Env) -> Result {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    let client = verbs(env, &format!("pingpong 127.0.0.1 -p {port} -c -e -s 500")).start();
    client.wait_for_output("local address");
    let (mut stream, mut address) = (listener.accept()?.0, [0; 52]);
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.read_exact(&mut address)?;

    let mut worker = fixture::worker(env)?;
    let qp = worker.create_qp(fixture::reliable(env))?;
    worker.recv(qp, worker.pd().alloc_buf(500)?, 0)?;
    let ours = worker.endpoint(qp)?;
    let fields = str::from_utf8(&address[..51])?.split(':');
    let theirs = fields.map(|hex| u128::from_str_radix(hex, 16)).collect::<Result<Vec<_>, _>>()?;
    let endpoint = Endpoint::new(ours.transport(), theirs[1] as u32).with_lid(theirs[0] as u16);
    let gid = Ipv6Addr::from(theirs[3]).into();
    worker.connect(qp, &endpoint.with_psn(theirs[2] as u32).with_gid(gid))?;
    let gid = if theirs[3] == 0 { 0 } else { u128::from_be_bytes(ours.gid().octets()) };
    write!(stream, "{:04x}:{:06x}:{:06x}:{gid:032x}\0", ours.lid(), ours.qp_num(), ours.psn())?;

    let [received] = worker.successes()?;
    let mut echo = received.into_buf().expect("the receive's buffer");
    echo[499] ^= 1;
    worker.post(qp, Op::send(echo), 1)?;
    worker.flush();
    fails(client, 1, "wrong data: byte 499");
    Ok(())
}

test!(a_stranger_on_the_port_is_an_error, Reliable, Sim, !Memcheck, !Direct);
fn a_stranger_on_the_port_is_an_error(env: &Env) -> Result {
    for (command, sent, words) in [
        ("pingpong", &[b'x'; 60][..], "not `verbs pingpong`"),
        ("pingpong --timeout 0.1", b"", "does not answer"),
        ("bench send", b"0000:", "not `verbs bench`"),
        ("bench send", b"{\"Hello\":1}\n", "not `verbs bench`"),
        ("bench send --timeout 0.1", b"", "does not answer"),
    ] {
        let port = free_port();
        let server = server(env, &format!("{command} -p {port}")).start();
        server.wait_until_listening(port);
        let mut stream = TcpStream::connect(("127.0.0.1", port))?;
        stream.write_all(sent)?;
        fails(server, 1, words);
    }
    Ok(())
}
