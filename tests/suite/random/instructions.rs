//! Random instructions with a memory operand, for the driver in `instructions.h` to run.
//!
//! Each is a template with a fresh addressing form, and the register values that aim it at an object.

use super::pick;
use super::templates::{Class, TEMPLATES};
use crate::harness::check::{Fate, check_tiered};
use crate::harness::compile::{Build, Family};
use crate::harness::launch::Job;
use crate::harness::words;
use anyhow::Result;
use fastrand::Rng;
use iced_x86::{Encoder, EncodingKind, Instruction, Mnemonic, OpKind, Register, RflagsBits};
use std::path::Path;

const POOLS: usize = 16;
/// Misfits widen a pool's fields, so only a few instructions share one.
const PER_POOL: usize = 3;

pub fn run(directory: &Path, rng: &mut Rng) -> Result<()> {
    let mut source = format!(
        "#define SEED {}\n#define PER_POOL {PER_POOL}\n",
        rng.u32(..)
    );
    source += include_str!("instructions.h");
    for pool in 0..POOLS {
        source += &format!("POOL({pool})\n");
    }
    let mut table = String::new();
    for number in 0..POOLS * PER_POOL {
        let (bytes, row) = std::iter::repeat_with(|| generate(rng))
            .flatten()
            .next()
            .expect("endless");
        source += &format!("STUBS({number}, \"{bytes}\")\n");
        table += &format!(
            "  {{maker{}, subject{number}, reference{number}, {row}}},\n",
            number / PER_POOL
        );
    }
    source += &format!("const struct instruction instructions[] = {{\n{table}  {{0}}\n}};\n");

    let (path, job) = (
        directory.join("program.c"),
        Job::new(directory.join("program"), ""),
    );
    std::fs::write(&path, source)?;
    Build::new(Family::Gcc, 1, rng.bool()).compile(&path, &[], &job.program)?;
    let options = format!(
        "--threshold 32K --index-bits {}",
        pick(rng, &[16, 24, 24, 32])
    );
    check_tiered(directory, &job, &words(&options), &Fate::AnyPool.into()).map(drop)
}

/// An instruction's bytes for `.byte`, and the rest of its `struct instruction`. `None` if the
/// choices cannot be encoded together.
fn generate(rng: &mut Rng) -> Option<(String, String)> {
    use Class::*;
    let class = pick(
        rng,
        &[
            Common, Common, Common, Integer, Integer, Integer, Text, X87, Sse, Sse, Vex, Evex,
        ],
    );
    let codes = TEMPLATES.get(&class)?;
    let templates = &codes[rng.usize(..codes.len())];
    let mut instruction = pick(rng, templates);

    let size = instruction.memory_size().size();
    let alignment = if must_be_aligned(&instruction) || rng.u8(..4) > 0 {
        size.next_power_of_two()
    } else {
        1
    };
    // Margins for rounding down to the alignment, and for strings and bit offsets.
    let offset = if class == Text {
        rng.usize(48..128)
    } else {
        rng.usize(0..128)
    } / alignment.min(16)
        * alignment.min(16);
    let offset = if alignment > 16 {
        offset.max(48)
    } else {
        offset
    };

    let mut presets = if class == Text {
        let (source, destination) = pick(
            rng,
            &[
                ("TARGET", "OTHER"),
                ("OTHER", "TARGET"),
                ("TARGET", "TARGET"),
                ("TARGET", "OUTSIDE"),
                ("OUTSIDE", "TARGET"),
            ],
        );
        vec![
            preset(Register::RSI, source, 0, 1),
            preset(Register::RDI, destination, pick(rng, &[0, 0, 1, 8]), 1),
            preset(Register::RCX, "CONSTANT", rng.i64(0..7), 1),
        ]
    } else {
        address(&mut instruction, offset as i64, rng)
    };
    let on_bit_string = matches!(
        instruction.mnemonic(),
        Mnemonic::Bt | Mnemonic::Bts | Mnemonic::Btr | Mnemonic::Btc
    ) && instruction.op1_kind() == OpKind::Register;
    if on_bit_string {
        // A bit offset in a register moves the access, which ptrpress answers by expanding the pool.
        let register = instruction.op1_register().full_register();
        if [instruction.memory_base(), instruction.memory_index()].contains(&register) {
            return None;
        }
        presets.push(preset(
            register,
            "CONSTANT",
            rng.i64(if offset < 16 { 0 } else { -100 }..300),
            1,
        ));
    }

    let mut encoder = Encoder::new(64);
    encoder.encode(&instruction, 0).ok()?;
    let bytes: Vec<_> = encoder
        .take_buffer()
        .iter()
        .map(|byte| format!("{byte:#04x}"))
        .collect();
    let expands = u8::from(on_bit_string);
    let (undefined, presets) = (undefined_flags(&instruction), presets.join(", "));
    Some((
        bytes.join(","),
        format!(
            "\"{instruction}\", {offset}, {alignment}, {undefined:#x}, {expands}, {{{presets}}}"
        ),
    ))
}

fn preset(register: Register, origin: &str, addend: i64, divisor: u32) -> String {
    format!("{{{origin}, {}, {addend}L, {divisor}}}", register.number())
}

/// Gives the instruction a random addressing form, and returns the presets that make it the target.
fn address(instruction: &mut Instruction, offset: i64, rng: &mut Rng) -> Vec<String> {
    let mut registers: Vec<_> = (0..16)
        .map(|number| Register::RAX + number as u32)
        .collect();
    registers.retain(|register| *register != Register::RSP);
    rng.shuffle(&mut registers);
    let (first, second) = (registers[0], registers[1]);
    let scale = pick(rng, &[1, 2, 4, 8]);
    // Most often the pointer is the object's start, as in compiled code.
    let displacement = match rng.u8(..6) {
        0 => 0,
        1 => rng.i64(-128..128),
        2 => rng.i64(-1 << 30..1 << 30),
        _ => offset,
    };
    // Objects are aligned to 16, so this leaves a multiple of 8 for a scaled register to supply.
    let congruent = (displacement & !7) + offset % 8;
    let none = Register::None;
    let (base, index, scale, displacement, presets) = match rng.u8(..10) {
        0 => (
            none,
            first,
            scale,
            congruent,
            vec![preset(first, "TARGET", -congruent, scale)],
        ),
        1 => (
            first,
            first,
            1,
            congruent,
            vec![preset(first, "TARGET", -congruent, 2)],
        ),
        2 => {
            let small = rng.i64(-64..64);
            let presets = vec![
                preset(first, "CONSTANT", small, 1),
                preset(second, "TARGET", -displacement - small, 1),
            ];
            (first, second, 1, displacement, presets)
        }
        3..6 => {
            let element = rng.i64(-2..6);
            let displacement = displacement - element * i64::from(scale);
            let addend = -displacement - element * i64::from(scale);
            (
                first,
                second,
                scale,
                displacement,
                vec![
                    preset(first, "TARGET", addend, 1),
                    preset(second, "CONSTANT", element, 1),
                ],
            )
        }
        _ => (
            first,
            none,
            1,
            displacement,
            vec![preset(first, "TARGET", -displacement, 1)],
        ),
    };
    instruction.set_memory_base(base);
    instruction.set_memory_index(index);
    instruction.set_memory_index_scale(scale);
    instruction.set_memory_displacement64(displacement as u64);
    // In iced, 1 asks for the shortest displacement that fits and 8 for four bytes.
    instruction.set_memory_displ_size(match (base, displacement) {
        (Register::None, _) => 8,
        (_, 0) => 0,
        _ => pick(rng, &[1, 1, 8]),
    });
    presets
}

/// Misaligned, these fault or take a bus lock.
fn must_be_aligned(instruction: &Instruction) -> bool {
    let name = format!("{:?}", instruction.mnemonic());
    instruction.has_lock_prefix()
        || name == "Xchg"
        || (instruction.encoding() == EncodingKind::Legacy
            && instruction.memory_size().size() == 16)
        || ["Vmova", "Vmovdqa", "Vmovnt"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
}

fn undefined_flags(instruction: &Instruction) -> u32 {
    use RflagsBits as Flag;
    let positions = [
        (Flag::CF, 0),
        (Flag::PF, 2),
        (Flag::AF, 4),
        (Flag::ZF, 6),
        (Flag::SF, 7),
        (Flag::OF, 11),
    ];
    // iced takes a rotation through the carry by a whole turn for none, but it spoils OF too.
    let turns = matches!(instruction.mnemonic(), Mnemonic::Rcl | Mnemonic::Rcr)
        && instruction.rflags_modified() == 0;
    let flags = instruction.rflags_undefined() | if turns { Flag::OF } else { 0 };
    let undefined = positions.iter().filter(|(flag, _)| flags & flag != 0);
    undefined.map(|(_, position)| 1 << position).sum()
}
