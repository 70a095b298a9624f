//! The copy of the runtime that launches share.

use crate::harness::check::stats_of;
use crate::harness::compile::Build;
use crate::harness::{Skip, repository, tests};
use crate::script::{quietly, shell, succeeds};
use anyhow::{Result, bail, ensure};
use libtest_mimic::Trial;
use std::fs;
use std::path::Path;

pub fn tests() -> Vec<Trial> {
    tests![
        "run::caching",
        launches_share_one_runtime,
        a_changed_runtime_is_replaced,
        a_memfd_serves_without_a_cache,
        a_memfd_serves_where_the_cache_is_noexec,
        the_plan_is_handed_on,
        status_finds_the_runtime,
        unused_entries_of_other_builds_go
    ]
}

/// `loaded` prints the name of the file that a launch has the runtime from, and `compresses` shows that it works.
const PRELUDE: &str = r#"export XDG_CACHE_HOME="$PWD/cache"
    loaded() {
        "$ptrpress" run -- grep -o -m1 -e '/memfd:ptrpress' -e '/[^ ]*[.]runtime$' /proc/self/maps
    }
    compresses() {
        "$ptrpress" run -v --threshold 64K -- "$tree" 20000 2>&1 | grep -q 'compressed to'
    }
"#;

fn holds(directory: &Path, script: &str) -> Result<()> {
    let is_filtered = !fs::read_to_string("/proc/self/status")?.contains("Seccomp:\t0");
    if is_filtered || fs::read("/proc/self/attr/current").is_ok() {
        bail!(Skip::Unsupported("a confined launch uses a memfd".into()));
    }
    quietly(directory, &format!("{PRELUDE}{script}")).map(drop)
}

fn launches_share_one_runtime(directory: &Path) -> Result<()> {
    let script = r#"first=$(stat -c %i "$(loaded)")
        compresses
        test "$(stat -c %i "$(loaded)")" = "$first""#;
    holds(directory, script)
}

fn a_changed_runtime_is_replaced(directory: &Path) -> Result<()> {
    let script = r#"file=$(loaded)
        cp "$file" intact
        overwrite() { chmod u+w "$1"; printf oops | dd of="$1" conv=notrunc status=none; chmod u-w "$1"; }
        cut() { chmod u+w "$1"; truncate -s 9999 "$1"; chmod u-w "$1"; touch -d @0 "$1"; }
        open_up() { overwrite "$1"; touch -d @0 "$1"; chmod a+w "$1"; }
        link() { rm -f "$1"; echo kept >other; ln -s "$PWD/other" "$1"; }
        pipe() { rm -f "$1"; mkfifo "$1"; }
        for damage in overwrite cut open_up link pipe; do
            $damage "$file"
            compresses
            cmp intact "$file"
        done
        test "$(cat other)" = kept"#;
    holds(directory, script)
}

fn a_memfd_serves_without_a_cache(directory: &Path) -> Result<()> {
    let script = r#"touch cache
        test "$(loaded)" = /memfd:ptrpress
        compresses"#;
    holds(directory, script)
}

fn a_memfd_serves_where_the_cache_is_noexec(directory: &Path) -> Result<()> {
    if !shell(directory, "unshare -rm true")?.status.success() {
        bail!(Skip::Unsupported("there are no user namespaces".into()));
    }
    let script = r#"mkdir cache; mount -t tmpfs -o noexec none cache
        test "$(loaded)" = /memfd:ptrpress
        test -f cache/ptrpress/*.runtime
        compresses"#;
    fs::write(directory.join("inside"), format!("{PRELUDE}{script}"))?;
    holds(directory, "unshare -rm sh -e inside")
}

/// The launcher gives the plan a file of its own, and the next program gets one file with both.
fn the_plan_is_handed_on(directory: &Path) -> Result<()> {
    let source = repository().join("tests/suite/run/two_sites.c");
    let program = Build::USUAL.cached(&source, &[], "two_sites")?;
    let script = format!(
        r#"{PRELUDE}cp '{}' program; cp /usr/bin/env starter
        "$ptrpress" analyze --save-plan plan program >/dev/null
        sed -i 's/"modules": \[/&{{"name":"starter","sha256":"'"$(sha256sum <starter | cut -c-64)"'"}},/' plan
        "$ptrpress" run --plan plan --stats stats.json -- ./starter ./starter ./program"#,
        program.display()
    );
    let stats = stats_of(&succeeds(directory, &script)?)?;
    let is_planned = stats.largest()?.sites.len() == 2 && stats.compressions() > 0;
    ensure!(is_planned, "{stats:?}");
    Ok(())
}

fn status_finds_the_runtime(directory: &Path) -> Result<()> {
    let script = r#"loaded >/dev/null
        "$ptrpress" run --no-detach -- sh -c '"$ptrpress" status $$ >report; grep -q "[.]runtime" /proc/$$/maps'
        test -s report"#;
    holds(directory, script)
}

fn unused_entries_of_other_builds_go(directory: &Path) -> Result<()> {
    let script = r#"mkdir -p cache/ptrpress; cd cache/ptrpress
        digest=$(echo | sha256sum | cut -c-64)
        touch -d '40 days ago' "1.1-$digest.plan" notes.txt
        touch -d '20 days ago' "2.2-$digest.plan"
        loaded >/dev/null
        test "$(echo *.plan *.txt)" = "2.2-$digest.plan notes.txt""#;
    holds(directory, script)
}
