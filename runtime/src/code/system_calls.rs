//! Makes `syscall` instructions traps. Those that a program uses get jumps when they are hit.

use analysis::reason::Reason;

use super::{Code, scan};

impl Code {
    /// Takes on the modules that are new, which no other thread can be running in yet. Their system
    /// calls have to be found now if the kernel will not report them when they run.
    pub fn watch_modules(&mut self, must_scan: bool) -> Result<(), Reason> {
        for module in self.modules.all.iter().filter(|module| !module.is_runtime) {
            if self.watched.contains(&module.text) {
                continue;
            }
            self.watched.push(module.text.clone());
            let found = if must_scan {
                scan::system_calls(module)?
            } else {
                Vec::new()
            };
            self.modules.visits.give_back();
            for address in found {
                let is_trap = self.patches.trap(module.text.clone(), address);
                is_trap.then_some(()).ok_or(Reason::UnpatchableSystemCall)?;
            }
        }
        Ok(())
    }

    /// The kernel has reported a system call at `address`. Where that cannot be written to, as in a
    /// sealed vDSO, it goes on reporting it.
    pub fn trap_system_call(&mut self, address: u64) -> Result<(), Reason> {
        let text = self
            .modules
            .at(address)
            .ok_or(Reason::GeneratedCode)?
            .text
            .clone();
        if self.instruction(address).code() != iced_x86::Code::Syscall {
            return Err(Reason::UnpatchableSystemCall);
        }
        if !self.patches.contains(address) {
            self.patches.trap(text, address);
        }
        Ok(())
    }
}
