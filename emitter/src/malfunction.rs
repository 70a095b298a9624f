//! Plants a fault in a finished region, to show that the tests notice one.

use iced_x86::{Code, Decoder, DecoderOptions};
use lifter::x86;

use crate::output::Region;
use crate::program::Program;

/// Makes each load of a word that has shrunk to four bytes start one byte early, unless its
/// operand has no displacement to change. Every load from a record has a snapshot.
pub fn plant_wrong_offset(region: &mut Region, program: &dyn Program) {
    for snapshot in &region.snapshots {
        let original = x86::decode(program, region.addresses[usize::from(snapshot.address)]).0;
        let code = &mut region.code[snapshot.offset as usize..];
        let load = Decoder::new(64, code, DecoderOptions::NONE).decode();
        if (original.code(), load.code()) == (Code::Mov_r64_rm64, Code::Mov_r32_rm32)
            && load.memory_displ_size() == 1
        {
            code[load.len() - 1] = code[load.len() - 1].wrapping_sub(1);
        }
    }
}
