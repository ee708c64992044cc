//! Tests of the harness, which need no device. Above all, a bad test must be reported as bad.

use super::protocol::{Plan, Record, SecondHost, Verdict};
use super::runner::{Capabilities, compare, is_selected, obstacle, run_test};
use super::{Env, Launch, Link, Result, Test, eventually, peer};
use crate::capability::Capability::{Direct, Guest, Sim};
use libtest_mimic::Trial;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::{fs, thread};

/// Tests that no row runs.
pub const SPECIMENS: &[Test] = &[
    Test::new("specimen::panics", |_| panic!("the reason"), Vec::new),
    Test::new("specimen::errs", |_| anyhow::bail!("the reason"), Vec::new),
    Test::new("specimen::aborts", |_| std::process::abort(), Vec::new),
    Test::new("specimen::hangs", |_| hang(), Vec::new),
    Test::new("specimen::leaves_a_child", leave_a_child, Vec::new),
    Test::new("specimen::uses_peers", use_peers, Vec::new),
    Test::new("specimen::runs_false", run_false, Vec::new),
];

fn hang() -> ! {
    loop {
        thread::park();
    }
}

fn run_false(env: &Env) -> Result {
    env.command("false").succeed();
    Ok(())
}

fn leave_a_child(_: &Env) -> Result {
    print!("{}", Command::new("sleep").arg("300").spawn()?.id());
    Ok(())
}

peer!(obey);
fn obey(_: &Env, link: &mut Link) -> Result {
    println!("this must stay out of the link");
    match &link.recv()?[..] {
        b"fail" => anyhow::bail!("as asked"),
        b"hang" => hang(),
        other => link.send(other)?,
    }
    Ok(())
}

fn use_peers(env: &Env) -> Result {
    let large: Vec<u8> = (0..1_000_000_u32).map(|index| index as u8).collect();
    let mut echo = env.peer(obey)?;
    assert!(echo.exchange(&large)? == large);
    echo.finish()?;

    let mut failing = env.peer(obey)?;
    assert!(failing.exchange("fail").is_err());
    assert_eq!(failing.wait().map(|status| (status.code(), status.signal()))?, (Some(1), None));

    let mut hanging = env.peer(obey)?;
    hanging.send("hang")?;
    hanging.send(&large)?;
    hanging.kill();
    Ok(())
}

fn run(name: &str, plan: Plan) -> Record {
    let specimen = SPECIMENS.iter().find(|test| test.name() == name).expect("a specimen");
    run_test(&plan, &Capabilities::new(), specimen)
}

fn patient() -> Plan {
    Plan { seconds: 120, ..Plan::default() }
}

fn each_way_of_failing_is_a_failure() {
    for (name, printed) in
        [("panics", "the reason"), ("errs", "the reason"), ("aborts", ""), ("runs_false", "false")]
    {
        let record = run(name, patient());
        assert!(matches!(record.verdict, Verdict::Failed(_)), "{record:?}");
        assert!(record.output.contains(printed), "{record:?}");
    }
    let verdict = run("hangs", Plan { seconds: 1, ..Plan::default() }).verdict;
    assert_eq!(verdict, Verdict::Failed("did not finish in 1 s".into()));
}

fn a_tests_children_end_with_it() {
    let record = run("leaves_a_child", patient());
    assert_eq!(record.verdict, Verdict::Passed);
    let stat = format!("/proc/{}/stat", record.output.parse::<u32>().expect("a process id"));
    eventually("the child is dead", || {
        fs::read_to_string(&stat).map_or(true, |s| s.contains(") Z"))
    });
}

fn peers_answer_fail_and_die_on_either_host() {
    let exe = std::env::current_exe().expect("the suite's path").display().to_string();
    let noisy = ["sh", "-c", "printf 'Welcome\\nno newline'; exec \"$0\""].map(String::from);
    let command = format!("exec {}", shlex::try_quote(&exe).expect("no NUL"));
    for second_host in [None, Some(SecondHost { launcher: noisy.into(), command })] {
        let record = run("uses_peers", Plan { second_host, ..patient() });
        assert_eq!(record.verdict, Verdict::Passed, "{}", record.output);
    }
}

fn only_the_row_can_explain_a_skip() {
    let plan = Plan { declared: [Sim, Guest].into(), ..Plan::default() };
    let obstacle = |needs: &[_]| obstacle(&plan, &[Sim].into(), needs);
    assert_eq!(obstacle(&[Sim.into(), !Direct]), None);
    assert!(matches!(obstacle(&[Guest.into()]), Some(Verdict::Failed(_))));
    assert!(matches!(obstacle(&[!Sim]), Some(Verdict::Skipped(_))));
    let explained = Some(Verdict::Skipped("needs direct".into()));
    assert_eq!(obstacle(&[Guest.into(), Direct.into()]), explained);
}

fn a_missing_tool_skips_the_test_that_needs_it() {
    let mut test = Test::new("specimen::panics", |_| Ok(()), Vec::new);
    test.missing_tool = || Some("a hammer");
    let verdict = run_test(&patient(), &Capabilities::new(), &test).verdict;
    assert_eq!(verdict, Verdict::Skipped("needs a hammer".into()));
}

fn a_row_must_have_what_it_declares() {
    let plan = |exact| Plan { declared: [Sim].into(), exact, ..Plan::default() };
    assert_eq!(compare(&plan(true), &[Sim].into()), Verdict::Passed);
    assert_eq!(compare(&plan(false), &[Sim, Guest].into()), Verdict::Passed);
    assert_ne!(compare(&plan(true), &[Sim, Guest].into()), Verdict::Passed);
    assert_ne!(compare(&plan(false), &[Guest].into()), Verdict::Passed);
}

fn a_topic_is_a_whole_module() {
    let plan = Plan { topics: vec!["cq".into()], filters: vec!["arm".into()], ..Plan::default() };
    assert!(is_selected(&plan, "cq::arms"));
    assert!(!is_selected(&plan, "cq_ex::arms"));
    assert!(!is_selected(&plan, "cq::polls"));
}

pub fn trials() -> impl Iterator<Item = Trial> {
    fn trial(check: impl Fn() + Send + 'static) -> Trial {
        let name = std::any::type_name_of_val(&check).trim_start_matches("suite::");
        Trial::test(name, move || {
            check();
            Ok(())
        })
    }
    [
        trial(each_way_of_failing_is_a_failure),
        trial(a_tests_children_end_with_it),
        trial(peers_answer_fail_and_die_on_either_host),
        trial(only_the_row_can_explain_a_skip),
        trial(a_missing_tool_skips_the_test_that_needs_it),
        trial(a_row_must_have_what_it_declares),
        trial(a_topic_is_a_whole_module),
    ]
    .into_iter()
}
