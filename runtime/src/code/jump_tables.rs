//! Guesses the cases of a `switch` in loaded code. Emitted code checks every target.

use iced_x86::{Decoder, DecoderOptions, Instruction};

use super::{Code, modules};

const MAX_FUNCTION_BYTES: u64 = 32 << 10;
const MAX_ENTRIES: usize = 256;

impl Code {
    /// The targets inside its own function of the indirect jump at `address`, in order.
    pub(super) fn find_cases(&self, address: u64) -> Option<Vec<u64>> {
        (!self.instruction(address).is_ip_rel_memory_operand()).then_some(())?;
        let module = self.modules.at(address)?;
        let function = (module.function_at(address))
            .filter(|it| it.contains(&address) && it.end - it.start <= MAX_FUNCTION_BYTES)?;
        let code = self.original(function.clone());
        let decoder = Decoder::with_ip(64, &code, function.start, DecoderOptions::NONE);
        let instructions: Vec<Instruction> = decoder.into_iter().collect();
        let position = |address: u64| instructions.binary_search_by_key(&address, |it| it.ip());
        let (before, rest) = instructions.split_at(position(address).ok()?);
        let table = lifter::jump_table::find(&rest[0], before.iter().rev().copied())?;

        let data = (module.constants()).filter(|data| data.contains(&table.address))?;
        let entries = modules::memory(table.address..data.end);
        let mut cases: Vec<u64> = (table.loaded_targets(entries).take(MAX_ENTRIES))
            // Cases in a `.cold` part are passed over. One inside an instruction is another table's.
            .take_while(|&it| module.text.contains(&it))
            .filter(|it| function.contains(it))
            .take_while(|&it| position(it).is_ok())
            .collect();
        cases.sort_unstable();
        cases.dedup();
        Some(cases)
    }
}
