//! Tables with aligned columns.

use anstyle::Style;

use crate::stats::Pool;
use crate::units::{self, printable};

/// Cells that are ready to show, the first row being the heading.
pub struct Table {
    pub rows: Vec<Vec<String>>,
    /// The columns that hold numbers, and so line up on the right.
    pub numbers: std::ops::Range<usize>,
}

impl Table {
    pub fn of_pools(pools: &[&Pool]) -> Option<Self> {
        let heading = ["pool", "objects", "object", "record", "state"];
        let mut rows = vec![heading.map(String::from).into()];
        for pool in pools {
            let (record, state) = if pool.is_compressed() {
                (format!("{} B", pool.record_bytes), "compressed".to_owned())
            } else {
                (String::new(), format!("wide: {}", pool.why_wide()))
            };
            let (objects, object) = (units::count(pool.object_count()), pool.object_size());
            rows.push(vec![pool.label(), objects, object, record, state]);
        }
        (rows.len() > 1).then_some(Self {
            rows,
            numbers: 1..4,
        })
    }

    /// The heading is dimmed, which the stream that it is written to undoes where that is not wanted.
    pub fn text(&self) -> String {
        let line = |row: &Vec<String>| row.join("  ").trim_end().to_owned();
        let mut lines: Vec<_> = self.padded(printable).iter().map(line).collect();
        let dimmed = Style::new().dimmed();
        lines[0] = format!("{dimmed}{}{dimmed:#}", lines[0]);
        lines.join("\n")
    }

    /// Each row's cells, escaped and padded to their column's width.
    pub fn padded(&self, escape: fn(&str) -> String) -> Vec<Vec<String>> {
        let escaped = |row: &Vec<String>| row.iter().map(|cell| escape(cell)).collect();
        let mut rows: Vec<Vec<String>> = self.rows.iter().map(escaped).collect();
        for column in 0..rows[0].len() {
            let widths = rows.iter().map(|row| row[column].chars().count());
            let width = widths.max().unwrap_or(0);
            for cell in rows.iter_mut().map(|row| &mut row[column]) {
                *cell = if self.numbers.contains(&column) {
                    format!("{cell:>width$}")
                } else {
                    format!("{cell:width$}")
                };
            }
        }
        rows
    }
}
