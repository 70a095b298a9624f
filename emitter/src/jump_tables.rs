//! An indirect jump that stays in the region, so that its cases keep what the state knows.
//!
//! The program computes its target as ever, and a table of ours maps that address to its code.
//! Any other target gets the original jump, so the list of cases may be wrong.

use iced_x86::{Code, Instruction, MemoryOperand, Register};

use crate::effects::{each, sized};
use crate::versions::{Emitter, Path, asm};

/// Our table has an entry for each byte from the first case to the last.
const MAX_SPAN: u64 = 4096;
const JUMP_BYTES: u16 = 5;

impl Emitter<'_> {
    /// Without a tested pointer to pass on, a case's patch gets there as quickly.
    pub fn has_cases_to_emit(&self) -> bool {
        let node = self.node();
        let address = |&case: &usize| self.flow.nodes[case].address();
        let ends = (node.cases.first().map(address)).zip(node.cases.last().map(address));
        let bases = (node.cases.iter()).fold(0, |all, &it| all | self.flow.nodes[it].before.bases);
        ends.is_some_and(|(first, last)| last - first < MAX_SPAN)
            && each(bases).any(|reg| self.state.object_of(reg).is_some())
    }

    pub fn jump_table(&mut self) -> Path {
        let (node, nodes) = (self.node(), &self.flow.nodes);
        let first = nodes[node.cases[0]].address();
        // Each entry is an offset into a row of jumps, the first of which is for other targets.
        let mut offsets = Vec::new();
        for (number, &case) in (1..).zip(&node.cases) {
            offsets.resize((nodes[case].address() - first) as usize, 0);
            offsets.push(number * JUMP_BYTES);
        }

        self.restore(node.effects.reads | node.effects.address);
        self.free_flags();
        let [entry, start] = [(); 2].map(|()| self.temporary());
        let (table, jumps, otherwise) = (self.label(), self.label(), self.cold(Self::original));
        self.load_destination(entry);
        let first = MemoryOperand::with_base_displ(Register::RIP, first as i64);
        self.encode(Instruction::with2(Code::Lea_r64_m, sized(start, 8), first));
        asm!(self
            ; sub Rq(entry), Rq(start)
            ; cmp Rq(entry), offsets.len() as i32
            ; jae =>otherwise
            ; lea Rq(start), [=>table]
        );
        let lookup = MemoryOperand::with_base_index_scale(sized(start, 8), sized(entry, 8), 2);
        self.load_bytes(entry, lookup, 2);
        asm!(self
            ; lea Rq(start), [=>jumps]
            ; add Rq(entry), Rq(start)
            ; jmp Rq(entry)
            ; =>jumps
            ; jmp =>otherwise
        );
        self.tables.push((table, offsets));
        let state = self.state;
        for &case in &node.cases {
            self.state = state;
            let label = self.label_of(case);
            asm!(self; jmp =>label);
        }
        Path::Ended
    }
}
