//! The example, and `verbs info`.

use super::rig;
use crate::capability::Capability::HblStandin;
use crate::harness::{Env, Launch, Result, test};
use rdma_verbs::hbl::HblLibrary;
use serde_json::{Value, json};

test!(the_example_reaches_rts, Hbl);
fn the_example_reaches_rts(env: &Env) -> Result {
    let (mut example, accelerator) = (env.example("gaudi"), tempfile::NamedTempFile::new()?);
    example.args([rig::device(env)?.name(), &rig::port_number(env).to_string()]);
    if env.has(HblStandin) {
        example.arg(accelerator.path());
    }
    let (output, abi) = (example.succeed(), HblLibrary::system()?.abi().to_string());
    for words in [&*abi, "\nport ", "\nCQ ", "\nFIFO ", "over UDP", "in RTS, send queue at 0x"] {
        assert!(output.contains(words), "{words:?} is not in: {output}");
    }
    Ok(())
}

test!(verbs_info_shows_the_device, HblModel);
fn verbs_info_shows_the_device(env: &Env) -> Result {
    let info = |json: &[&str]| {
        let mut verbs = env.verbs();
        if env.has(HblStandin) {
            // The simulator lends the stand-in's first device a node.
            verbs.args(["--sim", "hbl"]);
        }
        verbs.args(["info", "-d", "hbl_0"]).args(json).succeed()
    };
    let (report, abi): (Value, _) =
        (serde_json::from_str(&info(&["--json"]))?, HblLibrary::system()?.abi().to_string());
    let [device] = &report["devices"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!((&device["name"], &device["error"]), (&json!("hbl_0"), &Value::Null));
    assert_eq!(device["ports"][23]["state"], "active");
    let hbl = &device["hbl"];
    assert_eq!((&hbl["abi"], &hbl["flags"][0]), (&json!(abi), &json!("CONGESTION_CONTROL")));
    let last = &hbl["ports"][23];
    assert_eq!([&last["port"], &last["max_fifos"], &last["lane"]], [24, 30, 1]);
    assert!(info(&[]).contains(&abi));
    Ok(())
}
