//! Programs that go on running: `status`, stats that are kept fresh, daemons, and `compare --drive`.

use crate::harness::compile::Build;
use crate::harness::{repository, tests};
use crate::script::{fails, quietly, shell};
use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use serde_json::Value;
use std::fs;
use std::path::Path;

pub fn tests() -> Vec<Trial> {
    tests![
        "run::serving",
        status_shows_a_running_program,
        status_names_what_is_wrong,
        stats_survive_sigkill,
        a_daemon_reports_for_its_parent,
        giving_up_is_said_at_once,
        compare_drives_a_server,
        compare_notices_a_server_that_ends_or_differs
    ]
}

/// `ask LETTER` gives the server a command and waits for the answer, which sets `$pid` and `$total`.
fn prelude(directory: &Path) -> Result<String> {
    let source = repository().join("tests/suite/run/server.c");
    let server = Build::USUAL.cached(&source, &[], "server")?;
    let ask = "ask() { printf $1 >in; read pid total <out; }\n";
    fs::write(directory.join("ask.sh"), ask)?;
    Ok(format!(
        "rm -f in out server; cp {server:?} server; mkfifo in out; . ./ask.sh;"
    ))
}

fn json(directory: &Path, name: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(directory.join(name))?)?)
}

fn ensure_compressed(stats: &Value) -> Result<()> {
    let is_list = |it: &Value| it["state"] == "compressed" && it["record_bytes"] == 2;
    ensure!(
        stats["pools"]
            .as_array()
            .is_some_and(|it| it.iter().any(is_list)),
        "{stats}"
    );
    Ok(())
}

fn status_shows_a_running_program(directory: &Path) -> Result<()> {
    for start in [
        r#""$ptrpress" run -- ./server in out &"#,
        r#""$ptrpress" run -- ./server in out daemon;"#,
        r#""$ptrpress" rewrite server -o rewritten >/dev/null 2>&1; ./rewritten in out &"#,
    ] {
        let script = r#"ask g; "$ptrpress" status $pid; "$ptrpress" status --json $pid >live.json
            ask s; echo $total; printf q >in; wait"#;
        let text = quietly(
            directory,
            &format!("{} {start} {script}", prelude(directory)?),
        )?;
        let stats = json(directory, "live.json")?;
        let is_list =
            |it: &Value| it["state"] == "compressed" && it["peak_objects"].as_u64() > Some(900_000);
        let (saved, pause) = (
            &stats["ledger"]["net_saved_bytes"],
            &stats["ledger"]["longest_pause_seconds"],
        );
        ensure!(
            stats["pools"]
                .as_array()
                .is_some_and(|it| it.iter().any(is_list))
                && stats["running"] == true
                && saved
                    .as_i64()
                    .is_some_and(|it| (40 << 20..60 << 20).contains(&it))
                && pause.as_f64() > Some(0.0),
            "{start}: {stats}"
        );
        let words = [
            "ptrpress saves",
            "longest pause",
            "server+0x",
            "compressed",
            "49500000",
        ];
        ensure!(words.iter().all(|it| text.contains(it)), "{text}");
    }
    Ok(())
}

fn status_names_what_is_wrong(directory: &Path) -> Result<()> {
    let status = r#""$ptrpress" status"#;
    fails(
        directory,
        &format!("{status} $$"),
        125,
        "is not running under ptrpress",
    )?;
    let gone = format!("true & wait; {status} $!");
    fails(directory, &gone, 125, "there is no process")?;
    let outcome = shell(directory, &format!("{status} server"))?;
    ensure!(
        !outcome.status.success() && outcome.errors().contains("PID"),
        "{}",
        outcome.describe()
    );
    // Root may read any process, so it asks without the capability.
    let ask = format!(
        r#"if [ $(id -u) = 0 ]; then setpriv --bounding-set -all --inh-caps -all {status} $$; else {status} 1; fi"#
    );
    fails(directory, &ask, 125, "no permission")
}

fn stats_survive_sigkill(directory: &Path) -> Result<()> {
    let script = r#""$ptrpress" run --stats stats.json -- ./server in out & ask g; kill -9 $pid"#;
    quietly(directory, &format!("{} {script}", prelude(directory)?))?;
    let stats = json(directory, "stats.json")?;
    ensure!(stats["running"] == true, "{stats}");
    ensure_compressed(&stats)
}

fn a_daemon_reports_for_its_parent(directory: &Path) -> Result<()> {
    // The pipe ends when the daemon does.
    let script = r#"{ "$ptrpress" run -v --stats stats.json -- ./server in out daemon; ask g; echo $pid >pid
        printf q >in; } 2>&1 | cat"#;
    let said = quietly(directory, &format!("{} {script}", prelude(directory)?))?;
    let (stats, pid) = (json(directory, "stats.json")?, json(directory, "pid")?);
    ensure!(
        stats["process"] == pid && stats["running"] == false,
        "{stats}"
    );
    ensure!(said.contains("compression saved"), "{said}");
    ensure_compressed(&stats)
}

fn giving_up_is_said_at_once(directory: &Path) -> Result<()> {
    let script =
        r#""$ptrpress" run -v -- ./server in out 2>said & ask g; ask r; cat said; kill -9 $pid"#;
    let said = quietly(directory, &format!("{} {script}", prelude(directory)?))?;
    ensure!(
        said.contains("giving up") && said.contains("async-io"),
        "{said}"
    );
    Ok(())
}

fn compare_drives_a_server(directory: &Path) -> Result<()> {
    for way in ["", "daemon"] {
        let script = format!(
            r#"{} "$ptrpress" compare -w 0 -r 1 --format json --drive '. ./ask.sh; ask g; echo $total; echo $pid >>pids' \
            -- ./server in out {way} >report.json; for pid in $(cat pids); do test ! -e /proc/$pid; done"#,
            prelude(directory)?
        );
        quietly(directory, &script)?;
        let report = json(directory, "report.json")?;
        let variants = report["variants"].as_array().into_iter().flatten();
        let ours = Vec::from_iter(variants.filter(|it| it["name"] == "compressed"));
        let ratios = [&ours[0]["steady"]["ratio"], &ours[0]["memory_ratio"]];
        ensure!(
            ratios
                .iter()
                .all(|it| it.as_f64().is_some_and(|it| it < 0.4)),
            "{report}"
        );
        ensure_compressed(&ours[0]["stats"])?;
    }
    Ok(())
}

fn compare_notices_a_server_that_ends_or_differs(directory: &Path) -> Result<()> {
    for (driver, cause) in [
        ("printf q >in; sleep 30", "server ended before"),
        (
            ". ./ask.sh; ask s; grep -c memfd:ptrpress /proc/$pid/maps; true",
            "differ",
        ),
    ] {
        let compare =
            format!(r#""$ptrpress" compare -w 0 -r 1 --drive '{driver}' -- ./server in out"#);
        let outcome = shell(directory, &format!("{} {compare}", prelude(directory)?))?;
        let is_told = (outcome.output() + &outcome.errors()).contains(cause);
        ensure!(
            outcome.status.code() == Some(1) && is_told,
            "{}",
            outcome.describe()
        );
    }
    Ok(())
}
