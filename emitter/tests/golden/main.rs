//! Each `.txt` file here is one case: what it shows, its settings, its assembly, and the listing
//! that the emitter must give. [`case`] explains the settings.
//!
//! `PTRPRESS_BLESS=1 cargo test -p ptrpress-emitter --test golden` writes the listings again.

mod case;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use libtest_mimic::{Arguments, Failed, Trial};
use ptrpress_emitter::{Emitted, Options, Pass, Region, Relocation, Target, emit_movable, listing};

use case::Case;

const BASE: u64 = 0x1000;
const SCRATCH: i32 = -0x400;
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
    let case = Case::new(settings, assembly, BASE, SCRATCH);
    check_moving(&case, settings, assembly);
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

/// A region's links and relocations must be all that differs when everything is somewhere else.
fn check_moving(case: &Case, settings: &str, assembly: &str) {
    let (bias, origin, scratch) = (0x5512_3456_7000, 0x5512_3498_7650, -0x12_3440);
    let other = Case::new(settings, assembly, BASE + bias, scratch);
    let mut moved = emit(case, ORIGIN, &case.options);
    let code = &mut moved.region.code;
    for link in &mut moved.links {
        if let Target::Exit(address) | Target::Data(address) = &mut link.target {
            *address += bias;
        }
        link.aim(code, |offset| origin + offset as u64).unwrap();
    }
    for &(at, relocation) in &moved.relocations {
        let (value, size) = match relocation {
            Relocation::Address(address) => (address + bias, 8),
            Relocation::Low(address) => (address + bias, 4),
            Relocation::High(address) => ((address + bias) >> 32, 4),
            Relocation::Scratch(offset) => ((scratch + offset) as u64, 4),
        };
        code[at..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
    }
    let fresh = emit(&other, origin, &other.options).region.code;
    assert!(*code == fresh, "a link or a relocation is missing");
}

fn emit(case: &Case, origin: u64, options: &Options) -> Emitted {
    let case = case.with_foresight(options);
    emit_movable(&case, &case.entries, origin, options).expect("everything is near")
}

fn describe(case: &Case, options: &Options) -> String {
    let (emitted, name) = (emit(case, ORIGIN, options), |at| case.name_of(at));
    let mut text = listing(&emitted.region, ORIGIN, name) + &tables(&emitted.region);
    for link in &emitted.links {
        if let Target::Exit(address) = link.target {
            writeln!(text, "exit to {}", name(address)).unwrap();
        }
    }
    for (address, why) in BTreeSet::from_iter(emitted.declined) {
        writeln!(text, "declined {}: {why:?}", name(address)).unwrap();
    }
    text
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
