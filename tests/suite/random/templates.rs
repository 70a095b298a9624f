//! The instructions with a memory operand that this CPU can run in a test.
//!
//! They come from decoding random bytes, so none is left out for not being thought of.

use super::pick;
use fastrand::Rng;
use iced_x86::{
    Code, CpuidFeature, Decoder, DecoderOptions, EncodingKind, FlowControl, Instruction,
    InstructionInfoFactory, Mnemonic, OpKind, Register,
};
use std::collections::BTreeMap;
use std::sync::LazyLock;

/// Instructions are drawn by class, or the thousands of vector forms would crowd out the rest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// What compilers emit most.
    Common,
    Integer,
    /// `movs`, `stos` and the other string instructions.
    Text,
    X87,
    Sse,
    Vex,
    Evex,
}

/// For each class, for each of its codes, some instructions with different registers and prefixes.
pub static TEMPLATES: LazyLock<BTreeMap<Class, Vec<Vec<Instruction>>>> = LazyLock::new(|| {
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
