//! A case's profile by machine instruction: callgrind's counts beside objdump's listing.

use super::driver::Count;
use crate::shell::{Run, command};
use anyhow::Result;
use std::collections::BTreeMap;
use std::fs;

/// A function that costs a request less than this is named, and not listed.
const LISTED: f64 = 0.5;

/// By object file and function, how often the instruction at each address ran.
type Functions<'a> = BTreeMap<(&'a str, &'a str), BTreeMap<u64, u64>>;

/// The functions that ran, dearest first, each with those of its instructions that did.
pub fn listing(count: &Count) -> Result<String> {
    let profile = fs::read_to_string(&count.profile)?;
    let mut functions: Vec<_> = parse(&profile).into_iter().collect();
    functions.retain(|((_, name), _)| !name.starts_with("bench_"));
    functions.sort_by_key(|(_, runs)| std::cmp::Reverse(runs.values().sum::<u64>()));
    let mut text = String::new();
    for ((object, name), runs) in functions {
        let cost = runs.values().sum::<u64>() as f64 / count.requests;
        text += &format!("\n{cost:8.2}  {name}\n");
        let ends = runs.keys().next().zip(runs.keys().next_back());
        let Some((first, last)) = ends.filter(|_| cost >= LISTED) else { continue };
        let code = command("objdump --disassemble --demangle --no-show-raw-insn")
            .arg(format!("--start-address={first}"))
            .arg(format!("--stop-address={}", last + 16))
            .arg(object)
            .read()?;
        for (address, instruction) in code.lines().filter_map(|line| line.split_once(":\t")) {
            let address = address.trim();
            if let Some(&ran) = u64::from_str_radix(address, 16).ok().and_then(|at| runs.get(&at)) {
                text +=
                    &format!("{:12.2}  {address}  {instruction}\n", ran as f64 / count.requests);
            }
        }
    }
    Ok(text)
}

/// Reads callgrind's format, with neither names nor positions compressed.
fn parse(profile: &str) -> Functions<'_> {
    let (mut functions, mut object, mut name) = (Functions::new(), "", "");
    let mut lines = profile.lines();
    while let Some(line) = lines.next() {
        match line.split_once('=') {
            Some(("ob", value)) => object = value,
            Some(("fn", value)) => name = value,
            // The next line has the callee's cost, which is also given under the callee.
            Some(("calls", _)) => drop(lines.next()),
            _ => {
                if let Some((address, ran)) = cost(line) {
                    *functions.entry((object, name)).or_default().entry(address).or_default() +=
                        ran;
                }
            }
        }
    }
    functions
}

/// The address and the count in `0xADDRESS LINE COUNT`.
fn cost(line: &str) -> Option<(u64, u64)> {
    let mut fields = line.strip_prefix("0x")?.split(' ');
    Some((u64::from_str_radix(fields.next()?, 16).ok()?, fields.nth(1)?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_does_not_add_its_callee_to_the_caller() {
        let profile =
            "ob=a.so\nfn=post\n0x10 0 32\ncfn=ring\ncalls=1 0x80 0\n0x10 0 900\n0x14 0 2\n";
        let runs = BTreeMap::from([(0x10, 32), (0x14, 2)]);
        assert_eq!(parse(profile), Functions::from([(("a.so", "post"), runs)]));
    }
}
