//! Plans as people save, edit and damage them.

use ptrpress_analysis::layout::{Encoding, Field, Packing};
use ptrpress_analysis::plan::{Access, Module, Plan, Pool};

const NAME: &str = "a \"b\"+.out";

fn plan() -> Plan {
    let site = |address| format!("{NAME}+{address}").parse().unwrap();
    let link = Encoding::Index {
        target: 1,
        bytes: 4,
        outliers: false,
    };
    let pool = |caller, fields| Pool {
        sites: vec![vec![site("0x1200"), site(caller)]],
        object_bytes: 24,
        exclude: false,
        reason: None,
        fields,
    };
    let pools = vec![
        pool(
            "0x1300",
            vec![Field::new(0, 8, link), Field::new(8, 4, Encoding::Raw)],
        ),
        pool(
            "0x1400",
            vec![Field::new(8, 8, Encoding::Constant { value: u64::MAX })],
        ),
    ];
    let access = Access {
        at: site("0x1210"),
        pool: 0,
        offset: Some(8),
    };
    Plan::new(vec![Module::of(NAME, b"abc")], pools, vec![access])
}

#[test]
fn reads_back_however_an_editor_saves_it() {
    let text = plan().to_json();
    for text in [
        text.clone(),
        format!("\u{feff}\r\n{}\r\n", text.replace('\n', "\r\n")),
    ] {
        assert_eq!(Plan::parse(text.as_bytes()).unwrap(), plan());
    }
    let edited = text.replacen("\"exclude\": false", "\"exclude\": true", 1);
    let pools = Plan::parse(edited.as_bytes()).unwrap().pools;
    assert!(!pools[0].is_compressed() && pools[1].is_compressed());
}

#[test]
fn refuses_another_build() {
    let module = &plan().modules[0];
    assert!(module.sha256.starts_with("ba7816bf8f01cfea"));
    module.check(b"abc").unwrap();
    let message = module.check(b"abd").unwrap_err().to_string();
    assert!(
        message.contains("another build of a \"b\"+.out"),
        "{message}"
    );
}

#[test]
fn names_each_mistake() {
    for (old, new, expected) in [
        (
            "\"version\": 1",
            "\"version\": 2, \"new\": 0",
            "it has version 2",
        ),
        ("\"exclude\"", "\"excluded\"", "unknown field `excluded`"),
        (
            "\"exclude\": false",
            "\"exclude\": \"yes\"",
            "expected a boolean at line",
        ),
        (
            "\"object_bytes\": 24",
            "\"object_bytes\": 0",
            "pool 0: object_bytes",
        ),
        (
            "\"offset\":8,\"size\":4",
            "\"offset\":4,\"size\":4",
            "pool 0: the field at offset 4",
        ),
        (
            "\"target\":1",
            "\"target\":2",
            "an index into a pool that is not in the plan",
        ),
        (
            "\"encoding\":\"index\",\"target\":1",
            "\"encoding\":\"hop\",\"target\":0",
            "an impossible encoding",
        ),
        (
            "\"pool\":0",
            "\"pool\":2",
            "+0x1210 is to a pool that is not in the plan",
        ),
        ("0x1400", "0x1300", "pools 0 and 1 have the same call path"),
        (
            ".out+0x1210",
            ".so+0x1210",
            "a module that the plan does not list",
        ),
        ("+0x1210", "+1210", "is not a site"),
        ("ba7816bf", "", "64 hexadecimal digits"),
    ] {
        let text = plan().to_json().replacen(old, new, 1);
        let message = Plan::parse(text.as_bytes()).expect_err(new).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn whatever_is_accepted_can_be_laid_out() {
    let mut random = fastrand::Rng::with_seed(2);
    let original = plan().to_json().into_bytes();
    let digits: Vec<usize> = (0..original.len())
        .filter(|&at| original[at].is_ascii_digit())
        .collect();
    let mut accepted = 0;
    for _ in 0..20_000 {
        let mut text = original.clone();
        let (digit, anywhere) = (
            digits[random.usize(..digits.len())],
            random.usize(..text.len()),
        );
        match random.u8(..4) {
            0 => text.truncate(anywhere),
            1 => text[anywhere] = random.u8(..),
            _ => {
                let number = random.u64(..) >> random.u32(..64);
                text.splice(digit..=digit, number.to_string().bytes());
            }
        }
        let Ok(plan) = Plan::parse(&text) else {
            continue;
        };
        accepted += 1;
        assert!(
            plan.pools
                .iter()
                .all(|pool| pool.layout(Packing::Aligned).is_ok())
        );
        assert!(
            plan.accesses
                .iter()
                .all(|access| access.pool < plan.pools.len())
        );
    }
    assert!((100..10_000).contains(&accepted), "{accepted}");
}
