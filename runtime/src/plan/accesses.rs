//! Where in their objects planned accesses are.

use analysis::layout::Field;
use iced_x86::Instruction;

/// Where in an object a planned access may start, likeliest first. Empty if it cannot be emitted.
pub fn offsets_of(
    instruction: &Instruction,
    planned: Option<u16>,
    stride: usize,
    fields: &[Field],
) -> Vec<usize> {
    match (emitter::operand_of(instruction), planned) {
        (None, _) if !crate::jit::is_plain_string(instruction) => Vec::new(),
        (_, Some(offset)) => vec![offset.into()],
        (None, None) => vec![0],
        (Some(operand), None) => {
            let likeliest = Some(instruction.memory_displacement64() as usize);
            let mut offsets: Vec<usize> = (likeliest.filter(|&offset| offset < stride).into_iter())
                .chain((0..=stride.saturating_sub(operand.size)).step_by(operand.size.min(8)))
                .collect();
            // Programs seldom touch a part of a pointer.
            offsets.sort_by_key(|&offset| {
                let holds = |field: &Field| usize::from(field.offset) / 8 == offset / 8;
                operand.size < 8 && fields.iter().any(|it| it.is_pointer() && holds(it))
            });
            offsets
        }
    }
}

/// Where in the object the base register of an access with these [`offsets_of`] is likely to point.
/// An array that lies past the displacement has a base that points to it.
pub fn base_offset_of(instruction: &Instruction, planned: Option<u16>, offsets: &[usize]) -> i32 {
    let displacement = instruction.memory_displacement64() as usize;
    let first = offsets.first().filter(|_| planned.is_none());
    first.map_or(0, |first| first.saturating_sub(displacement) as i32)
}

#[cfg(test)]
mod tests {
    use analysis::layout::Encoding;

    use super::*;

    #[test]
    fn an_array_of_floats_is_looked_for_outside_the_pointers() {
        // subss xmm1, [rbp + rax]
        let bytes = [0xf3, 0x0f, 0x5c, 0x4c, 0x05, 0x00];
        let instruction = iced_x86::Decoder::new(64, &bytes, 0).decode();
        let fields = [Field::new(0, 8, Encoding::Window)];
        let offsets = offsets_of(&instruction, None, 16, &fields);
        assert_eq!(offsets[..2], [8, 12]);
        assert!(offsets.contains(&0) && offsets.contains(&4));
    }
}
