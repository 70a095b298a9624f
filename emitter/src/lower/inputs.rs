//! What a region is emitted from, and which layouts it has come to depend on.

use std::cell::RefCell;

use analysis::layout::Layout;

use crate::descriptors::PoolId;
use crate::graph::{Flow, Node, NodeId};
use crate::options::Options;
use crate::program::{Compressed, Program};

pub struct Inputs<'a> {
    pub program: &'a dyn Program,
    pub flow: &'a Flow,
    pub options: &'a Options,
    generations: RefCell<Vec<(PoolId, u32)>>,
}

impl<'a> Inputs<'a> {
    pub fn new(program: &'a dyn Program, flow: &'a Flow, options: &'a Options) -> Self {
        Self {
            program,
            flow,
            options,
            generations: RefCell::default(),
        }
    }

    pub fn node(&self, id: NodeId) -> &'a Node {
        &self.flow.nodes[id]
    }

    /// The pool's current generation, which the region then depends on.
    pub fn compressed(&self, pool: PoolId) -> Option<Compressed<'a>> {
        let compressed = self.program.compressed(pool)?;
        let mut generations = self.generations.borrow_mut();
        if !generations.contains(&(pool, compressed.generation)) {
            generations.push((pool, compressed.generation));
        }
        Some(compressed)
    }

    /// For a pool that a state or an attempt names, which they do only for compressed ones.
    pub fn generation(&self, pool: PoolId) -> Compressed<'a> {
        (self.compressed(pool)).expect("pools do not switch during emission")
    }

    pub fn layout(&self, pool: PoolId) -> &'a Layout {
        self.generation(pool).layout
    }

    pub fn into_generations(self) -> Vec<(PoolId, u32)> {
        self.generations.into_inner()
    }
}
