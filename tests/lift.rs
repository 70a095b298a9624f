//! `ptrpress lift` as a user runs it. The lifter's own tests are in its crate.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

fn lift(file: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ptrpress"));
    command.arg("lift").arg(file);
    command
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

/// A program whose function `length` is written in assembly, so that its listing is fixed.
fn program(folder: &Path) -> PathBuf {
    let source = r#"
        __asm__(".globl length; .type length, @function; length:"
                "xor %eax, %eax; 1: test %rdi, %rdi; je 2f;"
                "mov 8(%rdi), %rdi; inc %rax; jmp 1b; 2: ret");
        int main(void) { return 0; }
    "#;
    fs::write(folder.join("a.c"), source).unwrap();
    let mut gcc = Command::new("gcc");
    assert!(
        gcc.arg("a.c")
            .current_dir(folder)
            .status()
            .unwrap()
            .success()
    );
    folder.join("a.out")
}

#[test]
fn prints_a_function_by_name_or_address() {
    let folder = tempfile::tempdir().unwrap();
    let file = program(folder.path());
    let listing = |wanted: &str| {
        lift(&file)
            .args(["--function", wanted])
            .output()
            .unwrap()
            .stdout
    };
    let by_name = listing("length");
    let mut lines = text(&by_name).lines().filter(|line| !line.is_empty());
    let entry = lines.next().unwrap().split(' ').nth(1).unwrap();
    // An instruction's line starts with its address, in a column 12 wide.
    let body: Vec<&str> = lines
        .map(|it| if it.starts_with(' ') { &it[12..] } else { it })
        .collect();
    let expected = "\
        b0:|v0 = entry rdx|v1 = entry rdi|jump b1|\
        b1: from b0|v2 = const 0|jump b2|\
        b2: from b1, b3|v3 = phi rdi v1, v10|v4 = phi rax v2, v12|v5 = const 0|\
        v6 = compare v3, v5|v7 = condition.1 e v6|branch v7, b4, b3|\
        b3: from b2|v8 = const 8|v9 = add v3, v8|v10 = load v9|v11 = const 1|\
        v12 = add v4, v11|jump b2|\
        b4: from b2|return v4, v0";
    assert_eq!(body.join("|"), expected);

    let inside = u64::from_str_radix(&entry[2..], 16).unwrap() + 2;
    for spelling in [
        entry.to_owned(),
        format!("{inside:X}"),
        format!("a.out+{inside:#x}"),
    ] {
        assert_eq!(listing(&spelling), by_name, "{spelling}");
    }
}

#[test]
fn names_what_is_wrong() {
    let folder = tempfile::tempdir().unwrap();
    let file = program(folder.path());
    let fails = |output: Output, expected: &str| {
        assert_eq!(output.status.code(), Some(125));
        assert!(text(&output.stderr).contains(expected), "{output:?}");
    };
    for (wanted, expected) in [
        ("nope", "no function is named"),
        ("0x1", "no function holds"),
    ] {
        fails(
            lift(&file).args(["--function", wanted]).output().unwrap(),
            expected,
        );
    }
    fs::write(folder.path().join("cut"), &fs::read(&file).unwrap()[..5000]).unwrap();
    for (name, expected) in [
        ("a.c", "a.c: not an ELF file"),
        ("cut", "cut: truncated or damaged ELF file"),
        ("missing", "No such file"),
        (".", "not a regular file"),
    ] {
        fails(lift(&folder.path().join(name)).output().unwrap(), expected);
    }
}

#[test]
fn is_quiet_when_its_reader_stops() {
    let mut command = lift(Path::new("/bin/sh"));
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut [0; 16])
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(!output.status.success());
    assert_eq!(text(&output.stderr), "");
}
