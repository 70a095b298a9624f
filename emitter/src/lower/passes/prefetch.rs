//! Starts loading the records that the program is about to go to.
//!
//! A walk that waits for each node before it asks for the next misses the cache once per node.
//! Links that are read only after a call, or one by one in a loop, are known long before that.

use analysis::layout::{Encoding, Field};
use iced_x86::{Code, Instruction};
use lifter::x86::Reg;

use crate::descriptors::PoolId;
use crate::graph::Node;
use crate::lower::encodings::{Piece, load};
use crate::lower::inputs::Inputs;
use crate::lower::machine::{Machine, Record};
use crate::options::Pass;
use crate::output::asm;

/// The longest lap of a loop that does little but follow links, and the most links that it picks from.
const SEARCH_LAP: u8 = 16;
const MAX_CHOICES: usize = 3;
/// About as many misses as a core can have under way.
const MAX_LINKS: usize = 16;

/// An index field that leads to records.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Link {
    pub offset: usize,
    piece: Piece,
    target: PoolId,
    outliers: bool,
}

fn links(inputs: &Inputs, pool: PoolId) -> Vec<Link> {
    let link = |field: &Field| match field.encoding {
        Encoding::Index {
            target, outliers, ..
        } if field.bytes() >= 3 => inputs.program.compressed(target).map(|_| Link {
            offset: field.start(),
            piece: Piece::whole(field, inputs.layout(pool)),
            target,
            outliers,
        }),
        _ => None,
    };
    let is_wanted = inputs.options.has(Pass::Prefetch) && !inputs.program.has_near_links(pool);
    let fields = is_wanted.then(|| inputs.layout(pool).fields());
    fields.into_iter().flatten().filter_map(link).collect()
}

/// The array of links that `node` loads from `offset`, if a loop goes through it.
pub fn walked_links(inputs: &Inputs, node: &Node, pool: PoolId, offset: usize) -> Vec<Link> {
    if node.instruction.code() != Code::Mov_r64_rm64 {
        return Vec::new();
    }
    let links = links(inputs, pool);
    let mut arrays = links.chunk_by(|a, b| a.offset + 8 == b.offset && a.target == b.target);
    let array = arrays.find(|array| array.iter().any(|link| link.offset == offset));
    let array = array.filter(|array| array.len() > 1 && node.outlook(inputs.program).steps);
    array.map_or(Vec::new(), |it| it[..it.len().min(MAX_LINKS)].to_vec())
}

/// Prefetches what follows from an access at `offset`. `record` is the start of its record.
pub fn after_access(m: &mut Machine, pool: PoolId, offset: usize, record: Record) {
    let mut wanted = walked_links(&m.inputs, m.node, pool, offset);
    if wanted.first().is_none_or(|first| first.offset != offset) {
        let (node, links) = (m.node, links(&m.inputs, pool));
        let is_search = node.lap.is_some_and(|lap| lap <= SEARCH_LAP)
            && node.instruction.code() == Code::Mov_r64_rm64
            && node.index().is_none()
            && links.len() <= MAX_CHOICES
            && links.iter().any(|link| link.offset == offset)
            && links.iter().all(|link| link.target == pool);
        // A search may follow another link instead, or come back for it. Those with outliers
        // mostly lead back, to a header.
        let rest: Vec<Link>;
        (wanted, rest) = links.iter().partition(|link| is_search && !link.outliers);
        wanted.extend(rest.iter().filter(|link| {
            let displacement = node.displacement() + link.offset as i64 - offset as i64;
            (node.outlook(m.inputs.program).after_call).contains(&displacement)
        }));
        wanted.retain(|link| link.offset != offset);
    }
    // Saving the flags would cost more than a prefetch is sure to gain.
    if !wanted.is_empty() && (m.node.before.flags == 0 || m.state.flags_saved) {
        let child = m.temporary();
        prefetch(m, child, &wanted, record);
        m.release(child);
    }
}

/// Prefetches `links` on the first turn of their loop, when `position` equals `first`.
pub fn array(m: &mut Machine, links: &[Link], [record, position, spare]: [Reg; 3], first: i32) {
    let done = m.out.label();
    asm!(m.out; cmp Rd(position), first; jne =>done);
    prefetch(m, spare, links, Record::at(record));
    asm!(m.out; =>done);
}

fn prefetch(m: &mut Machine, child: Reg, links: &[Link], record: Record) {
    for link in links {
        let start = record.plus(link.piece.record_offset() as i64);
        load::code_at_once(m, child, &link.piece, start);
        // A prefetch never faults, but one of an unmapped page walks the page tables each time.
        asm!(m.out; cmp Rd(child), 1; adc Rd(child), 0);
        m.index_to_record(child, child, link.target);
        let bytes = m.inputs.layout(link.target).record_bytes();
        for offset in std::iter::once(0).chain((bytes > 16).then(|| bytes.min(64) - 1)) {
            let address = Record::at(child).operand(offset);
            (m.out).encode(Instruction::with1(Code::Prefetcht0_m8, address));
        }
    }
}
