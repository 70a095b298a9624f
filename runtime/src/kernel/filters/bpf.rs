//! What a seccomp filter may answer to a system call of which only some arguments are known.
//!
//! Classic BPF jumps only forwards, so one pass finds all that each instruction can be reached with.
//! Where a value is unknown both ways are taken, so the answers include every one that the kernel could give.

use std::collections::BTreeMap;
use std::mem::offset_of;

use libc::*;

/// From include/uapi/linux/audit.h.
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const DATA_BYTES: u32 = size_of::<seccomp_data>() as u32;
const NUMBER_AT: u32 = offset_of!(seccomp_data, nr) as u32;
const ARCHITECTURE_AT: u32 = offset_of!(seccomp_data, arch) as u32;
const ADDRESS_AT: u32 = offset_of!(seccomp_data, instruction_pointer) as u32;
const ARGUMENTS_AT: u32 = offset_of!(seccomp_data, args) as u32;
const LOAD_DATA: u32 = BPF_LD | BPF_W | BPF_ABS;

/// `None` is any value.
type Value = Option<u32>;

/// A `struct sock_filter`, as one word.
#[derive(Clone, Copy, PartialEq)]
pub struct Rule(pub u64);

impl Rule {
    fn code(self) -> u32 {
        (self.0 as u16).into()
    }

    fn skips(self, holds: bool) -> usize {
        ((self.0 >> if holds { 16 } else { 24 }) as u8).into()
    }

    fn constant(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

#[derive(Clone, Copy, Default)]
struct Machine {
    accumulator: Value,
    index: Value,
    memory: [Value; BPF_MEMWORDS as usize],
}

impl Machine {
    fn join(&mut self, other: &Self) {
        let join = |ours: &mut Value, theirs: Value| *ours = ours.filter(|&it| Some(it) == theirs);
        join(&mut self.accumulator, other.accumulator);
        join(&mut self.index, other.index);
        (self.memory.iter_mut().zip(other.memory)).for_each(|(ours, theirs)| join(ours, theirs));
    }
}

/// The arguments beyond those given may be anything.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub number: c_long,
    pub arguments: &'a [Option<u64>],
}

impl Question<'_> {
    fn word_at(self, offset: u32) -> Value {
        match offset {
            NUMBER_AT => Some(self.number as u32),
            ARCHITECTURE_AT => Some(AUDIT_ARCH_X86_64),
            _ => {
                let offset = offset.checked_sub(ARGUMENTS_AT)?;
                let argument = (*self.arguments.get(offset as usize / 8)?)?;
                Some((argument >> (8 * (offset % 8))) as u32)
            }
        }
    }
}

#[derive(PartialEq)]
pub struct Filter(pub Vec<Rule>);

impl Filter {
    /// Whether it asks where a call is made from.
    pub fn reads_address(&self) -> bool {
        let reads = |rule: &Rule| (ADDRESS_AT..ARGUMENTS_AT).contains(&rule.constant());
        self.0.iter().any(|it| it.code() == LOAD_DATA && reads(it))
    }

    /// Whether its action is sure to be one of these.
    pub fn always(&self, question: Question, actions: &[u32]) -> bool {
        let is_listed = |answer: u32| actions.contains(&(answer & SECCOMP_RET_ACTION_FULL));
        self.answers(question)
            .is_some_and(|answers| answers.into_iter().all(is_listed))
    }

    /// `None` if it could be anything, or the kernel would refuse the filter.
    fn answers(&self, question: Question) -> Option<Vec<u32>> {
        let start = Machine {
            accumulator: Some(0),
            index: Some(0),
            ..Machine::default()
        };
        let (mut waiting, mut answers) = (BTreeMap::from([(0, start)]), Vec::new());
        while let Some((position, mut machine)) = waiting.pop_first() {
            let rule: Rule = *self.0.get(position)?;
            let (code, constant) = (rule.code(), rule.constant());
            let (class, operation) = (code & 0x07, code & 0xf0);
            let operand = if code & BPF_X == 0 {
                Some(constant)
            } else {
                machine.index
            };
            let mut skips = [Some(0), None];
            match class {
                BPF_RET => {
                    let is_constant = code & BPF_A == 0;
                    answers.push(is_constant.then_some(constant).or(machine.accumulator)?);
                    skips[0] = None;
                }
                BPF_LD | BPF_LDX => {
                    let value = match code & !0x07 {
                        BPF_IMM => Some(constant),
                        BPF_LEN => Some(DATA_BYTES),
                        BPF_MEM => *machine.memory.get(constant as usize)?,
                        BPF_ABS => question.word_at(constant),
                        _ => return None,
                    };
                    match class {
                        BPF_LD => machine.accumulator = value,
                        _ => machine.index = value,
                    }
                }
                BPF_ST => *machine.memory.get_mut(constant as usize)? = machine.accumulator,
                BPF_STX => *machine.memory.get_mut(constant as usize)? = machine.index,
                BPF_MISC if code == BPF_MISC | BPF_TAX => machine.index = machine.accumulator,
                BPF_MISC if code == BPF_MISC | BPF_TXA => machine.accumulator = machine.index,
                BPF_ALU => {
                    // A division by zero ends the filter, with the answer 0.
                    if operation == BPF_DIV && operand.is_none_or(|it| it == 0) {
                        answers.push(0);
                        skips[0] = operand.is_none().then_some(0);
                    }
                    machine.accumulator = (machine.accumulator.zip(operand))
                        .and_then(|(left, right)| calculate(operation, left, right));
                }
                BPF_JMP if operation == BPF_JA => skips[0] = Some(constant as usize),
                BPF_JMP => {
                    let holds = (machine.accumulator.zip(operand))
                        .and_then(|(left, right)| compare(operation, left, right));
                    skips = [true, false].map(|way| (holds != Some(!way)).then(|| rule.skips(way)));
                }
                _ => return None,
            }
            for skip in skips.into_iter().flatten() {
                let next = waiting.entry(position + 1 + skip);
                next.or_insert(machine).join(&machine);
            }
        }
        Some(answers)
    }
}

fn calculate(operation: u32, left: u32, right: u32) -> Value {
    match operation {
        BPF_ADD => Some(left.wrapping_add(right)),
        BPF_SUB => Some(left.wrapping_sub(right)),
        BPF_MUL => Some(left.wrapping_mul(right)),
        BPF_DIV => left.checked_div(right),
        BPF_AND => Some(left & right),
        BPF_OR => Some(left | right),
        BPF_XOR => Some(left ^ right),
        // Kernels differ on longer shifts.
        BPF_LSH => left.checked_shl(right),
        BPF_RSH => left.checked_shr(right),
        BPF_NEG => Some(left.wrapping_neg()),
        _ => None,
    }
}

fn compare(operation: u32, left: u32, right: u32) -> Option<bool> {
    match operation {
        BPF_JEQ => Some(left == right),
        BPF_JGT => Some(left > right),
        BPF_JGE => Some(left >= right),
        BPF_JSET => Some(left & right != 0),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::sys;

    fn rule(code: u32, skips: [u8; 2], constant: u32) -> Rule {
        let skips = u16::from_le_bytes(skips);
        Rule(u64::from(code) | u64::from(skips) << 16 | u64::from(constant) << 32)
    }

    fn statement(code: u32, constant: u32) -> Rule {
        rule(code, [0; 2], constant)
    }

    /// Answers `getppid` with an error number that it works out from the arguments.
    fn random_filter(random: &mut fastrand::Rng) -> Filter {
        const LEN: u8 = 24;
        let mut rules = vec![
            statement(LOAD_DATA, NUMBER_AT),
            rule(BPF_JMP | BPF_JEQ, [1, 0], SYS_getppid as u32),
            statement(BPF_RET, SECCOMP_RET_ALLOW),
            statement(BPF_ST, 0),
            statement(BPF_STX, 1),
        ];
        for left in (0..LEN).rev() {
            let skips = [random.u8(..=left.min(3)), random.u8(..=left.min(3))];
            let (small, source) = (random.u32(1..8), BPF_X * random.u32(..2));
            let mut any = |codes: &[u32]| codes[random.usize(..codes.len())];
            let arithmetic = any(&[BPF_ADD, BPF_SUB, BPF_MUL, BPF_AND, BPF_OR, BPF_XOR]);
            let by_constant = any(&[BPF_DIV, BPF_LSH, BPF_RSH, BPF_NEG]);
            let comparison = any(&[BPF_JEQ, BPF_JGT, BPF_JGE, BPF_JSET]);
            let load = any(&[BPF_LD, BPF_LDX]) | any(&[BPF_IMM, BPF_LEN, BPF_MEM]);
            let other = any(&[BPF_ST, BPF_STX, BPF_MISC | BPF_TAX, BPF_MISC | BPF_TXA]);
            rules.push(match random.u8(..9) {
                0 => statement(LOAD_DATA, ARGUMENTS_AT + 4 * random.u32(..12)),
                1 | 2 => statement(BPF_ALU | arithmetic | source, small),
                3 => statement(BPF_ALU | by_constant, small),
                4 | 5 => rule(BPF_JMP | comparison | source, skips, small),
                6 => statement(load, small % 2),
                7 => statement(other, small % 2),
                _ => statement(BPF_JMP | BPF_JA, skips[0].into()),
            });
        }
        rules.extend([
            statement(BPF_ALU | BPF_AND, 0x7ff),
            statement(BPF_ALU | BPF_OR, SECCOMP_RET_ERRNO),
            statement(BPF_RET | BPF_A, 0),
        ]);
        Filter(rules)
    }

    /// A filter binds only the thread that installs it.
    fn kernels_answer(filter: &Filter, arguments: [u64; 6]) -> u32 {
        let program = [filter.0.len() as u64, filter.0.as_ptr() as u64];
        // SAFETY: `program` has the layout of a `sock_fprog`, and `getppid` ignores its arguments.
        let ask = || unsafe {
            assert_eq!(sys::call(SYS_prctl, [PR_SET_NO_NEW_PRIVS as u64, 1]), 0);
            let install = [SECCOMP_SET_MODE_FILTER.into(), 0, sys::address_of(&program)];
            assert_eq!(sys::call(SYS_seccomp, install), 0);
            SECCOMP_RET_ERRNO | -sys::call(SYS_getppid, arguments) as u32
        };
        std::thread::scope(|scope| scope.spawn(ask).join().unwrap())
    }

    #[test]
    fn agrees_with_the_kernel() {
        let (mut random, mut bounded) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..1000 {
            let filter = random_filter(&mut random);
            let arguments = [(); 6].map(|()| random.u64(..) & 0x7_0000_0007);
            let expected = kernels_answer(&filter, arguments);
            let answers = |arguments: [Option<u64>; 6]| {
                let (number, arguments) = (SYS_getppid, &arguments[..]);
                filter.answers(Question { number, arguments })
            };
            assert_eq!(answers(arguments.map(Some)), Some(vec![expected]));
            if let Some(possible) = answers(arguments.map(|it| random.bool().then_some(it))) {
                assert!(possible.contains(&expected));
                bounded += 1;
            }
        }
        assert!(bounded > 300);
    }

    #[test]
    fn what_may_go_wrong_is_not_allowed() {
        let question = Question {
            number: SYS_mmap,
            arguments: &[Some(1)],
        };
        let allows = |rules: &[Rule]| {
            let rules = [rules, &[statement(BPF_RET, SECCOMP_RET_ALLOW)]].concat();
            Filter(rules).always(question, &[SECCOMP_RET_ALLOW])
        };
        let divide_by = |at| {
            let divide = statement(BPF_ALU | BPF_DIV | BPF_X, 0);
            [statement(LOAD_DATA, at), statement(BPF_MISC, 0), divide]
        };
        assert!(allows(&divide_by(ARGUMENTS_AT)));
        assert!(!allows(&divide_by(ARGUMENTS_AT + 4)));
        assert!(!allows(&divide_by(ARGUMENTS_AT + 8)));
        assert!(!allows(&[statement(BPF_JMP | BPF_JA, u32::MAX)]));
        assert!(!allows(&[statement(BPF_ST, 16)]));
        assert!(!allows(&[statement(BPF_LD | BPF_B | BPF_IND, 0)]));
    }
}
