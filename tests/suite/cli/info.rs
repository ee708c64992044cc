//! `verbs info`.

use super::{bare, device, fails, keys};
use crate::capability::Capability;
use crate::harness::{Env, Launch, Result, test};
use serde_json::{Value, json};

fn info(env: &Env, flag: Option<&str>) -> String {
    let only = device(env).map(|name| format!("--ib-dev={name}"));
    env.verbs().arg("info").args(only).args(flag).succeed()
}

test!(it_shows_what_the_library_reports, !Hbl, !Memcheck, !Direct);
fn it_shows_what_the_library_reports(env: &Env) -> Result {
    let ctx = env.open()?;
    let port = ctx.default_port()?;
    let report: Value = serde_json::from_str(&info(env, Some("--json")))?;
    assert_eq!(report["error"], Value::Null);
    assert_eq!(report["library"]["rdma_core"], json!(ctx.device().library().release()));
    assert_eq!(report["locked_memory_limit"], json!(rdma_verbs::Region::locked_memory_limit()));

    let device = &report["devices"][0];
    assert_eq!(device["simulated"], env.has(Capability::Sim));
    assert_eq!(device["limits"]["max_qp"], ctx.attr().max_qp);
    assert_eq!(device["capabilities"]["iwarp"], env.has(Capability::Iwarp));
    let shown = &device["ports"][usize::from(port.port) - 1];
    assert_eq!(shown["state"], port.state.to_string());
    let gids = shown["gids"].as_array().expect("a list");
    assert_eq!(gids.len(), ctx.gids(port.port)?.len());
    let marked: Vec<_> = gids.iter().filter(|gid| gid["default"] == true).collect();
    assert_eq!(marked.len(), 1);
    assert_eq!(marked[0]["index"], ctx.default_gid(port.port)?.index);

    let text = info(env, None);
    let name = device["name"].as_str().expect("a name");
    for words in [&format!("device {name}"), "locked_memory_limit", " active\n", "default"] {
        assert!(text.contains(words), "{words} is not in: {text}");
    }
    Ok(())
}

// Scripts read these. A later release may add keys, and never takes one away.
test!(the_json_keeps_its_keys, Sim, Mlx5, !Memcheck, !Direct);
fn the_json_keeps_its_keys(env: &Env) -> Result {
    let report: Value = serde_json::from_str(&info(env, Some("--json")))?;
    for (path, expected) in [
        (
            "",
            "default_device devices environment error library locked_memory_limit version warnings",
        ),
        ("/library", "path rdma_core"),
        (
            "/devices/0",
            "board_id capabilities driver error fw_ver hw_ver limits name node_guid numa_node \
             pci_address ports simulated sys_image_guid vendor_id vendor_part_id",
        ),
        (
            "/devices/0/ports/0",
            "active_mtu error gids lid link_layer max_msg_sz max_mtu port rate_mbps sm_lid \
             speed_mbps state",
        ),
        ("/devices/0/ports/0/gids/0", "default gid index netdev type usable"),
        ("/devices/0/ports/0/pkeys/0", "default full_member index pkey"),
        ("/devices/0/ports/0/default_gid", "error index reason"),
        ("/devices/0/ports/0/default_pkey", "error index reason"),
        ("/devices/0/default_port", "error port reason"),
        ("/default_device", "error name reason"),
        (
            "/devices/0/capabilities",
            "atomics clock_khz comp_vectors flags iwarp odp_rc odp_uc odp_ud on_demand_paging \
             timestamps",
        ),
        (
            "/devices/0/limits",
            "max_ah max_cq max_cqe max_mr max_mr_size max_pd max_qp max_qp_init_rd_atom \
             max_qp_rd_atom max_qp_wr max_sge max_sge_rd max_srq max_srq_sge max_srq_wr",
        ),
    ] {
        let found = keys(report.pointer(path).expect(path));
        for key in expected.split(' ') {
            assert!(found.split(' ').any(|found| found == key), "{path} lacks {key}");
        }
    }
    Ok(())
}

test!(without_a_usable_device_it_says_why, Sim, Mlx5, !Memcheck, !Direct);
fn without_a_usable_device_it_says_why(env: &Env) -> Result {
    let (empty, library) = (env.scratch(), env.scratch().join("libibverbs-absent.so"));
    for (flags, variable, words) in [
        ("-d absent_9", ("SYSFS_PATH", &empty), "no usable RDMA device: "),
        ("", ("VERBS_IBVERBS_LIB", &library), "libibverbs-absent.so"),
        ("--sim mlx5 -d absent_9", ("TMPDIR", &empty), "absent_9"),
    ] {
        let run = |json| bare(env, &format!("info {flags} {json}")).envs([variable]).start();
        assert!(fails(run(""), 1, words).contains("locked_memory_limit"));
        let report: Value = serde_json::from_str(&fails(run("--json"), 1, words))?;
        assert_eq!(report["devices"], json!([]));
        assert!(report["error"].as_str().is_some_and(|reason| reason.len() > 10), "{report}");
    }
    Ok(())
}

test!(it_lists_every_device_and_port, Sim, Mlx5, !Memcheck, !Direct);
fn it_lists_every_device_and_port(env: &Env) -> Result {
    let output = bare(env, "--sim mlx5:link=roce:ports=2,efa info --json").succeed();
    let report: Value = serde_json::from_str(&output)?;
    let devices = report["devices"].as_array().expect("a list").iter();
    let mut ports: Vec<_> =
        devices.map(|device| device["ports"].as_array().map(Vec::len)).collect();
    ports.sort();
    assert_eq!(ports, [Some(1), Some(2)]);
    Ok(())
}

test!(it_explains_the_defaults_and_warns_of_what_will_bite, Sim, Infiniband, !Memcheck);
fn it_explains_the_defaults_and_warns_of_what_will_bite(env: &Env) -> Result {
    let low = libc::rlimit { rlim_cur: 32 << 10, rlim_max: 32 << 10 };
    // SAFETY: the pointer is to a live local.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &low) }, 0);
    let run = |flags| {
        let mut command =
            bare(env, &format!("--sim mlx5:pkeys=7fff,mlx5:pkeys=7fff+0+8001 {flags}"));
        command.env("VERBS_TRAFFIC_CLASS", "0x6a").env("VERBS_SERVICE_LEVEL", "\x1b[2J").succeed()
    };
    let report: Value = serde_json::from_str(&run("info --json"))?;
    let (good, bad) = (&report["environment"][0], &report["environment"][1]);
    assert_eq!(good, &json!({"name": "VERBS_TRAFFIC_CLASS", "value": "106", "error": null}));
    assert_eq!((&bad["name"], &bad["value"]), (&json!("VERBS_SERVICE_LEVEL"), &Value::Null));
    assert_eq!(report["default_device"]["name"], report["devices"][1]["name"]);
    let port = &report["devices"][1]["ports"][0];
    let full = json!({"index": 2, "pkey": 0x8001, "full_member": true, "default": true});
    assert_eq!((&port["pkeys"][1], &port["pkeys"][0]["default"]), (&full, &json!(false)));
    assert_eq!(report["warnings"].as_array().map(Vec::len), Some(3), "{}", report["warnings"]);

    let text = run("info");
    for words in [
        "the locked-memory limit is only 32 KiB",
        r#"VERBS_SERVICE_LEVEL is "\u{1b}[2J": give 0 to 15"#,
        "mlx5_0: port 1 has only limited memberships",
        "it is the first device that is active",
        "it is the only active port",
        "it is the first full membership",
        "0x8001",
    ] {
        assert!(text.contains(words), "{words} is not in: {text}");
    }
    assert!(!text.contains('\x1b'));
    Ok(())
}
