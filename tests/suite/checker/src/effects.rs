//! What an instruction reads and writes, by its mnemonic.
//!
//! The emitter takes this from iced's tables. Capstone's own have too many gaps to stand against
//! those, so this follows the processor's manual.

use crate::decode::{Instruction, Operand, RAX, RBP, RCX, RDI, RDX, RSI, RSP, Regs};

/// A set of status flags.
pub type Flags = u8;

pub const CF: Flags = 1;
pub const PF: Flags = 2;
pub const AF: Flags = 4;
pub const ZF: Flags = 8;
pub const SF: Flags = 16;
pub const OF: Flags = 32;
pub const ALL_FLAGS: Flags = 63;
pub const FLAG_NAMES: [&str; 6] = ["CF", "PF", "AF", "ZF", "SF", "OF"];

/// By the psABI: rbx, rbp and r12 to r15; and rdi, rsi, rdx, rcx, r8 and r9.
pub const CALLEE_SAVED: Regs = 0xf028;
pub const ARGUMENTS: Regs = 0x03c6;
pub const CALLER_SAVED: Regs = !(CALLEE_SAVED | 1 << RSP);

/// Each condition, its opposite, and the flags that they read.
const CONDITIONS: [(&str, &str, Flags); 8] = [
    ("o", "no", OF),
    ("b", "ae", CF),
    ("e", "ne", ZF),
    ("be", "a", CF | ZF),
    ("s", "ns", SF),
    ("p", "np", PF),
    ("l", "ge", SF | OF),
    ("le", "g", SF | OF | ZF),
];

pub fn are_opposite(first: &str, second: &str) -> bool {
    (CONDITIONS.iter()).any(|it| (it.0, it.1) == (first, second) || (it.1, it.0) == (first, second))
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Effects {
    /// The registers whose value it needs, other than for an operand's address.
    pub reads: Regs,
    pub address: Regs,
    pub writes: Regs,
    pub loads: bool,
    pub stores: bool,
    pub flags_read: Flags,
    /// The flags that it may change, and those of them that it always does.
    pub flags_written: Flags,
    pub flags_killed: Flags,
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read,
    Write,
    Both,
}

impl Effects {
    pub fn of(instruction: &Instruction) -> Self {
        let mut effects = Self::default();
        if instruction.name == "nop" {
            return effects;
        }
        let first_two = operand_uses(instruction);
        for (position, operand) in instruction.operands.iter().enumerate() {
            effects.add(operand, *first_two.get(position).unwrap_or(&Use::Read));
        }
        if let ("xor" | "sub", [first @ Operand::Gpr(_, 4..), second]) =
            (instruction.name, &instruction.operands[..])
            && first == second
        {
            effects.reads = 0;
        }
        if instruction.name == "lea" || instruction.name.starts_with("prefetch") {
            effects.loads = false;
        }
        let (reads, writes) = implicit_registers(instruction);
        effects.reads |= reads;
        effects.writes |= writes;
        (effects.flags_read, effects.flags_written) = flags(instruction);
        let by_cl = is_shift(instruction.name)
            && instruction.operands.len() > 1
            && instruction.operands.last() == Some(&Operand::Gpr(RCX, 1));
        let may_do_nothing = by_cl || instruction.is_string() && instruction.repeats;
        effects.flags_killed = if may_do_nothing {
            0
        } else {
            effects.flags_written
        };
        effects
    }

    fn add(&mut self, operand: &Operand, usage: Use) {
        let (reg, size) = match *operand {
            Operand::Gpr(reg, size) => (reg, size),
            Operand::HighByte(reg) => (reg, 1),
            Operand::Memory(memory) => {
                self.address |= memory.registers();
                self.loads |= usage != Use::Write;
                self.stores |= usage != Use::Read;
                return;
            }
            _ => return,
        };
        // A write of one or two bytes keeps the others.
        self.reads |= Regs::from(usage != Use::Write || size < 4) << reg;
        self.writes |= Regs::from(usage != Use::Read) << reg;
    }
}

fn is_shift(name: &str) -> bool {
    matches!(
        name,
        "shl" | "sal" | "shr" | "sar" | "shld" | "shrd" | "rol" | "ror" | "rcl" | "rcr"
    )
}

fn operand_uses(instruction: &Instruction) -> [Use; 2] {
    let (name, count) = (instruction.name, instruction.operands.len());
    let first = match name {
        "xchg" | "xadd" => return [Use::Both; 2],
        "mulx" => return [Use::Write; 2],
        "imul" => [Use::Read, Use::Both, Use::Write][count - 1],
        "add" | "adc" | "sub" | "sbb" | "and" | "or" | "xor" | "inc" | "dec" | "neg" | "not"
        | "btc" | "btr" | "bts" | "bswap" | "bsf" | "bsr" | "adcx" | "adox" | "crc32"
        | "cmpxchg" | "cmpxchg8b" | "cmpxchg16b" | "lar" | "lsl" | "rdsspd" | "rdsspq" => Use::Both,
        "cmp" | "test" | "bt" | "push" | "mul" | "div" | "idiv" | "call" | "jmp" | "ldmxcsr"
        | "vldmxcsr" | "incsspd" | "incsspq" | "verr" | "verw" | "clflush" | "clflushopt"
        | "clwb" => Use::Read,
        _ if is_shift(name) || name.starts_with("cmov") => Use::Both,
        _ if instruction.is_string() && matches!(&name[..4], "scas" | "cmps") => Use::Read,
        _ if name.starts_with("prefetch") || name.contains("rstor") => Use::Read,
        _ if name.starts_with('f') => {
            let stores = ["fst", "fist", "fnst", "fbstp", "fnsave", "fxsave"];
            match stores.iter().any(|it| name.starts_with(it)) {
                true => Use::Write,
                false => Use::Read,
            }
        }
        _ => Use::Write,
    };
    [first, Use::Read]
}

/// Those that it reads and writes without naming them.
fn implicit_registers(instruction: &Instruction) -> (Regs, Regs) {
    let [a, c, d, b, sp, bp, si, di] = [RAX, RCX, RDX, 3, RSP, RBP, RSI, RDI].map(|reg| 1 << reg);
    let size = instruction.operands.first().map_or(0, Operand::size);
    let is_alone = instruction.operands.len() == 1;
    match instruction.name {
        name if instruction.is_string() => {
            let count = if instruction.repeats { c } else { 0 };
            let (pointers, read) = match &name[..4] {
                "movs" | "cmps" => (si | di, 0),
                // With a count of zero it keeps `rax`.
                "lods" => (si, if instruction.repeats { a } else { 0 }),
                _ => (di, 0),
            };
            (pointers | count | read, pointers | count)
        }
        "mul" | "imul" | "div" | "idiv" if is_alone && size == 1 => (a, a),
        "mul" | "imul" if is_alone && size > 2 => (a, a | d),
        "mul" | "imul" | "div" | "idiv" if is_alone => (a | d, a | d),
        "cbw" | "cwde" | "cdqe" | "lahf" | "cmpxchg" => (a, a),
        "cwd" => (a | d, d),
        "cdq" | "cqo" => (a, d),
        "sahf" => (a, 0),
        "mulx" => (d, 0),
        "xlatb" => (a | b, a),
        "push" | "pop" | "call" | "ret" | "pushf" | "pushfq" | "popf" | "popfq" => (sp, sp),
        "leave" => (bp, sp | bp),
        "enter" => (sp | bp, sp | bp),
        "cmpxchg8b" | "cmpxchg16b" => (a | b | c | d, a | d),
        "cpuid" => (a | c, a | b | c | d),
        "rdtsc" => (0, a | d),
        "rdtscp" => (0, a | c | d),
        "xgetbv" | "rdpkru" => (c, a | d),
        "wrpkru" => (a | c | d, 0),
        "syscall" => (a | ARGUMENTS & !c | 1 << 10, a | c | 1 << 11),
        "pcmpistri" | "vpcmpistri" => (0, c),
        "pcmpestri" | "vpcmpestri" => (a | d, c),
        "pcmpestrm" | "vpcmpestrm" => (a | d, 0),
        "maskmovq" | "maskmovdqu" | "vmaskmovdqu" => (di, 0),
        name if name.starts_with("xsave") || name.starts_with("xrstor") => (a | d, 0),
        _ => (0, 0),
    }
}

/// Those that it reads and those that it writes. One that is left undefined counts as written.
fn flags(instruction: &Instruction) -> (Flags, Flags) {
    let name = instruction.name;
    let condition = ["j", "set", "cmov"]
        .iter()
        .find_map(|it| name.strip_prefix(it));
    if let Some(found) =
        (CONDITIONS.iter()).find(|it| [Some(it.0), Some(it.1)].contains(&condition))
    {
        return (found.2, 0);
    }
    match name {
        _ if is_shift(name) && shifts_by_nothing(instruction) => (0, 0),
        "rol" | "ror" => (0, CF | OF),
        "rcl" | "rcr" => (CF, CF | OF),
        "adc" | "sbb" => (CF, ALL_FLAGS),
        "adcx" | "cmc" => (CF, CF),
        "adox" => (OF, OF),
        "clc" | "stc" => (0, CF),
        "inc" | "dec" => (0, ALL_FLAGS & !CF),
        "bt" | "btc" | "btr" | "bts" => (0, ALL_FLAGS & !ZF),
        "cmpxchg8b" | "cmpxchg16b" | "lar" | "lsl" | "verr" | "verw" => (0, ZF),
        "lahf" => (ALL_FLAGS & !OF, 0),
        "sahf" => (0, ALL_FLAGS & !OF),
        "pushf" | "pushfq" | "syscall" => (ALL_FLAGS, 0),
        "fcmovb" | "fcmovnb" => (CF, 0),
        "fcmove" | "fcmovne" => (ZF, 0),
        "fcmovbe" | "fcmovnbe" => (CF | ZF, 0),
        "fcmovu" | "fcmovnu" | "fcmovnp" => (PF, 0),
        "add" | "sub" | "cmp" | "neg" | "and" | "or" | "xor" | "test" | "mul" | "imul" | "div"
        | "idiv" | "xadd" | "cmpxchg" | "bsf" | "bsr" | "lzcnt" | "tzcnt" | "popcnt" | "andn"
        | "bextr" | "blsi" | "blsmsk" | "blsr" | "bzhi" | "popf" | "popfq" | "rdrand"
        | "rdseed" | "xtest" | "ptest" | "vptest" | "vtestps" | "vtestpd" => (0, ALL_FLAGS),
        _ if instruction.is_string() && matches!(&name[..4], "scas" | "cmps") => (0, ALL_FLAGS),
        _ if is_shift(name) || name.starts_with("kortest") || name.starts_with("ktest") => {
            (0, ALL_FLAGS)
        }
        _ if ["comi", "compi", "cmpistr", "cmpestr"]
            .iter()
            .any(|it| name.contains(it)) =>
        {
            (0, ALL_FLAGS)
        }
        _ => (0, 0),
    }
}

fn shifts_by_nothing(instruction: &Instruction) -> bool {
    let size = instruction.operands[0].size() as i64;
    let Some(Operand::Immediate(count)) = instruction.operands.last() else {
        return false;
    };
    let count = count & if size == 8 { 63 } else { 31 };
    count == 0 || matches!(instruction.name, "rcl" | "rcr") && count % (8 * size + 1) == 0
}
