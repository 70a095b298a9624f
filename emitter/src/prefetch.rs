//! Starts loading a tree node's children while its key is compared.
//!
//! glibc puts a node's text beside the node, so a search misses the cache once on each level. In
//! pools the two are apart, and the misses would follow each other.

use analysis::layout::{Encoding, Field};
use iced_x86::{Code, Instruction};

use crate::effects::{Control, number};
use crate::flow::NodeId;
use crate::guard::Record;
use crate::versions::Emitter;
use crate::{Pass, PoolId};

/// How many instructions after the load of a key may choose the child.
const REACH: usize = 24;

impl Emitter<'_> {
    /// If the current instruction loads a search's key from `offset` in an object, prefetches the
    /// two children. `record` is the start of the object's record.
    pub fn prefetch_children(&mut self, pool: PoolId, offset: usize, record: Record) {
        let layout = self.generation(pool).layout;
        let is_key = self.node().instruction.code() == Code::Mov_r64_rm64
            && matches!(layout.overlapping(offset, 8), [key] if key.encoding == Encoding::Window);
        if !is_key || !self.options.has(Pass::Prefetch) {
            return;
        }
        let is_child = |field: &&Field| matches!(field.encoding, Encoding::Index { target, .. } if target == pool);
        let start = offset as i64 - self.node().instruction.memory_displacement64() as i64;
        let loaded = self.loads_after_call();
        let children: Vec<Field> = (layout.overlapping(0, layout.stride()).iter())
            .filter(is_child)
            .filter(|field| loaded.contains(&(field.start() as i64 - start)))
            .copied()
            .collect();
        if children.len() != 2 {
            return;
        }
        self.free_flags();
        let child = self.temporary();
        for field in children {
            self.snapshot();
            self.load_bytes(
                child,
                record.operand(field.record_offset.into()),
                field.bytes(),
            );
            // A prefetch never faults, so null and outliers need no test.
            self.index_to_record(child, child, pool);
            let address = Record::at(child).operand(0);
            self.encode(Instruction::with1(Code::Prefetcht0_m8, address));
        }
        self.release(child);
    }

    /// The displacements at which the code that soon follows a call reads through the current
    /// instruction's base register.
    fn loads_after_call(&self) -> Vec<i64> {
        let base = self.node().instruction.memory_base();
        let base_bit = number(base).map_or(0, |reg| 1 << reg);
        let mut loads = Vec::new();
        let mut queue: Vec<(NodeId, bool)> = Vec::new();
        if self.node().effects.writes & base_bit == 0 {
            queue.extend(self.node().next.map(|next| (next, false)));
        }
        for position in 0..REACH {
            let Some(&(id, called)) = queue.get(position) else {
                break;
            };
            let node = &self.flow.nodes[id];
            let reads = node.effects.operand.is_some_and(|operand| operand.reads);
            if called && reads && node.instruction.memory_base() == base {
                loads.push(node.instruction.memory_displacement64() as i64);
            }
            if node.effects.writes & base_bit == 0 {
                let calls = node.effects.control == Control::Call;
                let successors = [node.next, node.target.filter(|_| !calls)];
                queue.extend((successors.into_iter().flatten()).map(|to| (to, called || calls)));
            }
        }
        loads
    }
}
