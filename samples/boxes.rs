//! Counts SIZE keys in a binary search tree of `Box`es, then searches it and walks it.

use std::cmp::Ordering;
use std::process::ExitCode;

type Tree = Option<Box<Node>>;

struct Node {
    key: u32,
    count: usize,
    left: Tree,
    right: Tree,
}

fn insert(mut tree: &mut Tree, key: u32) {
    while let Some(node) = tree {
        tree = match key.cmp(&node.key) {
            Ordering::Less => &mut node.left,
            Ordering::Greater => &mut node.right,
            Ordering::Equal => {
                node.count += 1;
                return;
            }
        };
    }
    *tree = Some(Box::new(Node {
        key,
        count: 1,
        left: None,
        right: None,
    }));
}

fn count(mut tree: &Tree, key: u32) -> usize {
    while let Some(node) = tree {
        tree = match key.cmp(&node.key) {
            Ordering::Less => &node.left,
            Ordering::Greater => &node.right,
            Ordering::Equal => return node.count,
        };
    }
    0
}

fn height(tree: &Tree) -> u32 {
    tree.as_ref()
        .map_or(0, |node| 1 + height(&node.left).max(height(&node.right)))
}

/// Keys come in bursts from one range at a time.
fn keys() -> impl Iterator<Item = u32> {
    let (mut state, mut range) = (13u64, 0);
    (0u64..).map(move |i| {
        state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        if i % 64 == 0 {
            range = (state >> 36) as u32;
        }
        range + (state >> 24) as u32 % 4096
    })
}

fn main() -> ExitCode {
    let Ok(size) = std::env::args()
        .nth(1)
        .map_or(Ok(2_300_000), |size| size.parse())
    else {
        eprintln!("usage: boxes [SIZE]");
        return ExitCode::from(2);
    };
    let mut tree = None;
    for key in keys().take(size) {
        insert(&mut tree, key);
    }
    let found: usize = keys()
        .take(size / 8)
        .map(|key| count(&tree, key & !1))
        .sum();
    println!("height {}, {found} found", height(&tree));
    ExitCode::SUCCESS
}
