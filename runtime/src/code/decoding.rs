//! Finds where instructions start, by decoding their function from its first.

use analysis::site::Site;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

use super::Code;

/// How far back a place for a jump is looked for.
const LOOK_BACK: usize = 10;

impl Code {
    /// The few instructions before `address`, nearest first, if its function decodes cleanly to it.
    fn leading_to(&self, address: u64) -> Option<Vec<Instruction>> {
        let function =
            (self.modules.at(address)?.function_at(address)).filter(|it| it.contains(&address))?;
        let code = self.original(function.start..address);
        let mut recent = std::collections::VecDeque::new();
        // An instruction that reaches past `address` is cut short, and so is invalid too.
        for instruction in Decoder::with_ip(64, &code, function.start, DecoderOptions::NONE) {
            recent.truncate(LOOK_BACK - 1);
            recent.push_front(Some(instruction).filter(|it| !it.is_invalid())?);
        }
        Some(recent.into())
    }

    /// The address that `site` names, if an instruction of a function starts there.
    pub fn locate(&self, site: &Site) -> Option<u64> {
        let named = self
            .modules
            .all
            .iter()
            .filter(|it| !it.is_runtime && it.name() == site.module);
        let mut addresses = named.map(|it| (it, site.address.wrapping_add(it.bias)));
        let (_, address) = addresses.find(|(module, address)| module.text.contains(address))?;
        self.leading_to(address).map(|_| address)
    }

    /// The instructions that run straight into the one at `address`, itself included, in the order
    /// in which they are worth patching.
    pub fn ways_into(&self, address: u64) -> Vec<u64> {
        let runs_on = |it: &&Instruction| {
            matches!(
                it.flow_control(),
                FlowControl::Next | FlowControl::ConditionalBranch
            )
        };
        let recent = self.leading_to(address).unwrap_or_default();
        let before =
            (recent.iter().take_while(runs_on)).filter(|it| it.mnemonic() != Mnemonic::Endbr64);
        let long = before.clone().find(|instruction| instruction.len() >= 5);
        (long.map(Instruction::ip).into_iter())
            .chain([address])
            .chain(before.take(2).map(Instruction::ip))
            .collect()
    }
}
