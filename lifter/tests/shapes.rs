//! Lifts builds of `shapes.c`: whole, stripped, without section headers, and damaged.

use std::fs;
use std::process::Command;

use object::{Object, ObjectSection};
use ptrpress_lifter::Program;
use ptrpress_lifter::cfg::{Callee, Exit};
use ptrpress_lifter::ssa::{Op, Variable};

fn build(flags: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("shapes");
    let mut gcc = Command::new("gcc");
    gcc.args(flags.split(' '))
        .arg("tests/shapes.c")
        .arg("-o")
        .arg(&output);
    assert!(gcc.status().unwrap().success());
    fs::read(output).unwrap()
}

/// Zeroes `e_shoff`, `e_shnum` and `e_shstrndx`, which takes the symbols with it.
fn without_sections(mut file: Vec<u8>) -> Vec<u8> {
    file[0x28..0x30].fill(0);
    file[0x3c..0x40].fill(0);
    file
}

fn entry(file: &[u8], name: &str) -> u64 {
    let program = Program::parse(file).unwrap();
    program.image().symbols_named(name).next().unwrap()
}

#[test]
fn control_flow_is_found_without_symbols_or_sections() {
    for flags in [
        "-O0 -fpie -pie",
        "-O2 -fpie -pie",
        "-O0 -fno-pie -no-pie",
        "-O2 -fno-pie -no-pie",
        "-O2 -fno-plt -fcf-protection",
        "-O2 -fno-asynchronous-unwind-tables",
        "-O2 -fno-pie -no-pie -fno-asynchronous-unwind-tables",
    ] {
        let whole = build(flags);
        let bare = without_sections(whole.clone());
        let program = Program::parse(&bare).unwrap();
        let blocks = |name| &program.cfg(entry(&whole, name)).expect(flags).blocks;

        let switch = blocks("dispatch").iter().find(|it| it.exit == Exit::Switch);
        assert_eq!(switch.expect(flags).successors.len(), 6, "{flags}");
        assert!(
            blocks("die").iter().all(|it| it.exit != Exit::Return),
            "{flags}"
        );
        // One stop is the call of `die`; the other, of `abort`, is in a `.cold` part at -O2.
        let stops = blocks("checked").iter().filter(|it| it.exit == Exit::Stop);
        let tail_call = Exit::TailCall(Callee::Function(entry(&whole, "dispatch")));
        assert_eq!(stops.count(), 2, "{flags}");
        let has_tail_call = blocks("checked").iter().any(|it| it.exit == tail_call);
        assert_eq!(has_tail_call, flags.contains("-O2"), "{flags}");
        for entry in program.functions() {
            ptrpress_lifter::verify(&program.lift(entry).unwrap()).unwrap();
        }
    }
}

#[test]
fn stack_slots_become_values() {
    let file = build("-O0");
    let program = Program::parse(&file).unwrap();
    let sum = program.lift(entry(&file, "sum")).unwrap();
    let count = |wanted: fn(&Op) -> bool| sum.insts.iter().filter(|it| wanted(&it.op)).count();
    assert_eq!(count(|op| matches!(op, Op::Load(_))), 1);
    assert_eq!(count(|op| matches!(op, Op::Store(_))), 0);
    assert_eq!(count(|op| matches!(op, Op::Phi(Variable::Slot(_)))), 2);
}

/// Lifts all of a file, and says whether it was accepted.
fn lifts(file: &[u8]) -> bool {
    let Ok(program) = Program::parse(file) else {
        return false;
    };
    for entry in program.functions() {
        let function = program.lift(entry).unwrap();
        ptrpress_lifter::verify(&function).unwrap();
        ptrpress_lifter::Listing(&program, &function).to_string();
    }
    true
}

#[test]
fn a_truncated_file_is_refused() {
    let file = build("-O2");
    let error = |length| Program::parse(&file[..length]).err().unwrap().to_string();
    assert_eq!(error(0), "not an ELF file");
    assert!(error(20).ends_with("the header is incomplete"));
    assert!(error(100).ends_with("the program headers are unreadable"));
    assert!(error(5000).ends_with("a segment ends past the end of the file"));
    for length in (0..file.len()).step_by(61) {
        lifts(&file[..length]);
    }
}

#[test]
fn damage_never_panics() {
    let rounds = std::env::var("PTRPRESS_FUZZ_ROUNDS").map_or(3000, |it| it.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for whole in [build("-O2"), build("-O0 -fno-pie -no-pie")] {
        let elf = object::File::parse(&*whole).unwrap();
        let mut regions = vec![(0, 0x400), (0, whole.len() as u64)];
        regions.extend(
            elf.sections()
                .filter_map(|it| it.file_range())
                .filter(|it| it.1 > 0),
        );
        let mut accepted = 0;
        for _ in 0..rounds {
            let mut file = match random.bool() {
                true => whole.clone(),
                false => without_sections(whole.clone()),
            };
            let (start, length) = regions[random.usize(..regions.len())];
            for _ in 0..random.usize(1..40) {
                let at = random.u64(start..start + length) as usize;
                let end = file.len().min(at + [1, 1, 4, 8][random.usize(..4)]);
                match random.u8(..4) {
                    0 => file[at..end].fill(0xff),
                    1 => file[at..end].fill(0),
                    _ => random.fill(&mut file[at..end]),
                }
            }
            accepted += usize::from(lifts(&file));
        }
        assert!(accepted > rounds / 4 && accepted < rounds, "{accepted}");
    }
}
