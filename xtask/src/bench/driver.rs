//! Builds the contenders, and runs `verbs-bench` under callgrind and against the clock.

use super::plan::{Case, Name};
use crate::programs::target_dir;
use crate::rdma_core::{Variables, variables_for};
use crate::setup::{conda, packages};
use crate::shell::{Log, Run, cargo, command, root};
use anyhow::{Context, Result, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The C contenders: each one's family and path, and its file in `bench/c`.
const IN_C: [(&str, &str, &str); 3] =
    [("micro", "c", "micro.c"), ("workload", "c", "workload.c"), ("workload", "ring-c", "rings.c")];

pub struct Driver {
    /// For the contenders' libraries and the results, which stay until the next run.
    directory: PathBuf,
    program: PathBuf,
    variables: Variables,
}

/// What callgrind found of one case.
pub struct Count {
    /// Those of as many empty rounds are taken off.
    instructions: f64,
    pub requests: f64,
    pub profile: PathBuf,
}

impl Count {
    /// Instructions per request.
    pub fn each(&self) -> f64 {
        self.instructions / self.requests
    }
}

impl Driver {
    /// Builds what the rows need.
    pub fn build(rows: &[Name]) -> Result<Self> {
        packages::ensure(&[packages::HEADERS, packages::VALGRIND].concat())?;
        let (prefix, target) = (conda::rdma_core_65()?, target_dir()?);
        let directory = target.join("bench");
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fs::create_dir_all(directory.join("profiles"))?;

        eprintln!("xtask: building the benchmark");
        for (family, path, file) in IN_C {
            if rows.iter().any(|row| row.family() == family && (path == "c" || row.path == path)) {
                command("cc -O2 -Wall -Wextra -shared -fPIC -fno-plt -o")
                    .arg(directory.join(format!("{family}-{path}.so")))
                    .arg(root().join("bench/c").join(file))
                    .arg("-isystem")
                    .arg(prefix.join("include"))
                    .args(
                        ["ibverbs", "efa", "mlx5"]
                            .map(|lib| prefix.join(format!("lib/lib{lib}.so"))),
                    )
                    .run()?;
            }
        }
        cargo("build --quiet --release --package verbs-bench").run()?;
        if rows.iter().any(|row| row.path == "sideway") {
            packages::ensure(&[packages::CLANG, &[("cmake", "cmake"), ("make", "make")]].concat())?;
            let manifest = "--manifest-path bench/sideway/Cargo.toml";
            let mut build = cargo(&format!("build --quiet --release {manifest} --target-dir"));
            build.arg(target.join("sideway")).run()?;
            let library = target.join("sideway/release/librig_sideway.so");
            fs::copy(library, directory.join("micro-sideway.so"))?;
        }
        let mut variables = variables_for(&prefix);
        // libmlx5 would otherwise idle between polls on some CPU models.
        variables.insert("MLX5_STALL_CQ_POLL".into(), "0".into());
        Ok(Self { directory, program: target.join("release/verbs-bench"), variables })
    }

    /// Each case's profile is left in `profiles`, under its name.
    pub fn count(&self, cases: impl Iterator<Item = Case>) -> Result<BTreeMap<Case, Count>> {
        let cases: Vec<_> = cases.collect::<BTreeSet<_>>().into_iter().collect();
        eprintln!("xtask: counting the instructions of {} cases", cases.len());
        // Two processes share the work. Counts do not depend on what else is running.
        let (c, others): (Vec<_>, Vec<_>) =
            cases.into_iter().partition(|case| case.name.path == "c");
        std::thread::scope(|scope| {
            let in_c = scope.spawn(|| self.count_all(&c, "c"));
            let mut counts = self.count_all(&others, "others")?;
            counts.extend(in_c.join().expect("counting does not panic")?);
            Ok(counts)
        })
    }

    fn count_all(&self, cases: &[Case], group: &str) -> Result<BTreeMap<Case, Count>> {
        let mut valgrind = command("valgrind --quiet --tool=callgrind --dump-instr=yes");
        valgrind.args(["--compress-strings=no", "--compress-pos=no"]);
        valgrind.args(["--toggle-collect=bench_measured", "--toggle-collect=bench_pause"]);
        valgrind.args(["--dump-before=bench_counted"]);
        valgrind.arg(format!("--callgrind-out-file={group}")).arg(&self.program);
        let requests = self.run(&mut valgrind, "count", cases.chunks(1))?;
        let mut counts = BTreeMap::new();
        for (index, (case, requests)) in cases.iter().zip(requests).enumerate() {
            let [warm_up, rounds, empty] =
                [1, 2, 3].map(|part| self.directory.join(format!("{group}.{}", 3 * index + part)));
            let instructions = total(&rounds)? - total(&empty)?;
            ensure!(instructions > 0.0, "callgrind counted nothing for {case}");
            let profile = self.directory.join("profiles").join(case.to_string().replace('/', "-"));
            fs::rename(rounds, &profile)?;
            [warm_up, empty].iter().try_for_each(fs::remove_file)?;
            counts.insert(case.clone(), Count { instructions, requests, profile });
        }
        Ok(counts)
    }

    /// Nanoseconds per request. Adjacent cases that compete with each other take turns.
    pub fn time(&self, cases: impl Iterator<Item = Case>) -> Result<BTreeMap<Case, f64>> {
        let mut seen = BTreeSet::new();
        let cases: Vec<_> = cases.filter(|case| seen.insert(case.clone())).collect();
        eprintln!("xtask: timing {} cases, for about a third of a second each", cases.len());
        let groups = cases.chunk_by(|a, b| a.name.competes_with(&b.name));
        let times = self.run(&mut Command::new(&self.program), "time", groups)?;
        Ok(cases.into_iter().zip(times).collect())
    }

    /// Returns the number that the program prints for each case.
    fn run<'a>(
        &self,
        program: &mut Command,
        mode: &str,
        groups: impl Iterator<Item = &'a [Case]>,
    ) -> Result<Vec<f64>> {
        let groups: Vec<Vec<_>> =
            groups.map(|group| group.iter().map(Case::to_string).collect()).collect();
        let (output, log) = (Log::new()?, Log::new()?);
        program.arg(mode).arg(&self.directory).args(groups.iter().map(|group| group.join(",")));
        program.current_dir(&self.directory).envs(&self.variables);
        let status = program.stdout(output.stream()?).stderr(log.stream()?).start()?.wait()?;
        ensure!(status.success(), "verbs-bench failed ({status}):\n{}", log.text());
        let numbers = output.text().lines().map(str::parse).collect::<Result<Vec<_>, _>>()?;
        ensure!(numbers.len() == groups.concat().len(), "verbs-bench left cases out");
        Ok(numbers)
    }
}

/// The instructions in one of callgrind's files.
fn total(file: &Path) -> Result<f64> {
    let text = fs::read_to_string(file).with_context(|| file.display().to_string())?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
    Ok(total.context("callgrind wrote no total")?.trim().parse()?)
}
