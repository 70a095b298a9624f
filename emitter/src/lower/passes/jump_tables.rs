//! An indirect jump that stays in the region, so that its cases keep what the state knows.
//!
//! The program computes its target as ever, and a table of ours maps that address to its code.
//! Any other target gets the original jump, so the list of cases may be wrong.

use iced_x86::{MemoryOperand, Register};

use crate::lower::control::{self, checked};
use crate::lower::machine::{Machine, Path, Record};
use crate::output::asm;

/// Our table has an entry for each byte from the first case to the last.
const MAX_SPAN: u64 = 4096;
const JUMP_BYTES: u16 = 5;

/// Without a tested pointer to pass on, a case's patch gets there as quickly.
pub fn is_worthwhile(m: &Machine) -> bool {
    let cases = || m.node.cases.iter().map(|&case| m.inputs.node(case));
    let ends = cases().next().zip(cases().next_back());
    ends.is_some_and(|(first, last)| last.address() - first.address() < MAX_SPAN)
        && cases().any(|case| m.state.knows_any(case.before.bases))
}

pub fn jump(m: &mut Machine) -> Path {
    let first = m.inputs.node(m.node.cases[0]).address();
    // Each entry is an offset into a row of jumps, the first of which is for other targets.
    let mut offsets = Vec::new();
    for (number, &case) in (1..).zip(&m.node.cases) {
        offsets.resize((m.inputs.node(case).address() - first) as usize, 0);
        offsets.push(number * JUMP_BYTES);
    }
    let (span, table) = (offsets.len() as i32, m.out.table(offsets));

    m.restore(m.node.effects.inputs());
    m.free_flags();
    let [entry, start] = [(); 2].map(|()| m.temporary());
    let (jumps, otherwise) = (m.out.label(), m.cold(control::original));
    checked::load_destination(m, entry);
    let first = MemoryOperand::with_base_displ(Register::RIP, first as i64);
    m.out.load_address(start, first);
    asm!(m.out
        ; sub Rq(entry), Rq(start)
        ; cmp Rq(entry), span
        ; jae =>otherwise
        ; lea Rq(start), [=>table]
    );
    (m.out).load(entry, Record::at(start).indexed(entry, 2).operand(0), 2);
    asm!(m.out
        ; lea Rq(start), [=>jumps]
        ; add Rq(entry), Rq(start)
        ; jmp Rq(entry)
        ; =>jumps
        ; jmp =>otherwise
    );
    let state = m.state;
    for &case in &m.node.cases {
        m.state = state;
        let label = m.label_of(case);
        asm!(m.out; jmp =>label);
    }
    Path::Ended
}
