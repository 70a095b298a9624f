//! Checks that a function is well-formed SSA.
//!
//! 1. The blocks' instruction ranges follow each other and cover all instructions.
//! 2. Successor and predecessor lists agree, and each exit has its number of both successors and
//!    operands.
//! 3. The entry block has no predecessor; every other block has an earlier one.
//! 4. Phis come first in their block, with one operand for each predecessor.
//! 5. Every other operation has its number of operands, and a result's operand is a call.
//! 6. Every operand is a value, and its definition dominates its use.

use petgraph::algo::dominators;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::functions::cfg::Exit;
use crate::ssa::{Function, Op, Value};

/// The rule that a function breaks, and the block or value to blame.
#[derive(Debug, thiserror::Error)]
#[error("function {entry:#x}, {place}: {rule}")]
pub struct Broken {
    pub entry: u64,
    pub place: String,
    pub rule: &'static str,
}

pub fn verify(function: &Function) -> Result<(), Broken> {
    let blame = |(place, rule)| Broken {
        entry: function.entry,
        place,
        rule,
    };
    check_blocks(function).map_err(|(block, rule)| blame((format!("b{block}"), rule)))?;
    check_values(function).map_err(blame)
}

fn check_blocks(function: &Function) -> Result<(), (usize, &'static str)> {
    let mut covered = 0;
    let (mut forward, mut backward) = (Vec::new(), Vec::new());
    for (index, block) in function.blocks.iter().enumerate() {
        if block.insts.start != covered || block.insts.end < covered {
            return Err((index, "its instructions do not follow the previous block's"));
        }
        covered = block.insts.end;
        let (successors, operands) = match block.exit {
            Exit::Jump => (1, 0),
            Exit::Branch => (2, 1),
            Exit::Switch => (block.successors.len().max(1), 1),
            Exit::Return | Exit::TailCall(_) => (0, 2),
            Exit::Stop => (0, 0),
        };
        if (block.successors.len(), block.exit_operands.len()) != (successors, operands) {
            return Err((index, "its exit has the wrong successors or operands"));
        }
        let earliest = block.predecessors.iter().min();
        if earliest.map_or(index != 0, |&earliest| earliest as usize >= index) {
            return Err((index, "it is not in reverse postorder"));
        }
        forward.extend(block.successors.iter().map(|&to| (index as u32, to)));
        backward.extend(block.predecessors.iter().map(|&from| (from, index as u32)));
    }
    forward.sort_unstable();
    backward.sort_unstable();
    if forward != backward {
        return Err((0, "successors and predecessors disagree"));
    }
    if covered as usize != function.insts.len() {
        return Err((0, "the blocks do not cover the instructions"));
    }
    Ok(())
}

fn check_values(function: &Function) -> Result<(), (String, &'static str)> {
    let dominators = immediate_dominators(function);
    let blocks = &function.blocks;
    // Whether `operand` can be used in `block`, just before the position `before`.
    let available = |operand: Value, mut block: usize, before: u32| {
        let defined = blocks.partition_point(|it| it.insts.end <= operand.0);
        while block > defined {
            block = dominators[block];
        }
        operand.0 < before && block == defined && function[operand].op.has_value()
    };
    let at_end = |operand, block: usize| available(operand, block, blocks[block].insts.end);
    const UNAVAILABLE: &str = "an operand is not defined on every path to it";
    for (index, block) in function.blocks.iter().enumerate() {
        let mut past_phis = false;
        for value in block.insts.clone().map(Value) {
            let fail = |rule| Err((value.to_string(), rule));
            let (op, operands) = (function[value].op, function.operands_of(value));
            if let Op::Phi(_) = op {
                if past_phis || operands.len() != block.predecessors.len() {
                    return fail("a phi is misplaced, or does not match its block's predecessors");
                }
                let mut edges = operands.iter().zip(&block.predecessors);
                if !edges.all(|(&operand, &from)| at_end(operand, from as usize)) {
                    return fail(UNAVAILABLE);
                }
                continue;
            }
            past_phis = true;
            let (_, arity) = op.signature();
            if arity.is_some_and(|count| count != operands.len()) {
                return fail("it has the wrong number of operands");
            }
            if !operands.iter().all(|&it| available(it, index, value.0)) {
                return fail(UNAVAILABLE);
            }
            if matches!(op, Op::Result(_)) && !matches!(function[operands[0]].op, Op::Call(_)) {
                return fail("it is the result of something that is not a call");
            }
        }
        if !block.exit_operands.iter().all(|&it| at_end(it, index)) {
            return Err((format!("b{index}"), UNAVAILABLE));
        }
    }
    Ok(())
}

/// The entry stands for its own.
fn immediate_dominators(function: &Function) -> Vec<usize> {
    let mut graph = DiGraph::<(), ()>::new();
    let nodes: Vec<NodeIndex> = function.blocks.iter().map(|_| graph.add_node(())).collect();
    for (block, &from) in function.blocks.iter().zip(&nodes) {
        graph.extend_with_edges(block.successors.iter().map(|&to| (from, to.into())));
    }
    let tree = dominators::simple_fast(&graph, nodes[0]);
    let parent = |node| tree.immediate_dominator(node).map_or(0, NodeIndex::index);
    nodes.into_iter().map(parent).collect()
}
