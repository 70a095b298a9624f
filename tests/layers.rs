//! The shape of the emitter's and the runtime's source: layers whose imports point one way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const CRATES: [&str; 2] = ["emitter", "runtime"];
/// The most files that one type's `impl` blocks may be in.
const FEW: usize = 4;

/// Each source file's path inside the crate's `src`, and its text without comments.
fn sources(root: &Path, folder: &Path) -> Vec<(PathBuf, String)> {
    let paths = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| {
        if path.is_dir() {
            return sources(root, &path);
        }
        let text = fs::read_to_string(&path).unwrap();
        let code: Vec<&str> = text
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"))
            .collect();
        vec![(path.strip_prefix(root).unwrap().into(), code.join("\n"))]
    };
    paths.flat_map(read).collect()
}

fn sources_of(name: &str) -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(name).join("src");
    sources(&root, &root)
}

fn layer_of(path: &Path) -> String {
    let first = Path::new(path.iter().next().unwrap());
    first.file_stem().unwrap().to_str().unwrap().into()
}

fn first_word(text: &str) -> &str {
    text.trim_start()
        .split(|it: char| !it.is_alphanumeric() && it != '_')
        .next()
        .unwrap()
}

/// The first name of each path that follows a `prefix`, which may be a list in braces.
fn names_after<'a>(text: &'a str, prefix: &str) -> Vec<&'a str> {
    let mut names = Vec::new();
    for rest in text.split(prefix).skip(1) {
        let mut depth = 0;
        names.push(first_word(rest));
        for (at, character) in rest.char_indices().take_while(|_| rest.starts_with('{')) {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (character, depth) {
                (_, 0) => break,
                ('{' | ',', 1) => names.push(first_word(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    names
}

/// The layers that are in an import circle, or import one that is. A name that the crate's root
/// re-exports is an import of the root, which imports every layer that it names.
fn tangled(sources: &[(PathBuf, String)]) -> Vec<String> {
    let layers: BTreeSet<String> = sources.iter().map(|it| layer_of(&it.0)).collect();
    let mut imports = BTreeMap::<String, BTreeSet<&str>>::new();
    for (path, text) in sources {
        let (layer, depth) = (
            layer_of(path),
            path.iter().count() - usize::from(path.ends_with("mod.rs")),
        );
        // What follows is inside a module of its own, where `super` means something else.
        let outside_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let mut names = names_after(&text[..], " crate::");
        names.extend(names_after(text, "(crate::"));
        names.extend(names_after(
            outside_tests,
            &format!(" {}", "super::".repeat(depth)),
        ));
        let named = names.into_iter().filter(|it| !it.is_empty());
        let imported = imports.entry(layer.clone()).or_default();
        imported.extend(named.map(|name| if layers.contains(name) { name } else { "lib" }));
        imported.remove(layer.as_str());
    }
    imports.insert(
        "lib".into(),
        layers
            .iter()
            .map(String::as_str)
            .filter(|&it| it != "lib")
            .collect(),
    );
    while let Some(lowest) = imports
        .keys()
        .find(|it| imports[*it].iter().all(|it| !imports.contains_key(*it)))
        .cloned()
    {
        imports.remove(&lowest);
    }
    imports.into_keys().collect()
}

#[test]
fn imports_point_one_way() {
    for name in CRATES {
        assert_eq!(tangled(&sources_of(name)), [""; 0], "in {name}");
    }
}

#[test]
fn a_circle_would_be_noticed() {
    for (file, line) in [
        ("os/sys.rs", "use crate::{stats, engine::{self, Engine}};"),
        ("os/sys.rs", "let pool = crate::store::get(0);"),
        ("policy/mod.rs", "use super::store;"),
        ("policy/code.rs", "use crate::Exported;"),
    ] {
        let mut sources = sources_of("runtime");
        sources.push((file.into(), line.into()));
        assert!(
            tangled(&sources).contains(&layer_of(file.as_ref())),
            "{line}"
        );
    }
}

#[test]
fn a_types_methods_are_in_a_few_files_of_one_folder() {
    for name in CRATES {
        let (sources, mut files) = (sources_of(name), BTreeMap::<&str, BTreeSet<&Path>>::new());
        let defines = |text: &str, name: &str| {
            ["struct ", "enum "]
                .iter()
                .any(|it| names_after(text, it).contains(&name))
        };
        for (path, text) in &sources {
            for line in text
                .lines()
                .filter(|line| line.starts_with("impl") && !line.contains(" for "))
            {
                let name = first_word(line.split_once(' ').unwrap().1);
                // Two private types may have one name, and then each is beside its own definition.
                let is_homonym = defines(text, name)
                    && sources.iter().filter(|it| defines(&it.1, name)).count() > 1;
                files
                    .entry(name)
                    .or_default()
                    .extend((!is_homonym).then_some(path.as_path()));
            }
        }
        assert!(files.len() > 20, "{name} has only {files:?}");
        for (name, files) in files {
            let folders: BTreeSet<_> = files.iter().map(|it| it.parent()).collect();
            assert!(
                files.len() <= FEW && folders.len() <= 1,
                "{name} is in {files:?}"
            );
        }
    }
}
