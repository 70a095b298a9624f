//! Finds every `syscall` instruction of every module, and makes it a trap.
//!
//! That costs a byte each and no emission. The few that a program uses get jumps when first hit.

use std::collections::VecDeque;

use analysis::reason::Reason;
use analysis::site::Site;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::Code;
use super::modules::{Module, memory};
use crate::sys;

/// How far back a call's number, or a place for a jump, is looked for.
const LOOK_BACK: usize = 10;

/// Decodes forwards from the start of a function.
struct Sweep {
    start: u64,
    next: u64,
    recent: VecDeque<Instruction>,
    /// Nothing so far has failed to decode.
    clean: bool,
}

impl Sweep {
    fn new(start: u64) -> Self {
        Self {
            start,
            next: start,
            recent: VecDeque::new(),
            clean: true,
        }
    }

    /// Says whether an instruction starts at `address`. `code` runs from `self.next` to it.
    fn advance(&mut self, code: &[u8], address: u64) -> bool {
        let mut decoder = Decoder::with_ip(64, code, self.next, DecoderOptions::NONE);
        while decoder.ip() < address && decoder.can_decode() {
            let instruction = decoder.decode();
            self.clean &= !instruction.is_invalid();
            self.recent.truncate(LOOK_BACK - 1);
            self.recent.push_front(instruction);
        }
        self.next = decoder.ip();
        self.next == address
    }
}

fn sets_number(instruction: &Instruction) -> bool {
    let to_rax = matches!(instruction.op0_register(), Register::EAX | Register::RAX);
    to_rax
        && match instruction.mnemonic() {
            Mnemonic::Mov => instruction
                .try_immediate(1)
                .map_or(instruction.op1_kind() == OpKind::Register, |number| {
                    number < 1024
                }),
            Mnemonic::Xor => instruction.op1_register() == Register::EAX,
            _ => false,
        }
}

fn find(module: &Module) -> Result<Vec<u64>, Reason> {
    let (mut found, mut sweep) = (Vec::new(), Sweep::new(module.text.start));
    for offset in memchr::memmem::find_iter(memory(module.text.clone()), b"\x0f\x05") {
        let address = module.text.start + offset as u64;
        let function = module
            .function_at(address)
            .unwrap_or(module.text.start..module.text.start);
        if function.start != sweep.start {
            sweep = Sweep::new(function.start);
        }
        if !sweep.advance(memory(sweep.next..module.text.end), address) {
            continue;
        }
        // Outside any function the bytes may be data, which must not be changed.
        let looks_real = sweep
            .recent
            .iter()
            .take_while(|instruction| !instruction.is_invalid())
            .any(sets_number);
        if function.contains(&address) || looks_real {
            found.push(address);
        } else if sweep.clean {
            return Err(Reason::UnpatchableSystemCall);
        }
    }
    Ok(found)
}

impl Code {
    /// Patches the modules that are new, which no other thread can be running in yet.
    pub fn watch_modules(&mut self) -> Result<(), Reason> {
        for module in self.modules.all.iter().filter(|module| !module.is_runtime) {
            if !self.watched.contains(&module.text) {
                let (found, text) = (find(module)?, &module.text);
                self.watched.push(text.clone());
                if !found.is_empty() {
                    self.patches
                        .set_traps(sys::page_down(text.start)..text.end, &found)
                        .ok_or(Reason::UnpatchableSystemCall)?;
                }
            }
        }
        Ok(())
    }

    /// The address that `site` names, if an instruction of a function starts there.
    pub fn locate(&self, site: &Site) -> Option<u64> {
        let holds = |module: &&Module| {
            module.name() == site.module
                && module
                    .text
                    .contains(&site.address.wrapping_add(module.bias))
        };
        let module = self
            .modules
            .all
            .iter()
            .filter(|module| !module.is_runtime)
            .find(holds)?;
        let address = site.address.wrapping_add(module.bias);
        let function = module
            .function_at(address)
            .filter(|function| function.contains(&address))?;
        let mut sweep = Sweep::new(function.start);
        (sweep.advance(
            &self.original(function.start..function.end.min(address + 15)),
            address,
        ) && sweep.clean)
            .then_some(address)
    }

    /// The instructions that run straight into the system call at `address`, itself included, in
    /// the order in which they are worth patching.
    pub fn ways_into(&self, address: u64) -> Vec<u64> {
        let start = self
            .modules
            .at(address)
            .and_then(|module| module.function_at(address))
            .map_or(address, |function| function.start);
        let mut sweep = Sweep::new(start);
        sweep.advance(&self.original(start..address), address);
        let runs_on = |instruction: &&Instruction| {
            matches!(
                instruction.flow_control(),
                FlowControl::Next | FlowControl::ConditionalBranch
            )
        };
        let before = sweep
            .recent
            .iter()
            .take_while(runs_on)
            .filter(|instruction| instruction.mnemonic() != Mnemonic::Endbr64);
        let long = before.clone().find(|instruction| instruction.len() >= 5);
        long.map(Instruction::ip)
            .into_iter()
            .chain([address])
            .chain(before.take(2).map(Instruction::ip))
            .collect()
    }
}
