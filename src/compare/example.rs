//! A made-up comparison for the tests of the formats, with markup wherever a user's text can go.

use serde_json::json;

use super::monitor::{Measurement, Sample};
use super::report::{Comparison, Report, Row};
use super::variant::Kind;

pub const MARKUP: &str = "=<b>|*\"x\",\x1b[31m";

fn runs(seconds: f64, mebibytes: u64) -> Vec<Measurement> {
    let sample = |step: u64| Sample {
        seconds: seconds * step as f64 / 20.0,
        rss_bytes: (mebibytes << 20) * step.min(12) / 12,
    };
    let run = |jitter: f64| Measurement {
        wait_status: 0,
        wall_seconds: seconds + jitter,
        cpu_seconds: seconds - 0.1,
        peak_rss_bytes: mebibytes << 20,
        steady_bytes: None,
        cache_misses: Some(mebibytes * 100_000),
        timeline: (0..20).map(sample).collect(),
    };
    [-0.02, 0.02, 0.0].map(run).into()
}

pub fn report() -> Report {
    Report {
        comparisons: vec![comparison()],
    }
}

pub fn comparison() -> Comparison {
    let row = |name, kind, seconds, mebibytes| {
        Row::new(name, kind, &runs(seconds, mebibytes), &runs(2.0, 110))
    };
    let mut rows = vec![
        row("native", Kind::Native, 2.0, 110),
        row("pool-only", Kind::PoolOnly, 1.99, 73),
        row("compressed", Kind::Compressed, 1.6, 44),
        row(MARKUP, Kind::Also, 1.8, 72),
    ];
    let field = |offset, encoding, bytes, record_offset, target: Option<u32>| {
        json!({"offset": offset, "size": 8, "encoding": encoding, "bytes": bytes,
               "record_offset": record_offset, "target": target})
    };
    let stats = json!({
        "version": 1, "faults": 12, "functions_emitted": 3,
        "pools": [
            {"id": 3, "sites": ["sort+0x90c9"], "object_bytes": 16, "stride_bytes": 16, "record_bytes": 8, "peak_objects": 2_400_000,
             "state": "compressed", "compressions": 1, "expansions": 0,
             "fields": [field(0, "index", 4, 0, Some(1)), field(8, "index", 4, 4, Some(3))]},
            {"id": 1, "sites": ["sort+0x8f10", "sort+0x8f70"], "object_bytes": 56, "stride_bytes": 64, "record_bytes": 24,
             "peak_objects": 400_000, "state": "compressed", "compressions": 1, "expansions": 0,
             "fields": [field(0, "window", 4, 8, None), field(8, "index", 4, 12, Some(1)),
                        field(16, "narrow", 1, 22, None), field(24, "constant", 0, 0, None),
                        field(32, "narrow", 2, 20, None), field(40, "raw", 8, 0, None),
                        field(48, "index", 4, 16, Some(3))]},
            {"id": 4, "sites": [MARKUP], "object_bytes": 32, "stride_bytes": 32, "record_bytes": 32, "peak_objects": 400_000,
             "state": "wide", "compressions": 0, "expansions": 0, "fields": [],
             "reason": "system-call", "explanation": "Its address reached the kernel."},
        ],
        "events": [{"seconds": 0.12, "pool": 3, "kind": "compress"}, {"seconds": 0.2, "pool": 1, "kind": "compress"},
                   {"seconds": 0.7, "pool": 1, "kind": "widen"}],
    });
    rows[2].stats = Some(serde_json::from_value(stats).unwrap());
    Comparison::new(
        &["sort".into(), MARKUP.into()],
        None,
        None,
        rows,
        Vec::new(),
    )
}
