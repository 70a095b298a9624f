//! A region as text, for `--dump-code`.

use std::fmt::Write;

use iced_x86::{Decoder, DecoderOptions, Formatter};
use lifter::x86::{self, each, has, sized};

use super::region::{Recovery, Region, Trap};

/// Disassembles `region`, which is at `origin`, with its snapshots. `name` spells an original address.
pub fn listing(region: &Region, origin: u64, name: impl Fn(u64) -> String) -> String {
    let mut formatter = x86::formatter();
    let mut text = String::from("hot:\n");
    let mut snapshots = region.snapshots.iter().peekable();
    let mut traps = region.traps.iter().peekable();
    let code = &region.code[..region.tables];
    for instruction in Decoder::with_ip(64, code, origin, DecoderOptions::NONE) {
        let offset = (instruction.ip() - origin) as usize;
        if offset == region.cold {
            text.push_str("cold:\n");
        }
        let mut line = format!("  {:#x}  ", instruction.ip());
        formatter.format(&instruction, &mut line);
        if let Some(snapshot) = snapshots.next_if(|snapshot| snapshot.offset as usize == offset) {
            let original = name(region.addresses[usize::from(snapshot.address)]);
            let recovery = describe(&region.recoveries[usize::from(snapshot.recovery)]);
            line = format!("{line:64} ; {original}{recovery}");
        }
        if let Some((_, trap)) = traps.next_if(|trap| trap.0 as usize == offset) {
            line.push_str(match trap {
                Trap::Misfit { .. } => " trap:misfit",
                Trap::Demand { .. } => " trap:demand",
                Trap::Destination => " trap:destination",
            });
        }
        text.push_str(&line);
        text.push('\n');
    }
    text
}

fn describe(recovery: &Recovery) -> String {
    let mut text = String::new();
    for reg in each(!0) {
        let name = || format!("{:?}", sized(reg, 8)).to_lowercase();
        let pool = recovery.indices[usize::from(reg)];
        if has(recovery.borrowed, reg) {
            let _ = write!(text, " {}:borrowed", name());
        } else if pool != Recovery::NO_INDEX {
            let _ = write!(text, " {}:index({pool})", name());
        }
    }
    if recovery.flags_saved {
        text.push_str(" flags:saved");
    }
    text
}
