//! Compares the checker's description of instructions with iced's, on which the emitter relies.
//!
//! A difference would otherwise show only when a program happens to have that instruction.

use crate::decode::{Regs, decode};
use crate::effects::{AF, CF, Effects, Flags, OF, PF, SF, ZF};
use fastrand::Rng;
use iced_x86::{
    Decoder, DecoderOptions, Encoder, FlowControl, Instruction, InstructionInfoFactory, OpAccess,
    OpKind, RflagsBits,
};
use std::collections::{BTreeMap, BTreeSet};

const UNKNOWN: &str = "does not decode";

/// The starts of the names of the features that programs in the suite may use.
const FEATURES: &str = "INTEL X64 CMOV CX8 CMPXCHG16B FPU MMX SSE SSSE3 POPCNT LZCNT MOVBE ADX BMI \
    AES SHA PCLMULQDQ GFNI F16C AVX2 AVX512F AVX512VL AVX512BW AVX512DQ AVX512CD AVX512_VBMI AVX FMA";

/// Instructions for segments and descriptor tables.
const SYSTEM: &str = "Lar Lsl Lss Lfs Lgs Sgdt Sidt Sldt Smsw Str Verr Verw Enter Fldenv Fnstenv Frstor Fnsave Xlatb";

#[test]
fn effects_agree_with_iced() {
    let (mut rng, mut factory) = (Rng::with_seed(0), InstructionInfoFactory::new());
    let (mut forms, mut differences) = (BTreeSet::new(), BTreeMap::new());
    let mut counts = BTreeMap::new();
    for _ in 0..2_000_000 {
        let bytes = encoding(&mut rng);
        let theirs = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
        let count = counts.entry(theirs.code()).or_insert(0);
        *count += 1;
        if *count <= 200 && is_ordinary(&theirs) {
            forms.insert(theirs.code());
            if let Some(difference) = difference(&theirs, &mut factory) {
                differences.insert(theirs.code(), format!("{theirs}: {difference}"));
            }
        }
    }
    assert!(forms.len() > 3000, "only {} forms were tried", forms.len());
    // Those are aliases and idle prefixes. A region that has one is counted, and not checked.
    let unknown = differences
        .values()
        .filter(|it| it.ends_with(UNKNOWN))
        .count();
    differences.retain(|_, it| !it.ends_with(UNKNOWN));
    assert!(
        unknown < forms.len() / 100,
        "capstone lacks {unknown} forms"
    );
    assert!(differences.is_empty(), "{differences:#?}");
}

fn encoding(rng: &mut Rng) -> Vec<u8> {
    let no_second_source = if rng.bool() { 0x78 } else { 0 };
    let (map, noise) = (rng.u8(1..4), rng.u128(..).to_le_bytes());
    let mut bytes = match rng.u8(..3) {
        0 => vec![0xc4, noise[15] & 0xe0 | map, noise[14] | no_second_source],
        1 => vec![
            0x62,
            noise[15] & 0xf0 | map,
            noise[14] | no_second_source | 4,
            noise[13] | no_second_source & 8,
        ],
        _ => {
            let prefix: [&[u8]; 8] = [
                &[],
                &[],
                &[0x66],
                &[0xf2],
                &[0xf3],
                &[0xf0],
                &[0x66, 0xf0],
                &[0x66, 0xf3],
            ];
            let escape: [&[u8]; 5] = [&[], &[], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]];
            let rex = [rng.u8(0x40..0x50)];
            [
                prefix[rng.usize(..8)],
                &rex[..rng.usize(..2)],
                escape[rng.usize(..5)],
            ]
            .concat()
        }
    };
    bytes.extend(&noise[..13]);
    bytes
}

fn is_ordinary(instruction: &Instruction) -> bool {
    let is_listed = |feature: &iced_x86::CpuidFeature| {
        let name = format!("{feature:?}");
        FEATURES.split_whitespace().any(|it| match it {
            "INTEL" | "FPU" | "BMI" | "AVX512_VBMI" => name.starts_with(it),
            "SSE" => name.starts_with(it) && name != "SSE4A",
            _ => name == it,
        })
    };
    let mnemonic = format!("{:?}", instruction.mnemonic());
    let has_segment =
        (0..instruction.op_count()).any(|it| instruction.op_register(it).is_segment_register());
    instruction.flow_control() == FlowControl::Next
        && !instruction.is_privileged()
        && !has_segment
        && !instruction.is_vsib()
        && !instruction.has_segment_prefix()
        && !SYSTEM.split(' ').any(|it| it == mnemonic)
        && instruction.cpuid_features().iter().all(is_listed)
}

fn flags(bits: u32) -> Flags {
    use RflagsBits as Bits;
    let pairs = [
        (Bits::CF, CF),
        (Bits::PF, PF),
        (Bits::AF, AF),
        (Bits::ZF, ZF),
        (Bits::SF, SF),
        (Bits::OF, OF),
    ];
    pairs
        .iter()
        .filter(|it| bits & it.0 != 0)
        .map(|it| it.1)
        .sum()
}

fn difference(theirs: &Instruction, factory: &mut InstructionInfoFactory) -> Option<String> {
    // Encoded afresh, without the idle prefixes and bits that no assembler sets.
    let mut encoder = Encoder::new(64);
    let len = encoder.encode(theirs, 0).ok()? as u64;
    let bytes = encoder.take_buffer();
    let Some(ours) = decode(&bytes, 0).filter(|it| it.end == len) else {
        return Some(format!("{bytes:02x?} {UNKNOWN}"));
    };
    let (effects, info) = (Effects::of(&ours), factory.info(theirs));
    let (mut reads, mut writes): (Regs, Regs) = (0, 0);
    for used in info
        .used_registers()
        .iter()
        .filter(|it| it.register().is_gpr())
    {
        let bit = 1 << used.register().full_register().number();
        if used.access() != OpAccess::Write || used.register().size() < 4 {
            reads |= bit;
        }
        if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
            writes |= bit;
        }
    }
    let operand = (0..theirs.op_count()).find(|&it| theirs.op_kind(it) == OpKind::Memory);
    let operand = operand
        .map(|it| info.op_access(it))
        .filter(|it| !matches!(it, OpAccess::None | OpAccess::NoMemAccess));
    let our_operand = operand
        .and(ours.memory())
        .map(|it| (it.1.size, effects.loads, effects.stores));
    let their_operand = operand.map(|access| {
        let loads = !matches!(access, OpAccess::Write | OpAccess::CondWrite);
        (
            theirs.memory_size().size(),
            loads,
            !matches!(access, OpAccess::Read | OpAccess::CondRead),
        )
    });
    let found = (
        effects.reads | effects.address,
        effects.writes,
        effects.flags_read,
        effects.flags_written,
        our_operand,
    );
    let wanted = (
        reads,
        writes,
        flags(theirs.rflags_read()),
        flags(theirs.rflags_modified()),
        their_operand,
    );
    (found != wanted).then(|| format!("{} has {found:x?}, and for iced {wanted:x?}", ours.name))
}
