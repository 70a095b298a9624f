//! Finds a module's `syscall` instructions without running it.
//!
//! Their two bytes occur in data and inside other instructions too. Only those are taken that are
//! shown to be code, and one that can be shown to be neither keeps every pool wide.

use std::ffi::CString;
use std::ops::Range;

use analysis::reason::Reason;
use goblin::container::{Container, Ctx, Endian};
use goblin::elf::{Elf, SectionHeader};
use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction};
use lifter::elf::FileAddress;
use rustc_hash::FxHashSet;

use crate::host::modules::Module;
use crate::os::file;
use crate::os::pages::WINDOW;
use crate::program::Mapped;

/// How far code may run on past its unwind entry, as glibc's `clone` does into its system call.
const OVERRUN: u64 = 64;

pub fn system_calls(module: &Module) -> Result<Vec<u64>, Reason> {
    let mut found = Vec::new();
    for code in code_sections(module).unwrap_or_else(|| vec![module.text.clone()]) {
        let mut function = Function::default();
        for start in code.clone().step_by(WINDOW as usize) {
            let window = start..(start + WINDOW + 1).min(code.end);
            let offsets: Vec<_> =
                memchr::memmem::find_iter(module.code(window.clone()), b"\x0f\x05").collect();
            for offset in offsets {
                let address = window.start + offset as u64;
                let range = module
                    .function_at(address)
                    .unwrap_or(code.start..code.start);
                if range != function.range {
                    function = Function::decode(module, range, code.end);
                }
                found.extend(function.is_call_at(address)?.then_some(address));
            }
        }
    }
    Ok(found)
}

/// The parts of the module's executable segment that its file says are code.
fn code_sections(module: &Module) -> Option<Vec<Range<u64>>> {
    let path = CString::new(module.path.as_str()).ok()?;
    let file = file::with_descriptor(|| Mapped::open(&path))?;
    let header = Elf::parse_header(file.bytes()).ok()?;
    let context = Ctx::new(Container::Big, Endian::Little);
    let sections = SectionHeader::parse(
        file.bytes(),
        header.e_shoff as usize,
        header.e_shnum.into(),
        context,
    )
    .ok()?;
    let mut ranges = Vec::new();
    for section in sections.iter().filter(|section| section.is_executable()) {
        let start = module.bias.live(FileAddress(section.sh_addr)).0;
        if module.text.contains(&start) {
            ranges.push(
                start
                    ..start
                        .checked_add(section.sh_size)
                        .filter(|&end| end <= module.text.end)?,
            );
        }
    }
    // The path may lead to a newer file by now.
    let is_same = file::status_of(&path, 0)?.st_ino == module.inode;
    Some(ranges).filter(|ranges| is_same && !ranges.is_empty())
}

/// What an unwind entry covers.
#[derive(Default)]
struct Function {
    range: Range<u64>,
    /// The instructions that can be reached from its start by direct jumps.
    reached: Vec<Instruction>,
    /// All of it as one run of instructions, unless there are signs of data in it.
    whole: Option<Vec<Instruction>>,
}

impl Function {
    fn decode(module: &Module, range: Range<u64>, code_end: u64) -> Self {
        let decoder = |from: u64, to: u64| {
            Decoder::with_ip(64, module.code(from..to), from, DecoderOptions::NONE)
        };
        let end = (range.end + OVERRUN).min(code_end);
        let (mut reached, mut seen) = (Vec::new(), FxHashSet::default());
        let mut starts = Vec::from_iter((!range.is_empty()).then_some(range.start));
        while let Some(start) = starts.pop() {
            for instruction in decoder(start, end)
                .into_iter()
                .take_while(|it| seen.insert(it.ip()))
            {
                reached.push(instruction);
                let target = instruction.near_branch_target();
                starts.extend((range.start..end).contains(&target).then_some(target));
                let runs_on = match instruction.flow_control() {
                    FlowControl::Next | FlowControl::ConditionalBranch => true,
                    // A function may end in a call that never returns.
                    FlowControl::Call | FlowControl::IndirectCall => {
                        instruction.next_ip() < range.end
                    }
                    _ => false,
                };
                if !runs_on && instruction.code() != Code::Syscall {
                    break;
                }
            }
        }
        // glibc starts the entry of its signal trampoline a byte early, in the padding before it.
        let whole = [range.start, range.start + 1]
            .into_iter()
            .find_map(|start| {
                let all: Vec<_> = decoder(start, range.end).into_iter().collect();
                let shows_data = |it: &Instruction| {
                    let operand = it.ip_rel_memory_address();
                    it.is_invalid()
                        || it.is_ip_rel_memory_operand()
                            && range.contains(&operand)
                            && operand != range.start
                };
                (!all.iter().any(shows_data)).then_some(all)
            });
        Self {
            range,
            reached,
            whole,
        }
    }

    fn is_call_at(&self, address: u64) -> Result<bool, Reason> {
        let covering =
            |it: &&Instruction| (it.ip()..it.next_ip()).contains(&address) && !it.is_invalid();
        let instruction = self
            .reached
            .iter()
            .chain(self.whole.iter().flatten())
            .find(covering);
        let instruction = instruction.ok_or(Reason::UnpatchableSystemCall)?;
        Ok(instruction.ip() == address && instruction.code() == Code::Syscall)
    }
}
