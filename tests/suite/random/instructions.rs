//! Random instructions with a memory operand, for the driver in `instructions.h` to run.
//!
//! The instructions come from decoding random bytes, so none is left out for not being thought of.
//! Each gets a fresh addressing form, with the register values that aim it at an object.

use super::pick;
use crate::harness::check::{Fate, check};
use crate::harness::compile::{Build, Family};
use crate::harness::launch::Job;
use crate::harness::words;
use anyhow::Result;
use fastrand::Rng;
use iced_x86::{
    Code, CpuidFeature, Decoder, DecoderOptions, Encoder, EncodingKind, FlowControl, Instruction,
    InstructionInfoFactory, Mnemonic, OpKind, Register, RflagsBits,
};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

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
    let options = format!("--threshold 32K --index-bits {}", pick(rng, &[16, 32]));
    check(directory, &job, &words(&options), &Fate::AnyPool.into()).map(drop)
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

/// Instructions are drawn by class, or the thousands of vector forms would crowd out the rest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// What compilers emit most.
    Common,
    Integer,
    Text,
    X87,
    Sse,
    Vex,
    Evex,
}

/// For each class, for each of its codes, some instructions with different registers and prefixes.
static TEMPLATES: LazyLock<BTreeMap<Class, Vec<Vec<Instruction>>>> = LazyLock::new(|| {
    let mut rng = Rng::with_seed(0);
    let mut info = InstructionInfoFactory::new();
    let mut by_code = BTreeMap::<Code, Vec<Instruction>>::new();
    for _ in 0..1_500_000 {
        let instruction =
            Decoder::new(64, &random_encoding(&mut rng), DecoderOptions::NONE).decode();
        if is_testable(&instruction) {
            let known = by_code.entry(instruction.code()).or_default();
            let names_rsp = |operand| {
                instruction.op_kind(operand) == OpKind::Register
                    && instruction.op_register(operand).full_register() == Register::RSP
            };
            if known.len() < 64
                && !(0..instruction.op_count()).any(names_rsp)
                && !info.info(&instruction).used_memory().is_empty()
            {
                known.push(instruction);
            }
        }
    }
    let mut by_class = BTreeMap::<Class, Vec<_>>::new();
    for templates in by_code
        .into_values()
        .filter(|templates| !templates.is_empty())
    {
        by_class
            .entry(class_of(&templates[0]))
            .or_default()
            .push(templates);
    }
    by_class
});

/// Plausible prefixes, then noise.
fn random_encoding(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(24);
    // Many vector instructions require the bits of their second source register to be all ones.
    let unused_source = pick(rng, &[0, 0x78]);
    match rng.u8(..4) {
        0 => bytes.extend([
            0xc4,
            rng.u8(..) & 0xe0 | rng.u8(1..4),
            rng.u8(..) | unused_source,
        ]),
        1 => bytes.extend([
            0x62,
            rng.u8(..) & 0xf0 | rng.u8(1..4),
            rng.u8(..) | unused_source | 4,
            rng.u8(..) | unused_source & 8,
        ]),
        _ => {
            bytes.extend(pick::<&[u8]>(
                rng,
                &[
                    &[],
                    &[],
                    &[],
                    &[0x66],
                    &[0x66],
                    &[0xf2],
                    &[0xf3],
                    &[0xf0],
                    &[0x66, 0xf0],
                    &[0x66, 0xf3],
                ],
            ));
            bytes.extend(rng.bool().then(|| rng.u8(0x40..0x50)));
            bytes.extend(pick::<&[u8]>(
                rng,
                &[&[], &[], &[0x0f], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]],
            ));
        }
    }
    bytes.extend(rng.u128(..).to_le_bytes());
    bytes
}

fn is_testable(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let has_operand = if instruction.is_string_instruction() {
        instruction
            .op_kinds()
            .any(|kind| matches!(kind, OpKind::MemorySegRSI | OpKind::MemoryESRDI))
    } else {
        instruction.op_kinds().any(|kind| kind == OpKind::Memory)
            && instruction.memory_base().is_gpr64()
            && !instruction.is_vsib()
    };
    // These load or store the machine's own state, which random values would wreck.
    let is_about_state = matches!(
        instruction.mnemonic(),
        Ldmxcsr
            | Vldmxcsr
            | Fldcw
            | Fldenv
            | Fnstenv
            | Lar
            | Lsl
            | Verr
            | Verw
            | Lss
            | Lfs
            | Lgs
            | Sgdt
            | Sidt
            | Sldt
            | Smsw
            | Str
            | Xlatb
    ) || (0..instruction.op_count())
        .any(|operand| instruction.op_register(operand).is_segment_register());
    has_operand
        && !is_about_state
        && (1..=64).contains(&instruction.memory_size().size())
        && instruction.flow_control() == FlowControl::Next
        && !instruction.is_privileged()
        && !instruction.has_segment_prefix()
        && instruction
            .cpuid_features()
            .iter()
            .all(|feature| is_present(*feature))
}

fn class_of(instruction: &Instruction) -> Class {
    use Mnemonic::*;
    let feature = format!("{:?}", instruction.cpuid_features()[0]);
    match (instruction.encoding(), instruction.mnemonic()) {
        _ if instruction.is_string_instruction() => Class::Text,
        (
            _,
            Mov | Movzx | Movsx | Movsxd | Add | Sub | Cmp | Test | Movups | Movdqu | Movaps | Movq,
        ) => Class::Common,
        (EncodingKind::EVEX, _) => Class::Evex,
        _ if feature.starts_with("BMI") => Class::Integer,
        (EncodingKind::VEX, _) => Class::Vex,
        _ if feature.starts_with("FPU") => Class::X87,
        _ if ["SS", "MMX", "AES", "SHA", "PCLMUL", "GFNI"]
            .iter()
            .any(|prefix| feature.starts_with(prefix)) =>
        {
            Class::Sse
        }
        _ => Class::Integer,
    }
}

fn is_present(feature: CpuidFeature) -> bool {
    use CpuidFeature::*;
    macro_rules! detect {
        ($($feature:ident $name:tt)*) => {
            match feature {
                INTEL8086 | INTEL186 | INTEL286 | INTEL386 | INTEL486 | X64 | CMOV | CX8 => true,
                FPU | FPU287 | FPU387 | MMX | SSE | SSE2 => true,
                $($feature => is_x86_feature_detected!($name),)*
                _ => false,
            }
        };
    }
    detect! {
        SSE3 "sse3" SSSE3 "ssse3" SSE4_1 "sse4.1" SSE4_2 "sse4.2" POPCNT "popcnt" LZCNT "lzcnt"
        MOVBE "movbe" CMPXCHG16B "cmpxchg16b" ADX "adx" BMI1 "bmi1" BMI2 "bmi2" AES "aes" SHA "sha"
        PCLMULQDQ "pclmulqdq" GFNI "gfni" AVX "avx" AVX2 "avx2" FMA "fma" F16C "f16c"
        AVX512F "avx512f" AVX512VL "avx512vl" AVX512BW "avx512bw" AVX512DQ "avx512dq"
        AVX512CD "avx512cd" AVX512_VBMI "avx512vbmi" AVX512_VBMI2 "avx512vbmi2"
    }
}
