//! `cargo xtask manual`: keeps the pages of `docs/` readable both on a git host and in rustdoc.
//!
//! A link to another file needs a different target in each. So pages use reference links, as in
//! `[text][cm#options]`. Each page ends with the definitions for a git host, and rustdoc reads those
//! of [`LINKS`] before them.

use crate::shell::root;
use anyhow::{Context, Result, ensure};
use regex_lite::{Captures, Regex};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;

const MODULES: &str = "src/manual.rs";
const LINKS: &str = "src/manual/links.md";
/// The pages that are of use only in a clone, and so are left out of rustdoc.
const FOR_CONTRIBUTORS: [&str; 4] = ["architecture", "coverage", "hardware", "testing"];

/// Targets from `docs/`, by their labels.
type Links = BTreeMap<String, String>;

/// With `check` it changes nothing, and fails if it would.
pub fn run(check: bool) -> Result<()> {
    let modules = read(MODULES)?;
    for example in stems("examples", ".rs")? {
        let is_listed = modules.split_whitespace().any(|word| word == example);
        ensure!(is_listed, "add examples/{example}.rs to `programs!` in {MODULES}");
    }
    let mut pages = stems("docs", ".md")?;
    pages.retain(|page| !FOR_CONTRIBUTORS.contains(&&**page));

    let (mut files, mut all) = (Vec::new(), Links::new());
    for page in &pages {
        let path = format!("docs/{page}.md");
        ensure!(modules.contains(&format!("= {path:?}")), "add {path} to `pages!` in {MODULES}");
        let (text, links) = with_references(&read(&path)?).context(path.clone())?;
        links.values().try_for_each(|target| require_target(target)).context(path.clone())?;
        all.extend(links);
        files.push((path, text));
    }
    let define = |(label, target): (&String, &String)| {
        format!("[{label}]: {}\n", in_rustdoc(target, &pages))
    };
    let definitions: String = all.iter().map(define).collect();
    files.push((
        LINKS.into(),
        format!("[//]: # (`cargo xtask manual` writes this file.)\n\n{definitions}\n"),
    ));

    for (path, text) in files {
        if read(&path).ok().as_ref() != Some(&text) {
            ensure!(!check, "the links of {path} are out of date: run `cargo xtask manual`");
            fs::write(root().join(path), text)?;
        }
    }
    Ok(())
}

fn read(path: &str) -> Result<String> {
    fs::read_to_string(root().join(path)).with_context(|| format!("cannot read {path}"))
}

/// The names of the files in `directory` that end in `suffix`, without that.
fn stems(directory: &str, suffix: &str) -> Result<BTreeSet<String>> {
    let names = fs::read_dir(root().join(directory))?.flatten().map(|entry| entry.file_name());
    Ok(names.filter_map(|name| Some(name.to_str()?.strip_suffix(suffix)?.to_owned())).collect())
}

/// The page with a reference for each link to another file, and their definitions at its end.
fn with_references(page: &str) -> Result<(String, Links)> {
    let definition = Regex::new(r"(?m)^\[([^\]]+)\]: (\S+)$\n?")?;
    // Code is matched too, so that nothing in it is taken for a link.
    let link = Regex::new(r"(?s:```.*?```)|`[^`\n]*`|\]\(([^#:)][^:)]*)\)|\]\[([^\]]+)\]")?;
    let pair = |found: Captures| (found[1].to_owned(), found[2].to_owned());
    let defined: Links = definition.captures_iter(page).map(pair).collect();
    let (body, mut links, mut undefined) = (definition.replace_all(page, ""), Links::new(), None);
    let body = link.replace_all(body.trim_end(), |found: &Captures| {
        let (label, target) = match (found.get(1), found.get(2)) {
            (Some(target), _) => {
                let label = target.as_str().trim_start_matches("../").replace(".md", "");
                (label, target.as_str())
            }
            (_, Some(label)) if defined.contains_key(label.as_str()) => {
                (label.as_str().to_owned(), &*defined[label.as_str()])
            }
            (_, label) => {
                undefined = undefined.take().or(label.map(|label| label.as_str().to_owned()));
                return found[0].to_owned();
            }
        };
        let reference = format!("][{label}]");
        links.insert(label, target.to_owned());
        reference
    });
    if let Some(label) = undefined {
        anyhow::bail!("[{label}] has no definition; write the link as [text](target)");
    }
    let definitions = links.iter().map(|(label, target)| format!("[{label}]: {target}\n"));
    let gap = if links.is_empty() { "" } else { "\n" };
    Ok((format!("{body}\n{gap}{}", definitions.collect::<String>()), links))
}

/// Fails unless the file exists, with the heading if the target names one.
fn require_target(target: &str) -> Result<()> {
    if target.contains("://") {
        return Ok(());
    }
    let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
    ensure!(root().join("docs").join(file).exists(), "the link to {target} leads to no file");
    let anchor_of = |heading: &str| {
        let mut words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.retain(|c| c.is_alphanumeric() || "-_".contains(c));
        words
    };
    let is_heading = |line: &str| line.starts_with('#') && anchor_of(line) == anchor;
    ensure!(
        anchor.is_empty() || read(&format!("docs/{file}"))?.lines().any(is_heading),
        "the link to {target} leads to no heading"
    );
    Ok(())
}

fn in_rustdoc(target: &str, pages: &BTreeSet<String>) -> String {
    let page = target.split_once(".md").filter(|(page, _)| pages.contains(*page));
    let example = target.strip_prefix("../examples/").and_then(|file| file.strip_suffix(".rs"));
    match (page, example.filter(|name| !name.contains('/'))) {
        _ if target.contains("://") => target.into(),
        // rustdoc copies no image, so it shows the text in its place.
        _ if target.ends_with(".svg") => "data:image/svg+xml,".into(),
        _ if target == "../examples" => "crate::manual::examples".into(),
        (Some((page, anchor)), _) => format!("crate::manual::{}{anchor}", page.replace('-', "_")),
        (_, Some(example)) => format!("crate::manual::examples::{example}"),
        _ => "crate::manual#in-the-repository".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_to_files_become_references_and_nothing_else_changes() {
        let kept = "[up](#top), [web](https://example.org), `a[0](b)`\n```\na[0][1]\n```";
        let page =
            format!("[`a`](cm.md#options) [b][old] {kept}\n\n[old]: efa.md\n[unused]: x.md\n");
        let expected = format!(
            "[`a`][cm#options] [b][old] {kept}\n\n[cm#options]: cm.md#options\n[old]: efa.md\n"
        );
        assert_eq!(with_references(&page).unwrap().0, expected);
        assert_eq!(with_references(&expected).unwrap().0, expected);
        assert!(with_references("[a][nowhere]").unwrap_err().to_string().contains("[nowhere]"));
    }

    #[test]
    fn a_link_to_a_missing_file_or_heading_is_refused() {
        assert!(require_target("architecture.md#providers-quirks").is_ok());
        assert!(require_target("architecture.md#absent").is_err());
        assert!(require_target("../examples/absent.rs").is_err());
    }
}
