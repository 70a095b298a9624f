//! What the analysis must find in stripped builds by each compiler at each level.

mod support;

use std::fs;

use ptrpress_analysis::graph::{Kind, Obstacle};
use ptrpress_analysis::layout::Encoding;
use ptrpress_analysis::plan::{Module, Plan};
use support::{analyze, build, check_builds, edges, have, nodes_of_size, only_node};

#[test]
fn the_papers_list_a_is_compressed_and_list_b_is_not() {
    check_builds("two_lists.c", |graph| {
        let plan = Plan::from_graph(Module::of("a.out", b""), graph);
        let [a, b] = &plan.pools[..] else {
            panic!("{:?}", plan.pools)
        };
        // One site, told apart by its function's two callers.
        assert_eq!((a.sites.len(), b.sites.len()), (1, 1));
        assert_eq!((a.sites[0].len(), b.sites[0].len()), (2, 2));
        assert_eq!(a.sites[0][0], b.sites[0][0]);
        assert!(a.sites[0][1] < b.sites[0][1]);

        let encodings: Vec<_> = a
            .fields
            .iter()
            .map(|it| (it.offset, it.size, it.encoding))
            .collect();
        let link = Encoding::Index {
            target: 0,
            bytes: 4,
            outliers: false,
        };
        assert_eq!(encodings, [(0, 8, link), (8, 4, Encoding::Raw)]);
        assert_eq!(b.reason.as_deref(), Some("collapsed"));
        // The two stores that build A, and the two loads that walk it.
        assert!(plan.accesses.len() >= 4 && plan.accesses.iter().all(|it| it.pool == 0));
        assert_eq!(Plan::parse(plan.to_json().as_bytes()).unwrap(), plan);
    });
}

#[test]
fn pointers_are_followed_through_common_idioms() {
    check_builds("idioms.c", |graph| {
        let [tree, chain, task, boxed, message, secret] =
            [24, 32, 40, 48, 56, 64].map(|it| only_node(graph, it));
        let node = |id: usize| &graph.nodes[id];
        assert_eq!(edges(node(tree)), [(8, tree), (16, tree)]);
        assert_eq!(edges(node(chain)), [(24, chain)]);
        assert_eq!(graph.sites.iter().filter(|it| it.node == chain).count(), 2);
        assert_eq!(edges(node(task)), [(8, task), (16, task), (32, chain)]);
        assert_eq!(node(task).flags.to_string(), "HSMR");
        let kind = |offset| {
            node(task)
                .fields
                .iter()
                .find(|it| it.offset == offset)
                .unwrap()
                .kind
        };
        assert_eq!(
            kind(8),
            Kind::Pointer {
                node: task,
                to_starts: false
            }
        );
        assert_eq!(kind(24), Kind::Float);
        assert_eq!(edges(node(boxed)), [(40, tree)]);
        let obstacles =
            [tree, chain, task, boxed, message, secret].map(|id| node(id).obstacle.map(|it| it.0));
        assert_eq!(
            obstacles,
            [
                None,
                None,
                None,
                None,
                Some(Obstacle::SystemCall),
                Some(Obstacle::UnknownCode)
            ]
        );
    });
}

#[test]
fn tsort_has_items_and_successors_that_point_at_each_other() {
    if !have("/usr/bin/tsort") {
        return;
    }
    let graph = analyze(&fs::read("/usr/bin/tsort").unwrap());
    let successor = only_node(&graph, 16);
    let [(0, item), (8, next)] = edges(&graph.nodes[successor])[..] else {
        panic!("{:?}", graph.nodes[successor].fields)
    };
    assert_eq!(next, successor);
    assert!(nodes_of_size(&graph, 56).contains(&item));
    // After the name come `left`, `right`, `qlink` and `top`.
    assert_eq!(
        edges(&graph.nodes[item])[1..],
        [(8, item), (16, item), (40, item), (48, successor)]
    );
    assert!(graph.nodes[item].obstacle.is_none() && graph.nodes[successor].obstacle.is_none());
}

#[test]
fn a_damaged_program_gives_an_error_or_a_valid_plan() {
    let rounds = std::env::var("PTRPRESS_FUZZ_ROUNDS").map_or(400, |it| it.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(3);
    for flags in ["-O0", "-O3 -fno-pie -no-pie"] {
        let original = build("tests/programs/idioms.c".as_ref(), "gcc", flags).stripped;
        let mut pools = 0;
        for _ in 0..rounds {
            let mut file = original.clone();
            for _ in 0..random.usize(1..200) {
                // The code starts on the second page.
                let end = if random.bool() { 0x1800 } else { file.len() };
                file[random.usize(0x1000..end)] = random.u8(..);
            }
            if let Ok(plan) = Plan::for_file("a.out", &file) {
                plan.validate().unwrap();
                pools += plan.pools.len();
            }
        }
        assert!(pools > rounds / 4, "{pools}");
    }
}
