//! Parameter scans: the values to try, and putting one in place of `{NAME}`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use anyhow::{anyhow, ensure};
use serde::Serialize;

use super::Args;
use crate::size;

const MOST_VALUES: usize = 1000;

#[derive(Clone, Serialize)]
pub struct Parameter {
    pub name: String,
    pub value: String,
}

/// What one comparison substitutes: nothing, unless there is a scan.
pub struct Point(pub Option<Parameter>);

impl Point {
    pub fn fill(&self, template: impl AsRef<OsStr>) -> OsString {
        let Some(Parameter { name, value }) = &self.0 else {
            return template.as_ref().to_owned();
        };
        let placeholder = format!("{{{name}}}");
        let mut filled = Vec::new();
        // Arguments need not be UTF-8, but the placeholder lies within a part that is.
        for chunk in template.as_ref().as_bytes().utf8_chunks() {
            filled.extend(chunk.valid().replace(&placeholder, value).bytes());
            filled.extend(chunk.invalid());
        }
        OsString::from_vec(filled)
    }
}

/// One point for each comparison, and at least one.
pub fn points(args: &Args) -> anyhow::Result<Vec<Point>> {
    let (scan, list) = (&args.parameter_scan, &args.parameter_list);
    let step = args.parameter_step_size.as_deref().unwrap_or("1");
    let (name, values) = match (scan.as_deref(), list.as_deref()) {
        (Some([name, min, max]), _) => (name, range(min, max, step)?),
        (_, Some([name, list])) => {
            let values = list.split(',').map(str::trim).filter(|it| !it.is_empty());
            (name, values.map(String::from).collect())
        }
        _ => return Ok(vec![Point(None)]),
    };
    ensure!(
        !values.is_empty(),
        "the list of values for {{{name}}} is empty"
    );
    ensure!(
        values.len() <= MOST_VALUES,
        "a scan takes at most {MOST_VALUES} values: use a larger step, such as -D x2"
    );
    let point = |value| {
        let name = name.clone();
        Point(Some(Parameter { name, value }))
    };
    let points: Vec<Point> = values.into_iter().map(point).collect();

    let scripts = args.prepare.iter().chain(&args.drive);
    let commands = args.command.iter().chain(&args.also).chain(scripts);
    let mut templates = commands
        .map(OsString::as_os_str)
        .chain(args.input.as_ref().map(AsRef::as_ref));
    ensure!(
        templates.any(|template| points[0].fill(template) != template),
        "{{{name}}} appears nowhere in the command, --input, --prepare, --drive or --also"
    );
    Ok(points)
}

/// Stops just past the limit, so that a huge range costs nothing to refuse.
fn range(min: &str, max: &str, step: &str) -> anyhow::Result<Vec<String>> {
    let number = |text: &str| {
        // A size rounds to whole bytes, which would quietly turn a scan from 0.5 into another.
        let fraction = text.trim().parse().is_ok_and(|it: f64| it.fract() != 0.0);
        ensure!(
            !fraction,
            "a scan takes whole numbers: list values like {text} with --parameter-list"
        );
        size::parse(text)
            .map_err(|_| anyhow!("a scan takes numbers such as 1000 or 64k, not {text:?}"))
    };
    let (min, max) = (number(min)?, number(max)?);
    ensure!(
        min <= max,
        "the scan's minimum, {min}, is above its maximum, {max}"
    );
    let (factor, addend) = match step.strip_prefix(['x', 'X', '*']) {
        Some(factor) => (number(factor)?, 0),
        None => (1, number(step)?),
    };
    let next = |value: &u64| value.checked_mul(factor)?.checked_add(addend);
    ensure!(
        next(&min).is_none_or(|second| second > min),
        "a step of {step} never gets past {min}"
    );
    let values = std::iter::successors(Some(min), next).take_while(|&value| value <= max);
    let names = values.map(|value| value.to_string());
    Ok(names.take(MOST_VALUES + 1).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_add_or_multiply() {
        assert_eq!(range("10", "35", "10").unwrap(), ["10", "20", "30"]);
        assert_eq!(range("1k", "16k", "x4").unwrap(), ["1024", "4096", "16384"]);
        assert_eq!(range("1", &u64::MAX.to_string(), "x2").unwrap().len(), 64);
        for (min, max, step) in [
            ("0", "9", "x2"),
            ("1", "9", "0"),
            ("9", "1", "1"),
            ("0.5", "9", "1"),
        ] {
            assert!(range(min, max, step).is_err(), "{min} {max} {step}");
        }
    }

    #[test]
    fn other_bytes_and_braces_are_kept() {
        let point = Point(Some(Parameter {
            name: "n".into(),
            value: "7".into(),
        }));
        let filled = point.fill(OsStr::from_bytes(b"\xff{n}{m}{n}"));
        assert_eq!(filled.as_bytes(), b"\xff7{m}7");
    }
}
