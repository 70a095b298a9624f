//! `ptrpress compare`, end to end. Small shell scripts play the programs that misbehave.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

const PTRPRESS: &str = env!("CARGO_BIN_EXE_ptrpress");

/// A working directory, which is also where compare puts its temporary files.
struct Bench(TempDir);

struct Finished {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Bench {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// With `./tree`, the sample, built in it.
    fn with_tree() -> Self {
        let bench = Self::new();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("samples/tree.c");
        assert!(
            bench
                .command("gcc", "-O2 -s -o tree")
                .arg(source)
                .status()
                .unwrap()
                .success()
        );
        bench
    }

    fn command(&self, program: &str, args: &str) -> Command {
        let mut command = Command::new(program);
        command
            .args(shlex::split(args).unwrap())
            .current_dir(&self.0)
            .env("PTRPRESS_CLOCK", "100")
            .env("TMPDIR", self.0.path());
        command
    }

    fn compare(&self, args: &str) -> Finished {
        let output = self
            .command(PTRPRESS, &format!("compare {args}"))
            .output()
            .unwrap();
        Finished {
            code: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// The report of a single round, which must exit with `code`.
    fn json(&self, code: i32, args: &str) -> Value {
        let finished = self.compare(&format!("-w 0 -r 1 --format json {args}"));
        assert_eq!(
            finished.code, code,
            "{}{}",
            finished.stdout, finished.stderr
        );
        serde_json::from_str(&finished.stdout).unwrap()
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.path().join(file)).unwrap_or_default()
    }
}

fn eventually(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(
            start.elapsed() < Duration::from_secs(20),
            "gave up waiting until {what}"
        );
        sleep(Duration::from_millis(5));
    }
}

fn has_ended(pid: &str) -> bool {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.trim()));
    stat.map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn reports_a_real_compression() {
    let bench = Bench::with_tree();
    let report = bench.json(0, "--max-memory 70% --html page.html -- ./tree 2000000");
    assert_eq!(
        (&report["version"], &report["outputs_match"]),
        (&json!(1), &json!(true))
    );
    let variants = report["variants"].as_array().unwrap();
    let names: Vec<_> = variants.iter().map(|variant| &variant["name"]).collect();
    assert_eq!(names, ["native", "pool-only", "compressed"]);
    assert!(variants[0]["seconds"].as_f64().unwrap() > 0.0);
    let compresses = |variant: &Value| {
        variant["stats"]["pools"]
            .as_array()
            .unwrap()
            .iter()
            .any(|pool| pool["state"] == "compressed")
    };
    assert!(!compresses(&variants[1]) && compresses(&variants[2]));
    assert!(
        report["verdict"]
            .as_str()
            .unwrap()
            .contains("% less memory")
    );
    let page = bench.read("page.html");
    for drawing in [
        "<polyline",
        "class=\"event compress\"",
        "class=\"index\"",
        "class=\"edge\"",
    ] {
        assert!(page.contains(drawing), "{drawing}");
    }
}

#[test]
fn a_missed_gate_fails_and_the_verdict_has_the_reason() {
    let finished = Bench::new().compare("-r 2 --max-memory 0.5 -- true");
    assert_eq!(finished.code, 1);
    assert!(
        finished.stderr.contains("over --max-memory 0.5"),
        "{}",
        finished.stderr
    );
    let verdict = finished.stdout.lines().last().unwrap();
    assert!(
        verdict.starts_with("No memory is gained") && verdict.contains("small objects"),
        "{verdict}"
    );
}

#[test]
fn peak_rss_agrees_with_gnu_time() {
    if !Path::new("/usr/bin/time").exists() {
        assert!(
            std::env::var_os("PTRPRESS_NO_SKIP").is_none_or(|it| it == "0"),
            "GNU time is not installed"
        );
        return eprintln!("skipped: GNU time is not installed");
    }
    let bench = Bench::with_tree();
    // Where the libraries land decides how many of their pages the kernel maps ahead, which moves
    // a small program's RSS by a tenth, so addresses are fixed. So is the CPU, since the kernel
    // sums its counts of pages from each CPU only now and then.
    let cpu = nix::sched::sched_getcpu().unwrap();
    let steadily = |command: &str| {
        let output = bench
            .command("taskset", &format!("-c {cpu} setarch -R {command}"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    };
    for program in ["true", "./tree 1", "./tree 300000"] {
        let report = steadily(&format!(
            "'{PTRPRESS}' compare -w 0 -r 5 --format json -- {program}"
        ));
        let report: Value = serde_json::from_slice(&report).unwrap();
        let ours = report["variants"][0]["peak_rss_bytes"].as_f64().unwrap();
        let mut theirs = [(); 5].map(|()| {
            steadily(&format!("/usr/bin/time -f %M -o peak {program}"));
            bench.read("peak").trim().parse::<u64>().unwrap() * 1024
        });
        theirs.sort();
        assert!(
            (ours / theirs[2] as f64 - 1.0).abs() <= 0.03,
            "{program}: {ours} and {theirs:?}"
        );
    }
}

#[test]
fn each_part_of_the_output_is_checked() {
    let bench = Bench::new();
    for (part, script, detail) in [
        ("stdout", "echo one; echo two", "stdout differs at line 2"),
        (
            "stderr",
            "echo one; echo two >&2",
            "stderr differs at line 1",
        ),
        (
            "status",
            "echo one; exit 3",
            "it ends with exit status: 3, not exit status: 0",
        ),
    ] {
        let args = format!("--also 'sh -c \"{script}\"' -- echo one");
        let report = bench.json(1, &args);
        assert_eq!(
            (&report["outputs_match"], &report["native_repeats"]),
            (&json!(false), &json!(true))
        );
        assert_eq!(
            report["variants"][3]["differences"],
            json!([{"part": part, "detail": detail}])
        );
        assert_eq!(
            bench.json(0, &format!("--ignore {part} {args}"))["outputs_match"],
            true
        );
    }
}

#[test]
fn a_program_that_differs_from_itself_is_named_as_that() {
    let bench = Bench::new();
    let report = bench.json(1, "-- sh -c 'echo $$'");
    assert_eq!(report["native_repeats"], false);
    assert!(
        report["verdict"]
            .as_str()
            .unwrap()
            .contains("differs between its own native runs")
    );

    let report = bench.json(0, "-- sh -c 'echo $$ >&2; exit 4'");
    let notes = report["notes"].to_string();
    assert!(
        notes.contains("stderr differs between its own") && notes.contains("exit status: 4"),
        "{notes}"
    );
}

#[test]
fn every_run_is_prepared_and_gets_the_whole_input() {
    let bench = Bench::new();
    fs::write(bench.0.path().join("input"), "i").unwrap();
    let finished =
        bench.compare("-w 1 -r 2 --prepare 'printf p >>log' --input input -- sh -c 'cat >>log'");
    assert_eq!((finished.code, bench.read("log")), (0, "pi".repeat(9)));

    for pipe in ["-", "/dev/stdin"] {
        let args = format!("compare -w 0 -r 1 --input {pipe} -- sh -c 'cat >>piped'");
        let mut compare = bench
            .command(PTRPRESS, &args)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        compare.stdin.take().unwrap().write_all(b"x").unwrap();
        assert!(compare.wait().unwrap().success());
    }
    assert_eq!(bench.read("piped"), "x".repeat(6));
}

#[test]
fn a_scan_compares_each_value() {
    let bench = Bench::new();
    let report = bench.json(
        1,
        "-P n 1 4 -D x2 --also 'echo 4' --also echo --html page.html -- echo {n}",
    );
    let scan = report["scan"].as_array().unwrap();
    let seen: Vec<_> = scan
        .iter()
        .map(|at| json!([at["command"][1], at["outputs_match"]]))
        .collect();
    assert_eq!(
        json!(seen),
        json!([["1", false], ["2", false], ["4", true]])
    );
    assert_eq!(report["outputs_match"], false);
    assert!(bench.read("page.html").contains("Scan of"));

    let csv = bench
        .compare("-w 0 -r 1 -L word a,b --format CSV -- echo {word}")
        .stdout;
    assert_eq!(csv.lines().count(), 7);
    assert!(
        csv.lines().last().unwrap().starts_with("compressed,b,"),
        "{csv}"
    );
}

#[test]
fn a_peer_is_preloaded_or_said_to_be_missing() {
    let bench = Bench::new();
    let report = bench.json(0, "--peers -- sh -c 'cat /proc/$$/maps >>maps'");
    for peer in ["mimalloc", "jemalloc", "tcmalloc"] {
        let ran = report["variants"]
            .as_array()
            .unwrap()
            .iter()
            .any(|variant| variant["name"] == peer);
        assert_eq!(
            bench.read("maps").contains(&format!("lib{peer}")),
            ran,
            "{peer}"
        );
        assert_eq!(
            report["notes"]
                .to_string()
                .contains(&format!("{peer} is not installed")),
            !ran
        );
    }
}

#[test]
fn a_static_program_has_its_reason_and_still_matches() {
    let bench = Bench::new();
    fs::write(
        bench.0.path().join("alone.c"),
        "int main(void) { return 0; }",
    )
    .unwrap();
    assert!(
        bench
            .command("gcc", "-static -o alone alone.c")
            .status()
            .unwrap()
            .success()
    );
    let report = bench.json(0, "-- ./alone");
    assert!(
        report["verdict"].as_str().unwrap().contains("static"),
        "{}",
        report["verdict"]
    );
}

#[test]
fn a_timeout_ends_the_programs_children_too() {
    let bench = Bench::new();
    let finished = bench.compare("--timeout 1s -- sh -c 'sleep 60 & echo $! >pid; wait'");
    assert_eq!(finished.code, 1);
    assert!(
        finished
            .stderr
            .contains("native run passed the timeout of 1s"),
        "{}",
        finished.stderr
    );
    eventually("the child ends", || has_ended(&bench.read("pid")));
}

#[test]
fn killing_compare_leaves_nothing_behind() {
    let bench = Bench::new();
    let mut compare = bench
        .command(PTRPRESS, "compare -- sh -c 'echo $$ >pid; exec sleep 60'")
        .spawn()
        .unwrap();
    eventually("the program starts", || bench.read("pid").ends_with('\n'));
    compare.kill().unwrap();
    compare.wait().unwrap();
    eventually("the program ends", || has_ended(&bench.read("pid")));
    eventually("only its file is left", || {
        fs::read_dir(&bench.0).unwrap().count() == 1
    });
}

#[test]
fn bad_input_names_its_cause() {
    let bench = Bench::new();
    for (code, args, cause) in [
        (127, "-- ./absent", "cannot run \"./absent\": No such file"),
        (126, "-- /dev/null", "Permission denied"),
        (
            125,
            "--input absent -- true",
            "cannot read the input absent",
        ),
        (125, "--input . -- true", "is a directory"),
        (
            125,
            "--prepare 'echo broken >&2; exit 2' -- true",
            "exit status: 2 (broken)",
        ),
        (125, "--html absent/page.html -- true", "cannot write"),
        (125, "--also '\"open' -- true", "unclosed quote"),
        (125, "--max-time soon -- true", "such as 0.6"),
        (125, "-P n 1 3 -- true", "{n} appears nowhere"),
        (
            125,
            "-P n 1 999999999999 -- echo {n}",
            "at most 1000 values",
        ),
        (125, "-L n , -- echo {n}", "is empty"),
    ] {
        let finished = bench.compare(args);
        assert_eq!(finished.code, code, "{args}");
        assert!(
            finished.stderr.contains(cause),
            "{args}: {}",
            finished.stderr
        );
    }
}

#[test]
fn tuning_options_reach_run() {
    let bench = Bench::with_tree();
    let compresses = |options: &str| {
        let report = bench.json(0, &format!("{options} -- ./tree 20000"));
        [1, 2].map(|variant| {
            report["variants"][variant]["stats"]
                .to_string()
                .contains(r#""state":"compressed""#)
        })
    };
    assert_eq!(compresses(""), [false, false]);
    assert_eq!(compresses("--mode dynamic --threshold 64k"), [false, true]);
}
