//! A program with a library of its own, as `analyze`, static mode and `rewrite` see it.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

const BESIDE: &str = "-Wl,-rpath,$ORIGIN/lib";

struct Fixture(TempDir);

impl Fixture {
    /// `reader`, and `lib/libshelf.so`.
    fn new(flags: &str) -> Fixture {
        let fixture = Fixture(tempfile::tempdir().unwrap());
        fs::create_dir(fixture.path("lib")).unwrap();
        fixture.build_library("-O2");
        fixture.gcc("reader.c", &format!("-O2 -o reader -Llib -lshelf {flags}"));
        fixture
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn gcc(&self, source: &str, flags: &str) {
        let source = std::path::absolute("tests/programs").unwrap().join(source);
        let mut gcc = Command::new("gcc");
        gcc.arg(source).args(flags.split_whitespace()).arg("-s");
        assert!(gcc.current_dir(&self.0).status().unwrap().success());
    }

    fn build_library(&self, level: &str) {
        self.gcc(
            "shelf.c",
            &format!("{level} -shared -fPIC -o lib/libshelf.so"),
        );
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ptrpress"));
        command.args(words.split(' ')).current_dir(&self.0);
        command
            .env("XDG_CACHE_HOME", self.path("cache"))
            .env_remove("LD_LIBRARY_PATH");
        command
    }

    /// What it prints to standard output and to standard error.
    fn ptrpress(&self, words: &str) -> (String, String) {
        printed(self.command(words).output().unwrap())
    }

    fn graph(&self, words: &str) -> (Value, String) {
        let (json, errors) = self.ptrpress(&format!("analyze --format json {words}"));
        (serde_json::from_str(&json).unwrap(), errors)
    }

    /// The sizes of the objects that a run with these options has compressed, and its errors.
    fn compressed(&self, options: &str) -> (Vec<u64>, String) {
        let (output, errors) = self.ptrpress(&format!("run {options} --stats stats -- ./reader"));
        (self.compressed_by(output), errors)
    }

    /// The same for the run that has left this output and the file `stats`.
    fn compressed_by(&self, output: String) -> Vec<u64> {
        assert_eq!(
            output,
            printed(Command::new(self.path("reader")).output().unwrap()).0
        );
        let stats: Value = serde_json::from_slice(&fs::read(self.path("stats")).unwrap()).unwrap();
        let pools = stats["pools"].as_array().unwrap().iter();
        let compressed =
            pools.filter(|it| it["state"] == "compressed" && it["peak_objects"] == 30000);
        let mut sizes = Vec::from_iter(compressed.map(|it| it["object_bytes"].as_u64().unwrap()));
        sizes.sort_unstable();
        sizes
    }

    fn cached_summaries(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.path("cache/ptrpress"))
            .unwrap()
            .map(|it| it.unwrap().path());
        paths
            .filter(|it| it.extension().unwrap() == "summaries")
            .collect()
    }
}

fn printed(output: Output) -> (String, String) {
    assert!(output.status.success(), "{output:?}");
    [output.stdout, output.stderr]
        .map(|it| String::from_utf8(it).unwrap())
        .into()
}

/// The size and the module of each site that has a size.
fn sites(graph: &Value) -> Vec<(u64, &str)> {
    let sites = graph["sites"].as_array().unwrap().iter();
    let sized = sites.filter_map(|it| {
        Some((
            it["size"].as_u64()?,
            it["site"].as_str()?.split_once('+')?.0,
        ))
    });
    let mut sites = Vec::from_iter(sized);
    sites.sort_unstable();
    sites
}

fn node(graph: &Value, bytes: u64) -> &Value {
    let mut nodes = graph["nodes"].as_array().unwrap().iter();
    nodes.find(|it| it["size"] == bytes).unwrap()
}

const ALL_SITES: [(u64, &str); 3] = [(16, "reader"), (24, "libshelf.so"), (40, "reader")];

#[test]
fn wrappers_and_hooks_in_a_library_give_sites() {
    // Without -fPIC, the program has its own copy of the hook.
    for flags in [
        "",
        "-fPIC",
        "-fno-pie -no-pie",
        "-fno-plt -Wl,--disable-new-dtags",
    ] {
        let (graph, errors) = Fixture::new(&format!("{BESIDE} {flags}")).graph("reader");
        assert_eq!(
            (&sites(&graph)[..], &*errors),
            (&ALL_SITES[..], ""),
            "{flags}"
        );
        assert_eq!(
            node(&graph, 16)["fields"][1]["points_to"],
            node(&graph, 24)["id"]
        );
        let functions = node(&graph, 24)["functions"].as_array().unwrap();
        assert!(functions.contains(&json!("shelf_pages")), "{functions:?}");
    }
}

#[test]
fn a_library_or_a_program_can_be_taken_by_itself() {
    let fixture = Fixture::new(BESIDE);
    assert_eq!(sites(&fixture.graph("lib/libshelf.so").0), [ALL_SITES[1]]);
    assert_eq!(sites(&fixture.graph("--no-libraries reader").0), []);
}

#[test]
fn a_missing_or_damaged_library_gets_a_line() {
    let fixture = Fixture::new("");
    let (graph, errors) = fixture.graph("reader");
    assert_eq!(
        errors,
        "ptrpress: the library libshelf.so is not analysed: it was not found\n"
    );
    assert_eq!(sites(&graph), []);

    let with_path = || {
        let mut command = fixture.command("analyze reader");
        printed(
            command
                .env("LD_LIBRARY_PATH", "nowhere:lib")
                .output()
                .unwrap(),
        )
    };
    assert!(with_path().0.contains("libshelf.so+0x"));
    let library = fs::read(fixture.path("lib/libshelf.so")).unwrap();
    for (bytes, cause) in [
        (0, "it is empty"),
        (3, "not an ELF file"),
        (5000, "damaged"),
    ] {
        fs::write(fixture.path("lib/libshelf.so"), &library[..bytes]).unwrap();
        let errors = with_path().1;
        let is_clear = errors.contains("libshelf.so is not analysed") && errors.contains(cause);
        assert!(is_clear && errors.lines().count() == 1, "{errors}");
    }
}

#[test]
fn the_systems_libraries_are_found() {
    let fixture = Fixture::new("");
    let (graph, errors) = fixture.graph("/bin/ls");
    let mut modules = sites(&graph).into_iter().map(|it| it.1);
    let has_selinux = printed(Command::new("ldd").arg("/bin/ls").output().unwrap())
        .0
        .contains("libselinux");
    assert_eq!(
        (modules.any(|it| it.starts_with("libselinux")), &*errors),
        (has_selinux, "")
    );
}

#[test]
fn an_analysis_on_the_side_leaves_out_large_libraries() {
    for (library_bytes, analysed) in [(1 << 20, 2), (5 << 20, 1)] {
        let fixture = Fixture::new(BESIDE);
        let library = fs::File::options()
            .write(true)
            .open(fixture.path("lib/libshelf.so"));
        library.unwrap().set_len(library_bytes).unwrap();
        fixture.ptrpress("cache --detached reader");
        assert_eq!(fixture.cached_summaries().len(), analysed);
    }
}

#[test]
fn summaries_are_cached_by_content() {
    let fixture = Fixture::new(BESIDE);
    let fresh = fixture.graph("reader");
    assert_eq!(fixture.graph("reader"), fresh);
    fixture.graph("lib/libshelf.so");
    assert_eq!(fixture.cached_summaries().len(), 2);
    for path in fixture.cached_summaries() {
        let mut bytes = fs::read(&path).unwrap();
        bytes[20] ^= 0x55;
        fs::write(path, bytes).unwrap();
    }
    assert_eq!(fixture.graph("reader"), fresh);
    fixture.build_library("-O0");
    let rebuilt = fixture.graph("reader");
    assert!(rebuilt != fresh && sites(&rebuilt.0) == ALL_SITES);
    assert_eq!(fixture.cached_summaries().len(), 3);
}

#[test]
fn static_mode_compresses_a_librarys_pool_whatever_its_build() {
    let fixture = Fixture::new(BESIDE);
    for level in ["-O2", "-O0"] {
        fixture.build_library(level);
        assert_eq!(
            fixture.compressed("--mode static"),
            (vec![16, 24, 40], String::new())
        );
    }
}

#[test]
fn a_plan_loses_only_the_part_of_a_library_that_has_changed() {
    let fixture = Fixture::new(BESIDE);
    fixture.ptrpress("analyze --save-plan plan reader");
    assert_eq!(
        fixture.compressed("--plan plan"),
        (vec![16, 24, 40], String::new())
    );
    fixture.build_library("-O1");
    let (sizes, errors) = fixture.compressed("--plan plan");
    assert!(
        errors.contains("libshelf.so has changed") && errors.lines().count() == 1,
        "{errors}"
    );
    assert_eq!(sizes, [16, 40]);
}

#[test]
fn rewrite_plans_what_the_program_touches_and_leaves_the_rest_to_run_time() {
    let fixture = Fixture::new(BESIDE);
    let account = fixture.ptrpress("rewrite --threshold 64K reader -o out").0;
    let mut out = Command::new(fixture.path("out"));
    let output = printed(
        out.env("PTRPRESS_STATS", fixture.path("stats"))
            .output()
            .unwrap(),
    );
    assert_eq!(fixture.compressed_by(output.0), [16, 24, 40]);
    let (planned, rest) = account.split_once("in-library").unwrap();
    assert!(planned.contains("objects of 16 bytes") && planned.contains("objects of 40 bytes"));
    assert!(rest.contains("libshelf.so+0x"), "{account}");
}

#[test]
fn stats_add_counts_and_what_each_field_held() {
    let fixture = Fixture::new(BESIDE);
    assert_eq!(fixture.compressed("--threshold 64K").0, [16, 24, 40]);
    let graph = fixture.graph("--stats stats reader").0;
    let book = node(&graph, 24);
    let seen = [0, 1, 2].map(|it| book["fields"][it]["seen"]["held"].clone());
    assert_eq!(
        json!([book["objects"], seen]),
        json!([30000, ["pointers", "small", "zero"]])
    );
    for format in ["text", "c"] {
        let text = fixture
            .ptrpress(&format!("analyze --stats stats --format {format} reader"))
            .0;
        for expected in ["30.0k", "always zero", "fits in 1 byte"] {
            assert!(text.contains(expected), "{expected}\n{text}");
        }
    }

    let stats = fs::read_to_string(fixture.path("stats")).unwrap();
    fs::write(
        fixture.path("saved"),
        format!("\u{feff}{}\r\n", stats.replace(',', ",\r\n")),
    )
    .unwrap();
    assert_eq!(fixture.graph("--stats saved reader").0, graph);
    fs::write(
        fixture.path("later"),
        stats.replacen("\"version\":1", "\"version\":2", 1),
    )
    .unwrap();
    fs::write(fixture.path("other"), stats.replace("+0x", "+0xf")).unwrap();
    let refusals = [
        ("later", "version 2"),
        ("other", "another"),
        ("reader", "not from `run --stats`"),
        ("/dev/zero", "not a regular file"),
        ("stats --save-plan stats", "would overwrite"),
    ];
    for (file, cause) in refusals {
        let output = fixture
            .command(&format!("analyze --stats {file} reader"))
            .output()
            .unwrap();
        let is_clear = String::from_utf8_lossy(&output.stderr).contains(cause);
        assert!(is_clear && output.status.code() == Some(125), "{output:?}");
    }
}
