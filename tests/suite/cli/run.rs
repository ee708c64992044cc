//! `verbs --sim DEVICE run`.

use super::{bare, fails};
use crate::harness::{Env, Launch, Result, test};
use std::process::Command;

fn run(env: &Env, cache: &str, words: &str) -> Command {
    let mut command = bare(env, words);
    command.env("XDG_CACHE_HOME", env.scratch().join(cache));
    command.env("VERBS_SIM_FABRIC", env.sim().fabric().name());
    command
}

test!(
    a_program_and_its_children_get_the_devices,
    Sim,
    Mlx5,
    StockPrograms,
    !Memcheck,
    !Direct,
    !Emulated
);
fn a_program_and_its_children_get_the_devices(env: &Env) -> Result {
    for cache in ["cache", "a cache", "cache"] {
        let mut shell = run(env, cache, "--sim mlx5,efa run -- sh -c");
        let end = shell.arg("ibv_devinfo; exit 7").start().wait();
        assert_eq!((end.status.code(), &*end.stderr), (Some(7), ""));
        assert!(["mlx5_0", "efa_0"].iter().all(|name| end.stdout.contains(name)), "{}", end.stdout);
        // A damaged library is written again.
        for directory in env.scratch().join(cache).join("rdma-verbs").read_dir()? {
            std::fs::write(directory?.path().join("libverbs_sim_preload.so"), "")?;
        }
    }
    Ok(())
}

test!(what_cannot_be_run_is_named, Sim, Mlx5, !Memcheck, !Direct);
fn what_cannot_be_run_is_named(env: &Env) -> Result {
    std::fs::write(env.scratch().join("file"), "")?;
    for (cache, words, status, cause) in [
        ("cache", "run -- true", 2, "--sim"),
        ("cache", "--sim mlx5 run", 2, "<COMMAND>"),
        ("cache", "--sim mlx6 run -- true", 1, "`mlx6`"),
        ("cache", "--sim mlx5,gpu run -- true", 1, "needs the option pci"),
        ("cache", "--sim mlx5 run -- absent-program", 127, "absent-program"),
        ("cache", "--sim mlx5 run -- /", 126, "cannot run /"),
        ("file", "--sim mlx5 run -- true", 1, "XDG_CACHE_HOME"),
        ("a:b", "--sim mlx5 run -- true", 1, "XDG_CACHE_HOME"),
    ] {
        fails(run(env, cache, words).start(), status, cause);
    }
    Ok(())
}
