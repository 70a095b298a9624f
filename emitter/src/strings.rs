//! String instructions. Compilers clear a new object with `rep stos`, so that has a path of its own.

use iced_x86::{Mnemonic, OpKind};

use crate::clearing::Clearing;
use crate::descriptors::{Repeat, Request, StringOperation, at};
use crate::effects::{Reg, sized};
use crate::versions::{Emitter, Path, asm};

const RAX: Reg = 0;
const RSI: Reg = 6;
const RDI: Reg = 7;
const MAX_CLEARINGS: usize = 4;

impl Emitter<'_> {
    fn operation(&self) -> StringOperation {
        use Mnemonic::*;
        match self.node().instruction.mnemonic() {
            Movsb | Movsw | Movsd | Movsq => StringOperation::Move,
            Stosb | Stosw | Stosd | Stosq => StringOperation::Store,
            Lodsb | Lodsw | Lodsd | Lodsq => StringOperation::Load,
            Scasb | Scasw | Scasd | Scasq => StringOperation::Scan,
            _ => StringOperation::Compare,
        }
    }

    pub fn string_instruction(&mut self) -> Path {
        let node = self.node();
        self.restore(node.effects.reads);
        self.free_flags();
        let mut clearings = Vec::new();
        let clears =
            self.operation() == StringOperation::Store && node.instruction.has_rep_prefix();
        for target in self
            .program
            .fact(node.address())
            .filter(|_| clears)
            .iter()
            .flat_map(|fact| &fact.targets)
        {
            let (offset, stride) = (
                usize::from(target.offsets[0]),
                self.program.stride(target.pool),
            );
            // A plan does not give the length, which is then likely to reach the object's end.
            let lens = if target.extent > 0 {
                vec![target.extent as usize]
            } else {
                vec![
                    stride.saturating_sub(offset),
                    stride.saturating_sub(offset + 8),
                ]
            };
            let element = node.instruction.memory_size().size();
            clearings.extend(
                lens.into_iter()
                    .filter(|len| len.is_multiple_of(element))
                    .filter_map(|len| self.clearing(target.pool, offset, len)),
            );
        }
        clearings.truncate(MAX_CLEARINGS);
        self.clear(clearings)
    }

    fn clear(&mut self, mut clearings: Vec<Clearing>) -> Path {
        self.pinned = self.node().effects.uses();
        let Some(clearing) = clearings.pop() else {
            return self.slow_string();
        };
        let (pool, offset, len) = (clearing.pool, clearing.offset, clearing.len);
        let (record, size) = (
            self.temporary(),
            self.node().instruction.memory_size().size(),
        );
        let otherwise = self.cold(move |emitter| emitter.clear(clearings));
        let test = if size == 8 {
            iced_x86::Code::Test_rm64_r64
        } else {
            iced_x86::Code::Test_rm32_r32
        };
        self.encode(iced_x86::Instruction::with2(
            test,
            sized(RAX, size.max(4)),
            sized(RAX, size.max(4)),
        ));
        asm!(self
            ; jnz =>otherwise
            ; cmp rcx, (len / size) as i32
            ; jne =>otherwise
            // The cheapest way to learn the direction flag is to take one step.
            ; mov Rq(record), rdi
            ; mov edi, at::ZERO
            ; scasb
            ; cmp edi, at::ZERO
            ; mov rdi, Rq(record)
            ; jb =>otherwise
            ; sub Rq(record), offset as i32
        );
        self.test_object(record, pool, otherwise);
        self.store_zeros(&clearing, record);
        asm!(self; add rdi, len as i32; xor ecx, ecx);
        self.finish()
    }

    fn slow_string(&mut self) -> Path {
        let node = self.node();
        let instruction = &node.instruction;
        let repeat = match (
            instruction.has_repe_prefix(),
            instruction.has_repne_prefix(),
        ) {
            (true, _) => Repeat::WhileEqual,
            (_, true) => Repeat::WhileUnequal,
            _ => Repeat::Once,
        };
        let request = Request::String {
            operation: self.operation(),
            size: instruction.memory_size().size() as u8,
            repeat,
        };
        let address = self.temporary();
        let hidden = self.cold(move |emitter| {
            emitter.settle();
            emitter.request(request, node.address());
            emitter.finish()
        });
        for kind in instruction.op_kinds() {
            let pointer = match kind {
                OpKind::MemorySegRSI => RSI,
                OpKind::MemoryESRDI => RDI,
                _ => continue,
            };
            asm!(self; mov Rq(address), Rq(pointer));
            self.jump_if_hidden(address, hidden);
        }
        self.original()
    }
}
