//! `ptrpress run` as a command.

mod advice;
mod blocks;
mod caching;
mod confined;
mod executing;
mod launching;
mod ledger;
mod options;
mod refusals;
mod serving;

use crate::script::succeeds;
use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use std::path::Path;

pub fn tests() -> Vec<Trial> {
    let tests = [
        advice::tests(),
        blocks::tests(),
        caching::tests(),
        confined::tests(),
        executing::tests(),
        launching::tests(),
        ledger::tests(),
        options::tests(),
        refusals::tests(),
        serving::tests(),
    ];
    tests.into_iter().flatten().collect()
}

/// The script must do the same with `RUN` left out and with `ptrpress run --` in its place.
fn same_as_native(directory: &Path, script: &str) -> Result<()> {
    let native = succeeds(directory, &script.replace("RUN", ""))?;
    let ours = succeeds(
        directory,
        &script.replace("RUN", r#""$ptrpress" run --threshold 0 --"#),
    )?;
    let is_same = (&ours.stdout, &ours.stderr) == (&native.stdout, &native.stderr);
    ensure!(
        is_same && !native.stdout.is_empty(),
        "natively: {}\nunder ptrpress: {}",
        native.describe(),
        ours.describe()
    );
    Ok(())
}
