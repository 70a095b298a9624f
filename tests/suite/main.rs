//! The behaviour suite: programs run natively and under ptrpress, and must not be told apart.
//!
//! The native run is the reference, so no expected output is stored. Doing nothing would match it
//! too, so each test also says what must have become of the program's pools. `tests/README.md`
//! explains how to run and add tests.

mod cases;
mod debian;
mod harness;
mod planted;
mod random;
mod released;
mod rewrite;
mod run;
mod samples;
mod script;

fn main() -> std::process::ExitCode {
    // A mistyped tier fails here, and not in each test.
    harness::forced_tier();
    let tests = [
        samples::tests(),
        cases::tests(),
        run::tests(),
        debian::tests(),
        random::tests(),
        rewrite::tests(),
        released::tests(),
        planted::tests(),
    ];
    let arguments = libtest_mimic::Arguments::from_args();
    let conclusion = libtest_mimic::run(&arguments, tests.into_iter().flatten().collect());
    if let Some(totals) = checker::totals() {
        eprintln!("{totals}");
    }
    conclusion.exit_code()
}
