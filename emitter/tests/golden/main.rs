//! Each `.txt` file here is one case: what it shows, its settings, its assembly, and the listing
//! that the emitter must give. [`case`] explains the settings.
//!
//! `PTRPRESS_BLESS=1 cargo test -p ptrpress-emitter --test golden` writes the listings again.

mod case;

use std::fmt::Write;
use std::fs;
use std::path::Path;

use libtest_mimic::{Arguments, Failed, Trial};
use ptrpress_emitter::{Options, Pass, Region, emit, listing};

use case::Case;

const ORIGIN: u64 = 0x2000;
const ASSEMBLY: &str = "--- assembly\n";
const LISTING: &str = "--- listing\n";

fn main() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden");
    let mut trials = vec![];
    for path in fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()) {
        if path.extension().is_some_and(|it| it == "txt") {
            let name = path.file_stem().unwrap().to_string_lossy().into_owned();
            trials.push(Trial::test(name, move || check(&path)));
        }
    }
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    let missing: Vec<_> = (Pass::ALL.iter().map(|pass| format!("pass-{}", pass.0)))
        .filter(|name| trials.iter().all(|trial| trial.name() != name))
        .collect();
    trials.push(Trial::test("every_pass_has_a_case", move || {
        assert!(missing.is_empty(), "write {missing:?}");
        Ok(())
    }));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn check(path: &Path) -> Result<(), Failed> {
    let text = fs::read_to_string(path)?;
    let (input, expected) = text.split_once(LISTING).unwrap_or((&text, ""));
    let (settings, assembly) = input.split_once(ASSEMBLY).ok_or("no assembly")?;
    let case = Case::new(settings, assembly);
    let found = describe(&case, &case.options);

    // A pass's case must be one that the pass changes.
    let is_named = |name| path.ends_with(format!("pass-{name}.txt"));
    if let Some(&(name, pass)) = Pass::ALL.iter().find(|pass| is_named(pass.0)) {
        let mut options = case.options.clone();
        options.disabled.push(pass);
        assert!(describe(&case, &options) != found, "{name} does nothing");
    }

    if std::env::var_os("PTRPRESS_BLESS").is_some() {
        return Ok(fs::write(path, [input, LISTING, &found].concat())?);
    }
    let same = expected.lines().zip(found.lines());
    let line = input.lines().count() + 2 + same.take_while(|(a, b)| a == b).count();
    if found != expected {
        return Err(format!("{}:{line} differs from this:\n{found}", path.display()).into());
    }
    Ok(())
}

fn describe(case: &Case, options: &Options) -> String {
    let case = case.with_foresight(options);
    let region = emit(&case, &case.entries, ORIGIN, options).expect("everything is near");
    listing(&region, ORIGIN, |address| case.name_of(address)) + &tables(&region)
}

fn tables(region: &Region) -> String {
    let mut text = String::new();
    for (row, bytes) in region.code[region.tables..].chunks(32).enumerate() {
        let heading = if row == 0 { "tables:\n" } else { "" };
        let address = ORIGIN as usize + region.tables + 32 * row;
        write!(text, "{heading}  {address:#x} ").unwrap();
        for word in bytes.chunks(2) {
            write!(text, " {:x}", u16::from_le_bytes([word[0], word[1]])).unwrap();
        }
        text.push('\n');
    }
    text
}
