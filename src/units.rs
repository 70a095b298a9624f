//! Quantities and foreign text, as people read them.

pub fn bytes(bytes: u64) -> String {
    let units = [" B", " KiB", " MiB", " GiB", " TiB"];
    scaled(bytes as f64, 1024.0, &units)
}

pub fn count(count: u64) -> String {
    scaled(count as f64, 1000.0, &["", "k", "M", "G", "T"])
}

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = usize::from(unit > 0);
    format!("{value:.decimals$}{}", units[unit])
}

/// A time, in the unit that suits a run of `scale` seconds.
pub fn seconds(seconds: f64, scale: f64) -> String {
    if scale < 1.0 {
        format!("{:.1} ms", seconds * 1e3)
    } else {
        format!("{seconds:.3} s")
    }
}

/// Spells out control characters, which would otherwise break a line or steer the terminal.
pub fn printable(text: &str) -> String {
    let spell = |c: char| {
        if c.is_control() {
            c.escape_default().to_string()
        } else {
            c.to_string()
        }
    };
    text.chars().map(spell).collect()
}
