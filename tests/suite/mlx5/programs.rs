//! The example, and the section of `verbs info`.

use crate::harness::{Env, Launch, Result, test};
use serde_json::{Value, json};

test!(the_example_greets_each_target, Mlx5);
fn the_example_greets_each_target(env: &Env) -> Result {
    let output = env.example("mlx5_dc").succeed();
    assert!(output.contains("128-byte CQEs"), "{output}");
    for target in 0..4 {
        assert!(output.contains(&format!("target {target} got \"hello, {target}\"")), "{output}");
    }
    Ok(())
}

test!(info_shows_the_capabilities, Mlx5, Sim);
fn info_shows_the_capabilities(env: &Env) -> Result {
    let report: Value = serde_json::from_str(&env.verbs().args(["info", "--json"]).succeed())?;
    let section = &report["devices"][0]["mlx5"];
    let formats = json!(["hash", "checksum", "checksum and stride index"]);
    assert_eq!(section["compression"], json!({ "max_entries": 64, "formats": formats }));
    assert!(section["flags"].as_array().is_some_and(|all| all.contains(&json!("CQE_128B_PAD"))));
    assert_eq!(section.get("lag_ports"), Some(&Value::Null));
    assert!(env.verbs().arg("info").succeed().contains("CQE_128B_PAD"));
    Ok(())
}
