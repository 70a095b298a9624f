//! Starts programs. `Job::under_ptrpress` is the one place that knows how a job gets compressed.

use super::compile::Build;
use super::{repository, setting};
use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

pub const STATS_FILE: &str = "stats.json";

/// Where the policy's clock stands, in seconds, unless a case sets it: a run can afford a great deal.
const CLOCK: &str = "100";

pub fn ptrpress() -> String {
    std::env::var("PTRPRESS_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_ptrpress").into())
}

pub fn confine() -> Result<PathBuf> {
    Build::USUAL.cached(&repository().join("tests/cases/confine.c"), &[], "confine")
}

/// A program with everything that it is given.
#[derive(Clone, Default)]
pub struct Job {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    /// `NAME=value` words.
    pub environment: Vec<String>,
    /// Linked into the working directory under their own names.
    pub files: Vec<PathBuf>,
    /// `ulimit -v`, in bytes.
    pub address_space: Option<u64>,
    /// Arguments for `tests/cases/confine.c`, which then starts both runs.
    pub confinement: Vec<String>,
    /// It is compressed by `rewrite` instead of `run`, and both its runs are under `env -i`.
    pub rewritten: bool,
}

impl Job {
    pub fn new(program: PathBuf, arguments: &str) -> Job {
        let arguments = super::words(arguments);
        Job {
            program,
            arguments,
            ..Job::default()
        }
    }

    pub fn rewritten(self) -> Job {
        Job {
            rewritten: true,
            ..self
        }
    }

    pub fn natively(&self, directory: &Path) -> Result<Outcome> {
        self.launch(directory, &[])
    }

    pub fn under_ptrpress(&self, directory: &Path, options: &[String]) -> Result<Outcome> {
        if self.rewritten {
            return self.rewrite(directory, options)?.launch(directory, &[]);
        }
        let mut launcher = vec![
            ptrpress(),
            "run".into(),
            "--stats".into(),
            STATS_FILE.into(),
        ];
        launcher.extend_from_slice(options);
        launcher.push("--".into());
        self.launch(directory, &launcher)
    }

    /// The same job with a rewritten copy of its program.
    fn rewrite(&self, directory: &Path, options: &[String]) -> Result<Job> {
        let folder = directory.join("rewritten");
        let program = folder.join(self.program.file_name().context("a program has no name")?);
        let [input, output] = [&self.program, &program].map(|path| path.display().to_string());
        let command = [ptrpress(), "rewrite".into(), input, "-o".into(), output];
        fs::create_dir_all(&folder)?;
        let outcome = execute(&folder, &[&command, options].concat())?;
        ensure!(outcome.status.success(), "{}", outcome.describe());
        Ok(Job {
            program,
            ..self.clone()
        })
    }

    fn launch(&self, directory: &Path, launcher: &[String]) -> Result<Outcome> {
        fs::create_dir_all(directory)?;
        for file in &self.files {
            let name = file.file_name().context("a job's file has no name")?;
            std::os::unix::fs::symlink(file, directory.join(name))?;
        }
        let mut command = Vec::new();
        if let Some(bytes) = self.address_space {
            command.extend(["prlimit".into(), format!("--as={bytes}")]);
        }
        if self.rewritten {
            command.extend([
                "env".into(),
                "-i".into(),
                format!("PTRPRESS_STATS={STATS_FILE}"),
                format!("PTRPRESS_CLOCK={CLOCK}"),
            ]);
            command.extend_from_slice(&self.environment);
        } else if !self.environment.is_empty() {
            command.push("env".into());
            command.extend_from_slice(&self.environment);
        }
        if !self.confinement.is_empty() {
            command.push(confine()?.display().to_string());
            command.extend_from_slice(&self.confinement);
            command.push("--".into());
        }
        command.extend_from_slice(launcher);
        command.push(self.program.display().to_string());
        command.extend_from_slice(&self.arguments);
        execute(directory, &command)
    }
}

pub struct Outcome {
    pub pid: u32,
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub peak_rss_kib: i64,
    pub directory: PathBuf,
    /// A shell command that repeats the run.
    pub replay: String,
}

impl Outcome {
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    pub fn errors(&self) -> String {
        String::from_utf8_lossy(&self.stderr).into()
    }

    /// The way the run ended and the end of what it printed, for a failure's message.
    pub fn describe(&self) -> String {
        let tail = |text: String| {
            let lines: Vec<_> = text.lines().collect();
            lines[lines.len().saturating_sub(8)..].join("\n        ")
        };
        let (stdout, stderr) = (tail(self.output()), tail(self.errors()));
        let Outcome { status, replay, .. } = self;
        format!("{status}\nstdout: {stdout}\nstderr: {stderr}\nreplay: {replay}")
    }
}

/// Runs a command to its end in `directory`, which also gets its `stdout` and `stderr`.
pub fn execute(directory: &Path, command: &[impl AsRef<str>]) -> Result<Outcome> {
    let words = || command.iter().map(AsRef::as_ref);
    let replay = format!(
        "(cd {} && {})",
        shlex::try_quote(&directory.to_string_lossy())?,
        shlex::try_join(words())?
    );
    // Children inherit this, and some of them crash on purpose.
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    let pid = Command::new(command[0].as_ref())
        .args(words().skip(1))
        .current_dir(directory)
        // A relative path turns the cache of graphs off, so that no run depends on an earlier one.
        .env("XDG_CACHE_HOME", "none")
        .env("PTRPRESS_CLOCK", CLOCK)
        .stdin(Stdio::null())
        .stdout(File::create(directory.join("stdout"))?)
        .stderr(File::create(directory.join("stderr"))?)
        .process_group(0)
        .spawn()
        .with_context(|| format!("cannot start {replay}"))?
        .id();

    let (sender, ended) = mpsc::channel();
    std::thread::spawn(move || sender.send(wait(pid)));
    let seconds = setting("PTRPRESS_TIMEOUT", 60);
    let Ok(end) = ended.recv_timeout(Duration::from_secs(seconds)) else {
        killpg(Pid::from_raw(pid as i32), Signal::SIGKILL)?;
        bail!("still running after {seconds} s\nreplay: {replay}");
    };
    let (status, peak_rss_kib) = end?;
    Ok(Outcome {
        pid,
        status,
        stdout: fs::read(directory.join("stdout"))?,
        stderr: fs::read(directory.join("stderr"))?,
        peak_rss_kib,
        directory: directory.into(),
        replay,
    })
}

/// `Child::wait`, with the peak RSS as well.
fn wait(pid: u32) -> std::io::Result<(ExitStatus, i64)> {
    let mut status = 0;
    // SAFETY: `rusage` holds only integers.
    let mut usage: nix::libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to live locals.
    if unsafe { nix::libc::wait4(pid as i32, &mut status, 0, &mut usage) } < 0 {
        return Err(std::io::Error::last_os_error());
    }
    Ok((ExitStatus::from_raw(status), usage.ru_maxrss))
}
