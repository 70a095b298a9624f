//! Builds the runtime as a shared object, for the CLI to embed.
//!
//! Stable Cargo cannot depend on a cdylib, so this writes a one-line crate around the runtime's
//! source and builds that with a Cargo of its own.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// `initfirst` runs the runtime's constructor before any library can read the environment, and
/// `now` keeps the loader out of its signal handler. These replace the user's flags, because the
/// runtime saves only the registers of baseline x86-64.
const FLAGS: [&str; 4] = [
    "-Clink-arg=-Wl,-z,initfirst",
    "-Clink-arg=-Wl,-z,now",
    "-Cforce-unwind-tables",
    "-Csymbol-mangling-version=v0",
];

fn main() -> Result<(), Box<dyn Error>> {
    // With the unwinder linked in, a launch does not load libgcc_s.
    println!("cargo::rustc-link-lib=static:-bundle,+whole-archive=gcc_eh");
    // Relocating the tables of the other commands would take a tenth of a launch.
    println!("cargo::rustc-link-arg-bins=-no-pie");
    let source = env::var("DEP_PTRPRESS_RUNTIME_SOURCE")?;
    let mut flags = Vec::from(FLAGS.map(String::from));
    let mut root = String::from("ptrpress_runtime::export!();\n");
    // The scripts put the functions that most runs need together. A linker that the user has chosen may not read them.
    if env::var_os("RUSTC_LINKER").is_none()
        && !env::var("CARGO_ENCODED_RUSTFLAGS")?.contains("link")
    {
        let folders = [env::var("CARGO_MANIFEST_DIR")? + "/src", source.clone()];
        let [own, runtime] = folders.map(|it| it + "/order.ld");
        println!("cargo::rerun-if-changed={own}");
        println!("cargo::rustc-link-arg-bins=-T{own}");
        flags.push(format!("-Clink-arg=-T{runtime}"));
        // So that Cargo links again when it changes.
        root += &format!("const _: &str = include_str!({runtime:?});\n");
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    // The object is the same for every profile and for clippy, and slow to build, so they share it:
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out.
    let folder = out
        .ancestors()
        .nth(4)
        .unwrap_or(&out)
        .join("ptrpress-preload");
    let manifest = format!(
        r#"
        package = {{ name = "ptrpress-preload", version = "0.0.0", edition = "2024" }}
        lib = {{ path = "lib.rs", crate-type = ["cdylib"] }}
        dependencies.ptrpress-runtime.path = {source:?}
        profile.release = {{ panic = "abort", lto = true, codegen-units = 1, strip = true }}
        workspace = {{}}
        "#
    );
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("Cargo.toml"), manifest)?;
    if !fs::read_to_string(folder.join("lib.rs")).is_ok_and(|it| it == root) {
        fs::write(folder.join("lib.rs"), root)?;
    }
    fs::copy("Cargo.lock", folder.join("Cargo.lock"))?;
    println!("cargo::rerun-if-changed=Cargo.lock");

    let target = env::var("TARGET")?;
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--release", "--target", &target, "--manifest-path"])
        .arg(folder.join("Cargo.toml"))
        .arg("--target-dir")
        .arg(folder.join("target"))
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the runtime did not build".into());
    }

    let built = folder
        .join("target")
        .join(target)
        .join("release/libptrpress_preload");
    let copy = out.join("runtime.so");
    fs::copy(built.with_extension("so"), &copy)?;
    println!("cargo::rustc-env=PTRPRESS_RUNTIME={}", copy.display());
    let mut hash = DefaultHasher::new();
    hash.write(&fs::read(&copy)?);
    println!("cargo::rustc-env=PTRPRESS_RUNTIME_HASH={:x}", hash.finish());
    // A Makefile rule, in which a space that is part of a path has a backslash before it.
    let rule = fs::read_to_string(built.with_extension("d"))?.replace("\\ ", "\0");
    for input in rule
        .split_whitespace()
        .skip(1)
        .map(|input| input.replace('\0', " "))
    {
        if !PathBuf::from(&input).starts_with(&folder) {
            println!("cargo::rerun-if-changed={input}");
        }
    }
    Ok(())
}
