//! `ptrpress analyze` as a user runs it, on the paper's two lists. What the analysis finds in other
//! programs is tested in its crate.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

/// A name with something to escape in each format.
const NAME: &str = "two <\"lists\"> & \\N";

struct Fixture {
    folder: TempDir,
    program: PathBuf,
}

impl Fixture {
    fn new() -> Fixture {
        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join(NAME);
        let mut gcc = Command::new("gcc");
        gcc.args(["-O2", "-s", "analysis/tests/programs/two_lists.c", "-o"])
            .arg(&program);
        assert!(gcc.status().unwrap().success());
        Fixture { folder, program }
    }

    /// Runs ptrpress with these words and then the program.
    fn attempt(&self, words: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ptrpress"));
        command
            .args(words.split(' '))
            .arg(&self.program)
            .env("XDG_CACHE_HOME", self.folder.path())
            .current_dir(&self.folder);
        command.output().unwrap()
    }

    fn ptrpress(&self, words: &str) -> String {
        let output = self.attempt(words);
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{output:?}"
        );
        String::from_utf8(output.stdout).unwrap()
    }

    /// The states of the two lists' pools after a run with these options.
    fn run(&self, options: &str) -> Vec<String> {
        let native = Command::new(&self.program).output().unwrap().stdout;
        assert_eq!(
            self.ptrpress(&format!("run {options} --stats stats --"))
                .as_bytes(),
            native
        );
        let stats = fs::read(self.folder.path().join("stats")).unwrap();
        let stats: Value = serde_json::from_slice(&stats).unwrap();
        let pools = stats["pools"].as_array().unwrap();
        // List A has 1000 nodes, and list B one more.
        let state = |objects| {
            &pools
                .iter()
                .find(|it| it["peak_objects"] == objects)
                .unwrap()["state"]
        };
        [1000, 1001]
            .map(|objects| state(objects).as_str().unwrap().to_owned())
            .to_vec()
    }
}

#[test]
fn text_shows_the_saving_or_the_instruction_in_the_way() {
    let text = Fixture::new().ptrpress("analyze");
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "1 of 2 heap nodes can be compressed",
        "0 8 pointer to node 0 4 index 8 4 integer 4 raw 12 4 (hole) 0 constant",
        "saves 8 bytes an object: 16 wide, 8 compressed",
        "stays wide (collapsed)",
        ": mov byte ptr [",
    ] {
        assert!(words.contains(expected), "{expected}\n{text}");
    }
}

#[test]
fn json_has_the_documented_members() {
    let graph: Value =
        serde_json::from_str(&Fixture::new().ptrpress("analyze --format JSON")).unwrap();
    let (site, a, b) = (&graph["sites"][0], &graph["nodes"][0], &graph["nodes"][1]);
    let members = |value: &Value, names: &str| -> Value {
        names.split(' ').map(|it| value[it].clone()).collect()
    };
    assert_eq!(graph["version"], 1);
    assert!(
        site["site"]
            .as_str()
            .unwrap()
            .starts_with(&format!("{NAME}+0x"))
    );
    assert_eq!(
        members(site, "allocator size node"),
        json!(["malloc", 16, 0])
    );
    let summary = "id size collapsed compressible reason";
    assert_eq!(members(a, summary), json!([0, 16, false, true, null]));
    assert_eq!(
        members(b, summary),
        json!([1, 16, true, false, "collapsed"])
    );
    assert_eq!(a["flags"], "HMR");
    assert_eq!(
        members(&a["fields"][0], "offset size points_to"),
        json!([0, 8, 0])
    );
    assert_eq!(
        members(&a["fields"][1], "offset size points_to"),
        json!([8, 4, null])
    );
}

#[test]
fn dot_renders_with_the_name_as_text() {
    let fixture = Fixture::new();
    let dot = fixture.ptrpress("analyze --format dot");
    assert!(dot.contains("n0:f0:e -> n0:head"), "{dot}");
    let path = fixture.folder.path().join("graph.dot");
    fs::write(&path, dot).unwrap();
    let Ok(drawn) = Command::new("dot").arg("-Tsvg").arg(path).output() else {
        assert!(
            std::env::var_os("PTRPRESS_NO_SKIP").is_none_or(|it| it == "0"),
            "graphviz is not installed"
        );
        return;
    };
    assert!(drawn.status.success(), "{drawn:?}");
    let svg = String::from_utf8(drawn.stdout).unwrap();
    assert!(
        svg.contains("two &lt;&quot;lists&quot;&gt; &amp; \\N+0x"),
        "{svg}"
    );
}

/// Compiles the declarations with an assertion of each member's offset, and returns how many those are.
fn compile(declarations: &str) -> usize {
    let (mut source, mut structure, mut members) = (declarations.to_owned(), "", 0);
    for line in declarations.lines() {
        if let Some(rest) = line.strip_prefix("struct __attribute__((packed)) ") {
            structure = rest.trim_end_matches(" {");
        } else if let Some((_, rest)) = line.split_once("at_").filter(|_| line.starts_with("    "))
        {
            let offset = rest.split([';', '[']).next().unwrap();
            source += &format!(
                "_Static_assert(__builtin_offsetof(struct {structure}, at_{offset}) == {offset}, \"\");\n"
            );
            members += 1;
        }
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, source).unwrap();
    let mut gcc = Command::new("gcc");
    gcc.args("-std=c11 -Wall -Wextra -pedantic -Werror -fsyntax-only -x c".split(' '));
    let output = gcc.arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    members
}

#[test]
fn c_declarations_compile_with_every_member_in_its_place() {
    let mut fixture = Fixture::new();
    let program = fixture.program.with_file_name("*??\n#error \\");
    fs::rename(&fixture.program, &program).unwrap();
    fixture.program = program;
    let declarations = fixture.ptrpress("analyze --c");
    assert!(
        declarations.contains("struct node0 *at_0;\n    int32_t at_8;\n    uint8_t hole_12[4];")
    );
    assert!(compile(&declarations) >= 2);
    fixture.program = "/bin/bash".into();
    assert!(compile(&fixture.ptrpress("analyze --format c")) > 100);
}

#[test]
fn a_saved_plan_is_followed_edited_and_tied_to_its_build() {
    let fixture = Fixture::new();
    assert_eq!(fixture.run("--mode static"), ["compressed", "wide"]);
    fixture.ptrpress("analyze --save-plan plan");
    assert_eq!(fixture.run("--plan plan"), ["compressed", "wide"]);

    let path = fixture.folder.path().join("plan");
    let plan = fs::read_to_string(&path).unwrap();
    fs::write(
        &path,
        plan.replacen("\"exclude\": false", "\"exclude\": true", 1),
    )
    .unwrap();
    assert_eq!(fixture.run("--plan plan"), ["wide", "wide"]);

    let rebuilt = [fs::read(&fixture.program).unwrap(), vec![0]].concat();
    fs::write(&fixture.program, rebuilt).unwrap();
    let refused = fixture.attempt("run --plan plan --");
    assert_eq!(refused.status.code(), Some(125));
    assert!(
        String::from_utf8_lossy(&refused.stderr).contains("another build"),
        "{refused:?}"
    );
}

#[test]
fn a_plan_never_overwrites_the_program() {
    let fixture = Fixture::new();
    std::os::unix::fs::symlink(&fixture.program, fixture.folder.path().join("link")).unwrap();
    assert_eq!(
        fixture.attempt("analyze --save-plan link").status.code(),
        Some(125)
    );
    assert!(fs::read(&fixture.program).unwrap().starts_with(b"\x7fELF"));
}
