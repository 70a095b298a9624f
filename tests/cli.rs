//! What every command shares: help, errors, colour, completions and manual pages.

use std::fs;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

fn ptrpress(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ptrpress"));
    command.args(args).env_remove("NO_COLOR");
    command
}

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn subcommands() -> Vec<String> {
    let help = stdout(&mut ptrpress(&["--help"]));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    let names: Vec<_> = names
        .filter(|name| *name != "help")
        .map(String::from)
        .collect();
    assert!(names.contains(&"compare".to_owned()), "{help}");
    names
}

#[test]
fn version_is_the_packages() {
    let expected = format!("ptrpress {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(stdout(&mut ptrpress(&["--version"])), expected);
}

#[test]
fn every_help_has_an_example() {
    assert!(stdout(&mut ptrpress(&["--help"])).contains("Examples:"));
    for name in subcommands() {
        let help = stdout(&mut ptrpress(&[&name, "--help"]));
        assert!(help.contains("Example"), "{name} --help has no example");
    }
}

#[test]
fn usage_errors_exit_125() {
    for args in [
        &[][..],
        &["squeeze"],
        &["compare"],
        &["compare", "--runs", "0", "true"],
    ] {
        let output = ptrpress(args).output().unwrap();
        assert_eq!(output.status.code(), Some(125), "{args:?}");
        assert!(output.stdout.is_empty() && !output.stderr.is_empty());
    }
}

#[test]
fn no_color_turns_colour_off() {
    let mut help = ptrpress(&["--help"]);
    assert!(stdout(help.env("CLICOLOR_FORCE", "1")).contains('\x1b'));
    assert!(!stdout(help.env("NO_COLOR", "1")).contains('\x1b'));
}

#[test]
fn a_closed_pipe_is_quiet() {
    for disposition in ["-", ""] {
        for args in ["--help", "man", "completions zsh"] {
            let (reader, writer) = io::pipe().unwrap();
            drop(reader);
            let script = format!("trap '{disposition}' PIPE; exec \"$0\" {args}");
            let mut shell = Command::new("sh");
            shell.args(["-c", &script, env!("CARGO_BIN_EXE_ptrpress")]);
            let output = shell.stdout(writer).output().unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{script}");
            // Another test's fork can hold the reading end for a moment, and then the write works.
            let status = output.status;
            assert!(
                status.signal() == Some(13) || matches!(status.code(), Some(0 | 141)),
                "{script}: {status}"
            );
        }
    }
}

#[test]
fn bash_completes_an_option() {
    let script = stdout(&mut ptrpress(&["completions", "Bash"]))
        + "COMP_WORDS=(ptrpress compare --max-m); COMP_CWORD=2\n\
           _ptrpress ptrpress --max-m compare; echo \"${COMPREPLY[@]}\"";
    assert_eq!(
        stdout(Command::new("bash").args(["-c", &script])),
        "--max-memory\n"
    );
}

#[test]
fn every_command_has_a_manual_page() {
    assert!(stdout(&mut ptrpress(&["man"])).contains(".TH ptrpress 1"));
    let folder = tempfile::tempdir().unwrap();
    let pages = folder.path().join("man1");
    stdout(ptrpress(&["man", "--dir"]).arg(&pages));
    assert_eq!(
        fs::read_dir(&pages).unwrap().count(),
        subcommands().len() + 1
    );
    for name in subcommands() {
        let page = fs::read_to_string(pages.join(format!("ptrpress-{name}.1"))).unwrap();
        assert!(page.contains(".SH SYNOPSIS"), "{name}");
    }
}

/// An error takes a backtrace then, which needs the unwinder to find code in both of the binary's code segments.
#[test]
fn an_error_stays_an_error_under_rust_backtrace() {
    let output = ptrpress(&["run", "--plan", "/nonexistent", "--", "true"])
        .env("RUST_BACKTRACE", "1")
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code().is_some() && errors.contains("cannot use the plan"),
        "{output:?}"
    );
}
