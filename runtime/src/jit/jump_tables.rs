//! Guesses the cases of a `switch` in loaded code. Emitted code checks every target.

use super::Text;

const MAX_FUNCTION_BYTES: u64 = 32 << 10;
const MAX_ENTRIES: usize = 256;

/// The targets inside its own function of the indirect jump at `address`, in order.
pub fn cases(text: &Text, address: u64) -> Option<Vec<u64>> {
    let module = text
        .modules
        .at(address)
        .filter(|_| !text.instruction(address).is_ip_rel_memory_operand())?;
    let function =
        (module.function_around(address)).filter(|it| it.end - it.start <= MAX_FUNCTION_BYTES)?;
    let instructions = text.instructions(function.clone());
    let position = |address: u64| instructions.binary_search_by_key(&address, |it| it.ip());
    let (before, rest) = instructions.split_at(position(address).ok()?);
    let table = lifter::jump_table::find(&rest[0], before.iter().rev().copied())?;

    let entries = module.constants(table.address)?;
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
