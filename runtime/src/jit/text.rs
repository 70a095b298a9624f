//! The program's own code: as it was, and as it is patched.

use std::collections::VecDeque;
use std::ops::Range;

use analysis::reason::Reason;
use analysis::site::Site;
use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Mnemonic};
use lifter::x86::{self, Control};

use super::patches::{JUMP_BYTES, Patches};
use super::{Declined, scan};
use crate::host::modules::Modules;
use crate::os::ranges;

/// How far back a place for a jump is looked for.
const LOOK_BACK: usize = 10;

#[derive(Default)]
pub struct Text {
    pub modules: Modules,
    pub patches: Patches,
    /// The segments whose system calls are watched.
    watched: Vec<Range<u64>>,
}

impl x86::Text for Text {
    fn read(&self, address: u64, bytes: &mut [u8; 15]) -> usize {
        let module = self.modules.at(address).filter(|module| !module.is_runtime);
        let live = module.map_or(&[][..], |module| module.code(address..address + 15));
        bytes[..live.len()].copy_from_slice(live);
        self.patches.undo_in(address, &mut bytes[..live.len()]);
        live.len()
    }
}

fn runs_on(instruction: &Instruction) -> bool {
    matches!(Control::of(instruction), Control::Next | Control::Branch)
}

impl Text {
    /// The program's own bytes in a part of a module.
    pub fn original(&self, range: Range<u64>) -> Vec<u8> {
        let code = self
            .modules
            .at(range.start)
            .map(|module| module.code(range.clone()));
        let mut bytes = code.unwrap_or_default().to_vec();
        self.patches.undo_in(range.start, &mut bytes);
        bytes
    }

    pub fn instruction(&self, address: u64) -> Instruction {
        x86::decode(self, address).0
    }

    /// The original instructions in `range`, as one run.
    pub fn instructions(&self, range: Range<u64>) -> Vec<Instruction> {
        let code = self.original(range.clone());
        Decoder::with_ip(64, &code, range.start, DecoderOptions::NONE)
            .into_iter()
            .collect()
    }

    pub fn function_around(&self, address: u64) -> Option<Range<u64>> {
        self.modules.at(address)?.function_around(address)
    }

    /// The few instructions before `address`, nearest first, if its function decodes cleanly to it.
    fn leading_to(&self, address: u64) -> Option<VecDeque<Instruction>> {
        let start = self.function_around(address)?.start;
        let mut recent = VecDeque::new();
        // An instruction that reaches past `address` is cut short, and so is invalid too.
        for instruction in Decoder::with_ip(
            64,
            &self.original(start..address),
            start,
            DecoderOptions::NONE,
        ) {
            recent.truncate(LOOK_BACK - 1);
            recent.push_front(Some(instruction).filter(|it| !it.is_invalid())?);
        }
        Some(recent)
    }

    /// The address that `site` names, if an instruction of a function starts there.
    pub fn locate(&self, site: &Site) -> Option<u64> {
        let address = self
            .modules
            .all
            .iter()
            .filter(|it| !it.is_runtime)
            .find_map(|it| it.locate(site))?;
        self.leading_to(address).map(|_| address)
    }

    /// The instructions that run straight into the one at `address`, itself included, in the order
    /// in which they are worth patching.
    pub fn ways_into(&self, address: u64) -> Vec<u64> {
        let recent = self.leading_to(address).unwrap_or_default();
        let before =
            (recent.iter().take_while(|it| runs_on(it))).filter(|it| it.code() != Code::Endbr64);
        let long = before.clone().find(|it| it.len() as u64 >= JUMP_BYTES);
        (long.map(Instruction::ip).into_iter())
            .chain([address])
            .chain(before.take(2).map(Instruction::ip))
            .collect()
    }

    /// Gives the instruction at `address` a jump. Returns the following ones that have become traps,
    /// which `is_thrifty` prefers to a page of its own for the trampoline.
    pub(super) fn set_jump(
        &mut self,
        address: u64,
        is_thrifty: bool,
    ) -> Result<Vec<u64>, Declined> {
        let module = self.modules.at(address).ok_or(Declined::NotInModule)?;
        let first = Some(self.instruction(address))
            .filter(emitter::can_emit)
            .ok_or(Declined::Unmovable)?;
        let (mut last, mut victims) = (first, Some(Vec::new()));
        while last.next_ip() < address + JUMP_BYTES
            && let Some(found) = &mut victims
        {
            // What follows a call or a jump is certain to be jumped to, if it is code at all.
            let is_reached = runs_on(&last);
            last = self.instruction(last.next_ip());
            found.push(last.ip());
            let is_movable = emitter::can_emit(&last) && last.code() != Code::Endbr64;
            victims = victims.filter(|_| is_reached && is_movable || self.is_padding(&last));
        }
        self.patches
            .set_jump(module, address, first.len() as u64, victims, is_thrifty)
    }

    /// Gives back the instruction at `address`, and those that its jump has made traps of.
    pub fn remove_patch(&mut self, address: u64) -> Result<(), Declined> {
        let module = self.modules.at(address).ok_or(Declined::NotInModule)?;
        let mut last = self.instruction(address);
        while last.next_ip() < address + JUMP_BYTES
            && let next = self.instruction(last.next_ip())
            && self.patches.contains(next.ip())
            && !self.patches.jumps_at(next.ip())
            && next.code() != Code::Syscall
        {
            last = next;
        }
        self.patches.remove_some(module, address..last.next_ip())
    }

    /// Whether the instruction at `address` is a system call, or runs straight into one.
    pub(super) fn leads_to_system_call(&self, address: u64) -> bool {
        let next = |it: &Instruction| runs_on(it).then(|| self.instruction(it.next_ip()));
        let line = std::iter::successors(Some(self.instruction(address)), next);
        line.take(4).any(|it| it.code() == Code::Syscall)
    }

    /// Filler between two functions, which nothing runs.
    fn is_padding(&self, instruction: &Instruction) -> bool {
        let function = || {
            self.modules
                .at(instruction.ip())?
                .function_at(instruction.ip())
        };
        matches!(instruction.mnemonic(), Mnemonic::Int3 | Mnemonic::Nop)
            && function()
                .is_some_and(|it| (it.end..it.end.next_multiple_of(16)).contains(&instruction.ip()))
    }

    /// Takes on the modules that are new, which no other thread can be running in yet. Their system
    /// calls have to be found now if the kernel will not report them when they run.
    pub fn watch_modules(&mut self, must_scan: bool) -> Result<(), Reason> {
        for module in self.modules.all.iter().filter(|module| !module.is_runtime) {
            if self.watched.contains(&module.text) {
                continue;
            }
            self.watched.push(module.text.clone());
            for address in if must_scan {
                scan::system_calls(module)?
            } else {
                Vec::new()
            } {
                (self.patches.trap(module, address)).or(Err(Reason::UnpatchableSystemCall))?;
            }
        }
        self.modules.visits.give_back();
        Ok(())
    }

    /// The kernel has reported a system call at `address`. Where that cannot be written to, as in a
    /// sealed vDSO, it goes on reporting it.
    pub fn trap_system_call(&mut self, address: u64) -> Result<(), Reason> {
        self.modules.notice(address);
        let module = self.modules.at(address).ok_or(Reason::GeneratedCode)?;
        if self.instruction(address).code() != Code::Syscall {
            return Err(Reason::UnpatchableSystemCall);
        }
        if !self.patches.contains(address) {
            _ = self.patches.trap(module, address);
        }
        Ok(())
    }

    /// A file that the program maps by itself can be a module too, though no loader has announced it.
    pub(super) fn is_watched(&self, range: &Range<u64>) -> bool {
        self.watched.iter().any(|text| ranges::overlap(text, range))
            || self.modules.has_code_in(range)
    }

    pub(super) fn unload(&mut self, range: &Range<u64>) {
        self.modules.visits.give_back();
        self.patches.unload(range);
        self.watched.retain(|text| !ranges::overlap(text, range));
        self.modules
            .all
            .retain(|module| !ranges::overlap(&module.text, range));
    }

    pub fn remove_patches(&mut self) {
        let texts = self.modules.all.iter().map(|module| module.text.clone());
        for text in std::mem::take(&mut self.watched).into_iter().chain(texts) {
            if self.patches.any_in(text.clone()) {
                self.patches.remove(text);
            }
        }
    }
}
