//! What a run printed and how it ended, and where two runs differ in that.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::iter::zip;
use std::process::ExitStatus;

use serde::Serialize;

/// How `ptrpress run` starts a line of its own, as when it says why it cannot help a program.
const NOTICE: &str = "ptrpress: ";
const LONGEST_QUOTE: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    Status,
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    pub part: Part,
    pub detail: String,
}

pub struct Output {
    pub status: ExitStatus,
    pub stdout: File,
    pub stderr: File,
}

impl Output {
    pub fn differences(&self, native: &Output) -> io::Result<Vec<Difference>> {
        let mut differences = Vec::new();
        let mut note = |part, detail| differences.push(Difference { part, detail });
        let (ours, theirs) = (self.status, native.status);
        if ours != theirs {
            note(Part::Status, format!("it ends with {ours}, not {theirs}"));
        }
        if let Some(line) = first_differing_line(reader(&self.stdout)?, reader(&native.stdout)?)? {
            note(Part::Stdout, format!("stdout differs at line {line}"));
        }
        if let Some(line) = first_differing_line(self.own_stderr()?, native.own_stderr()?)? {
            note(Part::Stderr, format!("stderr differs at line {line}"));
        }
        Ok(differences)
    }

    fn own_stderr(&self) -> io::Result<impl BufRead> {
        let has_notice = notice(&self.stderr)?.is_some();
        let mut stderr = reader(&self.stderr)?;
        if has_notice {
            stderr.skip_until(b'\n')?;
        }
        Ok(stderr)
    }
}

/// What ptrpress said before it became the program.
pub fn notice(stderr: &File) -> io::Result<Option<String>> {
    Ok(first_line(stderr)?.strip_prefix(NOTICE).map(String::from))
}

pub fn first_line(file: &File) -> io::Result<String> {
    let mut line = Vec::new();
    (reader(file)?.take(LONGEST_QUOTE)).read_until(b'\n', &mut line)?;
    Ok(String::from_utf8_lossy(&line).trim_end().to_owned())
}

pub fn last_line(mut file: &File) -> io::Result<String> {
    let (start, mut end) = (
        file.metadata()?.len().saturating_sub(LONGEST_QUOTE),
        Vec::new(),
    );
    file.seek(SeekFrom::Start(start))?;
    file.read_to_end(&mut end)?;
    let end = String::from_utf8_lossy(&end);
    Ok(end.trim_end().lines().last().unwrap_or_default().to_owned())
}

fn reader(mut file: &File) -> io::Result<BufReader<&File>> {
    file.rewind()?;
    Ok(BufReader::with_capacity(64 << 10, file))
}

fn first_differing_line(
    mut ours: impl BufRead,
    mut native: impl BufRead,
) -> io::Result<Option<usize>> {
    let mut line = 1;
    loop {
        let (left, right) = (ours.fill_buf()?, native.fill_buf()?);
        if left.is_empty() && right.is_empty() {
            return Ok(None);
        }
        let same = zip(left, right).take_while(|(a, b)| a == b).count();
        if same == 0 {
            return Ok(Some(line));
        }
        line += left[..same].iter().filter(|&&byte| byte == b'\n').count();
        ours.consume(same);
        native.consume(same);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_line_across_buffers() {
        let line = |ours: &str, native: &str| {
            let ours = BufReader::with_capacity(3, ours.as_bytes());
            first_differing_line(ours, native.as_bytes()).unwrap()
        };
        assert_eq!(line("", ""), None);
        assert_eq!(line("one\ntwo\n", "one\ntwo\n"), None);
        assert_eq!(line("one\ntwo\nsix\n", "one\ntwo\nsax\n"), Some(3));
        assert_eq!(line("one\n", "one\ntwo\n"), Some(2));
        assert_eq!(line("one\n", "one"), Some(1));
    }
}
