//! String instructions. Compilers clear a new object with `rep stos`, so that has a path of its own.

use iced_x86::{Instruction, Mnemonic, OpKind};

use super::clearing::Clearing;
use crate::declined::Declined;
use crate::descriptors::{Repeat, Request, StringOperation, at};
use crate::lower::control::{self, requests};
use crate::lower::machine::{Machine, Path};
use crate::output::asm;

const MAX_CLEARINGS: usize = 4;

fn operation(instruction: &Instruction) -> StringOperation {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Movsb | Movsw | Movsd | Movsq => StringOperation::Move,
        Stosb | Stosw | Stosd | Stosq => StringOperation::Store,
        Lodsb | Lodsw | Lodsd | Lodsq => StringOperation::Load,
        Scasb | Scasw | Scasd | Scasq => StringOperation::Scan,
        _ => StringOperation::Compare,
    }
}

pub fn string(m: &mut Machine) -> Path {
    let instruction = &m.node.instruction;
    m.restore(m.node.effects.reads);
    m.free_flags();
    let clears = operation(instruction) == StringOperation::Store && instruction.has_rep_prefix();
    let fact = m.inputs.program.fact(instruction.ip()).filter(|_| clears);
    let mut clearings = Vec::new();
    let targets = fact.iter().flat_map(|fact| &fact.targets);
    for (target, &offset) in targets.flat_map(|it| {
        it.offsets
            .iter()
            .take(2)
            .chain(m.inputs.program.has_cells(it.pool).then_some(&0))
            .map(move |offset| (it, offset))
    }) {
        let offset = usize::from(offset);
        let rest = m.stride(target.pool).saturating_sub(offset);
        // A plan does not give the length, which is then likely to reach the object's end.
        let lens = match target.extent {
            // The first fault may have come when it was half done.
            1.. => vec![
                (target.extent as usize + usize::from(target.offsets[0])).saturating_sub(offset),
            ],
            _ => vec![rest, rest.saturating_sub(8)],
        };
        let whole = (lens.into_iter()).filter(|len| len % instruction.memory_size().size() == 0);
        clearings.extend(whole.filter_map(|len| Clearing::of(&m.inputs, target.pool, offset, len)));
    }
    clearings.truncate(MAX_CLEARINGS);
    clear(m, clearings)
}

fn clear(m: &mut Machine, mut clearings: Vec<Clearing>) -> Path {
    m.unpin();
    let Some(clearing) = clearings.pop() else {
        return slow(m);
    };
    let (record, size) = (m.temporary(), m.node.instruction.memory_size().size());
    let otherwise = m.cold(move |m| clear(m, clearings));
    match size {
        8 => asm!(m.out; test rax, rax),
        _ => asm!(m.out; test eax, eax),
    }
    asm!(m.out
        ; jnz =>otherwise
        ; cmp rcx, (clearing.len / size) as i32
        ; jne =>otherwise
        // The cheapest way to learn the direction flag is to take one step.
        ; mov Rq(record), rdi
        ; mov edi, at::ZERO
        ; scasb
        ; cmp edi, at::ZERO
        ; mov rdi, Rq(record)
        ; jb =>otherwise
        ; sub Rq(record), clearing.offset as i32
    );
    m.test_object(record, clearing.pool, otherwise);
    clearing.store(m, record);
    asm!(m.out; add rdi, clearing.len as i32; xor ecx, ecx);
    control::finish(m)
}

fn slow(m: &mut Machine) -> Path {
    let instruction = &m.node.instruction;
    m.out.decline(instruction.ip(), Declined::NotClearing);
    let request = Request::String {
        operation: operation(instruction),
        size: instruction.memory_size().size() as u8,
        repeat: match () {
            _ if instruction.has_repe_prefix() => Repeat::WhileEqual,
            _ if instruction.has_repne_prefix() => Repeat::WhileUnequal,
            _ => Repeat::Once,
        },
    };
    let address = m.temporary();
    let hidden = m.cold(move |m| {
        m.settle();
        requests::request(m, request, m.node.address());
        control::finish(m)
    });
    for kind in instruction.op_kinds() {
        match kind {
            OpKind::MemorySegRSI => asm!(m.out; mov Rq(address), rsi),
            OpKind::MemoryESRDI => asm!(m.out; mov Rq(address), rdi),
            _ => continue,
        }
        requests::jump_if_hidden(m, address, hidden);
    }
    control::original(m)
}
