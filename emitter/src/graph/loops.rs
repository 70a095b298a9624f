//! Which of a region's instructions are in loops.

use lifter::x86::Control;

use super::{Node, NodeId};

/// The most instructions on the shortest way round a tight loop.
const TIGHT: u8 = 40;

/// Sorted, with where each node's edges start.
struct Edges(Vec<(NodeId, NodeId)>, Vec<usize>);

impl Edges {
    fn new(edges: &[(NodeId, NodeId)], count: usize) -> Self {
        let mut starts = vec![0; count + 1];
        edges.iter().for_each(|edge| starts[edge.0] += 1);
        (1..=count).for_each(|id| starts[id] += starts[id - 1]);
        let mut sorted = edges.to_vec();
        for &edge in edges.iter().rev() {
            starts[edge.0] -= 1;
            sorted[starts[edge.0]] = edge;
        }
        Self(sorted, starts)
    }

    fn from(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        self.0[self.1[id]..self.1[id + 1]].iter().map(|edge| edge.1)
    }

    /// Clears `cyclic` for the nodes that no cycle leads to.
    fn peel(&self, cyclic: &mut [bool]) {
        let mut incoming = vec![0; cyclic.len()];
        self.0.iter().for_each(|edge| incoming[edge.1] += 1);
        let mut free: Vec<NodeId> = (0..cyclic.len()).filter(|&id| incoming[id] == 0).collect();
        while let Some(id) = free.pop() {
            cyclic[id] = false;
            for to in self.from(id) {
                incoming[to] -= 1;
                if incoming[to] == 0 {
                    free.push(to);
                }
            }
        }
    }

    /// Each node's distance from `start` by way of `cyclic` ones, or [`TIGHT`] if that is less.
    fn distances(&self, start: NodeId, cyclic: &[bool]) -> Vec<u8> {
        let mut distances = vec![TIGHT; cyclic.len()];
        distances[start] = 0;
        let mut queue = std::collections::VecDeque::from([start]);
        while let Some(id) = queue.pop_front() {
            for to in self.from(id) {
                if cyclic[to] && distances[id] + 1 < distances[to] {
                    distances[to] = distances[id] + 1;
                    queue.push_back(to);
                }
            }
        }
        distances
    }
}

pub fn mark(nodes: &mut [Node], entries: &[NodeId]) {
    // Nothing that emitted code keeps in a spare register survives a call.
    let within = (nodes.iter().enumerate()).filter(|it| it.1.effects.control != Control::Call);
    let edges: Vec<_> = within
        .flat_map(|(id, node)| {
            let successors = [node.next, node.target].into_iter().flatten();
            (successors.chain(node.cases.iter().copied())).map(move |to| (id, to))
        })
        .collect();
    let mut incoming = vec![0; nodes.len()];
    edges.iter().for_each(|edge| incoming[edge.1] += 1);
    for (id, node) in nodes.iter_mut().enumerate() {
        node.is_join = entries.contains(&id) || incoming[id] != 1;
    }
    // Every cycle has an edge that does not lead to a later node, and one that does not lead to a higher address.
    if edges.iter().all(|edge| edge.0 < edge.1)
        || edges
            .iter()
            .all(|edge| nodes[edge.0].address() < nodes[edge.1].address())
    {
        return;
    }
    let reversed: Vec<_> = edges.iter().map(|&(from, to)| (to, from)).collect();
    let [forwards, backwards] = [edges, reversed].map(|it| Edges::new(&it, nodes.len()));
    // What peeling from both ends leaves is in a loop, or between two.
    let mut cyclic = vec![true; nodes.len()];
    forwards.peel(&mut cyclic);
    backwards.peel(&mut cyclic);
    (nodes.iter_mut().zip(&cyclic)).for_each(|(node, &cyclic)| node.in_loop = cyclic);

    for &(latch, head) in &forwards.0 {
        if cyclic[latch] && cyclic[head] && nodes[head].address() <= nodes[latch].address() {
            nodes[head].is_head |= nodes[head].is_join;
            let from_head = forwards.distances(head, &cyclic);
            let to_latch = backwards.distances(latch, &cyclic);
            let lap = |id: NodeId| from_head[id] + to_latch[id] + 1;
            // Longer ways round leave this loop, and come back by an outer one.
            let own = (0..nodes.len()).filter(|&id| lap(id) <= (2 * lap(head)).min(TIGHT));
            let uses = own.fold(0, |uses, id| uses | nodes[id].effects.uses());
            for (id, node) in nodes.iter_mut().enumerate() {
                if lap(id) <= node.lap.unwrap_or(TIGHT) {
                    (node.lap, node.lap_uses) = (Some(lap(id)), uses | node.effects.uses());
                }
            }
        }
    }
}
