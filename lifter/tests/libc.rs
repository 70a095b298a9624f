//! Lifts the whole of the system's libc, with capstone as the independent decoder.

use std::collections::BTreeSet;
use std::fs;

use capstone::prelude::*;
use capstone::{InsnGroupId, InsnGroupType};
use object::{Object, ObjectSection};
use ptrpress_lifter::Program;
use ptrpress_lifter::cfg::{Block, Callee, Cfg, Exit};
use ptrpress_lifter::ssa::Op;

fn libc() -> Vec<u8> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let mut paths = maps
        .lines()
        .filter_map(|line| line.split_whitespace().nth(5));
    fs::read(paths.find(|path| path.ends_with("/libc.so.6")).unwrap()).unwrap()
}

fn capstone() -> Capstone {
    let x86 = Capstone::new().x86().mode(arch::x86::ArchMode::Mode64);
    x86.detail(true).build().unwrap()
}

/// The target of a direct jump or call, as capstone reads it.
fn target(capstone: &Capstone, instruction: &capstone::Insn) -> Option<u64> {
    let relative = InsnGroupId(InsnGroupType::CS_GRP_BRANCH_RELATIVE as u8);
    let detail = capstone.insn_detail(instruction).unwrap();
    detail.groups().contains(&relative).then(|| {
        u64::from_str_radix(instruction.op_str().unwrap().trim_start_matches("0x"), 16).unwrap()
    })
}

fn successor(cfg: &Cfg, block: &Block, position: usize) -> u64 {
    cfg.blocks[block.successors[position] as usize].code.start
}

#[test]
fn lengths_and_branch_targets_agree_with_capstone() {
    let file = libc();
    let program = Program::parse(&file).unwrap();
    let capstone = capstone();
    let (mut compared, mut branches, mut unknown) = (0, 0, 0);
    for entry in program.functions() {
        let cfg = program.cfg(entry).unwrap();
        let function = program.lift(entry).unwrap();
        for block in &cfg.blocks {
            for ours in program.instructions(block.code.clone()) {
                let at = ours.ip();
                let theirs = capstone
                    .disasm_count(program.image().bytes_at(at), at, 1)
                    .unwrap();
                let Some(theirs) = theirs.first() else {
                    // capstone lacks some AVX-512 and CET instructions.
                    unknown += 1;
                    continue;
                };
                compared += 1;
                assert_eq!(ours.len(), theirs.len(), "length at {at:#x}");
                let Some(target) = target(&capstone, theirs) else {
                    assert_eq!(ours.near_branch_target(), 0, "at {at:#x}");
                    continue;
                };
                branches += 1;
                if theirs.mnemonic().unwrap().ends_with("call") {
                    let callee = function.insts.iter().find_map(|inst| match inst.op {
                        Op::Call(call) if inst.at == at => Some(call.callee),
                        _ => None,
                    });
                    assert_eq!(callee, Some(program.callee_at(target)), "call at {at:#x}");
                    if let Some(Callee::Function(callee)) = callee {
                        assert!(program.cfg(callee).is_some(), "callee of {at:#x}");
                    }
                    continue;
                }
                assert_eq!(
                    ours.next_ip(),
                    block.code.end,
                    "jump inside a block at {at:#x}"
                );
                assert_eq!(successor(cfg, block, 0), target, "jump at {at:#x}");
                if block.exit == Exit::Branch {
                    assert_eq!(
                        successor(cfg, block, 1),
                        block.code.end,
                        "branch at {at:#x}"
                    );
                }
            }
        }
    }
    assert!(
        compared > 200_000 && branches > 40_000,
        "{compared}, {branches}"
    );
    assert!(
        unknown * 100 < compared,
        "capstone knew too little: {unknown}"
    );
}

#[test]
fn functions_cover_the_text_section() {
    let file = libc();
    let program = Program::parse(&file).unwrap();
    let blocks = program
        .functions()
        .flat_map(|entry| &program.cfg(entry).unwrap().blocks);
    let lifted: BTreeSet<u64> = blocks
        .flat_map(|block| program.instructions(block.code.clone()))
        .map(|instruction| instruction.ip())
        .collect();
    let elf = object::File::parse(&*file).unwrap();
    let text = elf.section_by_name(".text").unwrap();
    let code: Vec<u64> = program
        .instructions(text.address()..text.address() + text.size())
        .filter(|instruction| instruction.mnemonic() != iced_x86::Mnemonic::Nop)
        .map(|instruction| instruction.ip())
        .collect();
    let missed = code.iter().filter(|at| !lifted.contains(at)).count();
    println!("{missed} of {} instructions are in no function", code.len());
    assert!(missed * 100 < code.len() * 2);
}

#[test]
fn every_function_verifies() {
    let file = libc();
    let program = Program::parse(&file).unwrap();
    assert!(program.functions().len() > 3000);
    for entry in program.functions() {
        ptrpress_lifter::verify(&program.lift(entry).unwrap()).unwrap();
    }
}

#[test]
fn the_verifier_notices_a_use_before_its_definition() {
    let file = libc();
    let program = Program::parse(&file).unwrap();
    let entry = program.image().symbols_named("malloc").next().unwrap();
    let mut function = program.lift(entry).unwrap();
    let add = function
        .values()
        .find(|&it| function[it].op == Op::Add)
        .unwrap();
    let position = function[add].operands.start as usize;
    function.operands[position] = add;
    let broken = ptrpress_lifter::verify(&function).unwrap_err();
    assert_eq!(broken.place, add.to_string());
}
