// Panics unwind out of a walk, past guards whose `drop` writes to nodes.
// expect: compressed
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

struct Node {
    next: Option<&'static Node>,
    value: Cell<u64>,
    visits: Cell<u64>,
}

struct Guard(&'static Node);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.visits.set(self.0.visits.get() + 1);
    }
}

#[inline(never)]
fn search(node: &'static Node) -> u64 {
    let _guard = Guard(node);
    if node.value.get() % 10 == 0 {
        panic::panic_any(node.value.get());
    }
    node.next.map_or(0, search) + 1
}

fn main() {
    let mut head = None;
    for value in 0..20000 {
        let (value, visits) = (Cell::new(value), Cell::new(0));
        head = Some(&*Box::leak(Box::new(Node { next: head, value, visits })));
    }
    panic::set_hook(Box::new(|_| {}));
    let nodes = || std::iter::successors(head, |node| node.next);
    let mut total = 0;
    for node in nodes().step_by(37) {
        let payload = panic::catch_unwind(AssertUnwindSafe(|| search(node))).unwrap_err();
        total += *payload.downcast::<u64>().unwrap();
    }
    let visits: u64 = nodes().map(|node| node.visits.get() * node.value.get()).sum();
    println!("{total} {visits}");
}
