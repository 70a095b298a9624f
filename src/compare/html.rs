//! The report as one web page, with inline styles and drawings and no script.
//! maud escapes every value, so text from users and binaries stays text.

mod chart;
mod graph;
mod layout;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::report::{Comparison, Memory, Report, Row};
use super::table;
use super::variant::Kind;
use crate::table::Table;
use crate::units::{self, printable};

pub fn page(report: &Report) -> String {
    let comparisons = &report.comparisons;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "ptrpress compare: " (printable(&comparisons[0].command[0])) }
                style { (PreEscaped(include_str!("html/page.css"))) }
            }
            body {
                p.product { "ptrpress " (env!("CARGO_PKG_VERSION")) " compare" }
                @if comparisons.len() > 1 { (chart::scan(comparisons)) }
                @for comparison in comparisons { (article(comparison)) }
            }
        }
    };
    page.into_string()
}

fn article(comparison: &Comparison) -> Markup {
    let scale = comparison.native().seconds;
    let memory = |it: Memory| (it.ratio, it.within_noise, units::bytes(it.bytes));
    let time = |row: &Row| {
        let amount = units::seconds(row.seconds, scale);
        (row.time_ratio, row.time_within_noise, amount)
    };
    let pools = comparison.large_pools();
    html! {
        article {
            h1 { code { (printable(&comparison.title())) } }
            p.verdict.mismatch[!comparison.outputs_match] { (printable(&comparison.verdict)) }
            div.pair {
                @if comparison.drive.is_some() {
                    section { h2 { "Steady memory" } (bars(comparison, |row| memory(row.memory()))) }
                }
                section { h2 { "Peak memory" } (bars(comparison, |row| memory(row.peak()))) }
                section { h2 { "Wall time" } (bars(comparison, time)) }
            }
            (grid(&table::variants(comparison)))
            p.note { (printable(&table::notes(comparison).join(" "))) }
            h2 { "Memory over time" }
            (chart::timeline(comparison))
            @if !pools.is_empty() {
                h2 { "Layouts, byte by byte" }
                (layout::pools(&pools))
                h2 { "Graph of pools" }
                (graph::pools(&pools))
            }
        }
    }
}

/// `figure` gives a row's ratio to native, whether that is noise, and the amount itself.
fn bars(comparison: &Comparison, figure: impl Fn(&Row) -> (f64, Option<bool>, String)) -> Markup {
    let ratios = comparison.rows.iter().map(|row| figure(row).0);
    let longest = ratios.fold(1.0, f64::max);
    html! {
        div.bars {
            @for (index, row) in comparison.rows.iter().enumerate() {
                @let (ratio, within_noise, amount) = figure(row);
                span.name { (printable(&row.name)) }
                span.bar.(colour(index, row)) style=(format!("width:{:.1}%", 100.0 * ratio / longest)) {}
                span.number { (amount) }
                b.number { (table::ratio(ratio, within_noise)) }
            }
        }
    }
}

fn grid(table: &Table) -> Markup {
    html! {
        div.scroll { table {
            @for (index, row) in table.rows.iter().enumerate() {
                tr {
                    @for (column, cell) in row.iter().enumerate() {
                        @let number = table.numbers.contains(&column);
                        @if index == 0 { th.number[number] { (cell) } } @else { td.number[number] { (printable(cell)) } }
                    }
                }
            }
        } }
    }
}

/// The class that gives the variant at `index` the same colour in every drawing.
fn colour(index: usize, row: &Row) -> &'static str {
    match row.kind {
        Kind::Native => "native",
        Kind::PoolOnly => "pool-only",
        Kind::Compressed => "compressed",
        Kind::Advised => "advised",
        Kind::Peer | Kind::Also => ["other-a", "other-b", "other-c", "other-d"][index % 4],
    }
}

#[cfg(test)]
mod tests {
    use super::super::example;
    use super::*;

    #[test]
    fn the_page_has_every_drawing_and_needs_nothing_else() {
        let page = page(&example::report());
        assert_eq!(page.matches("class=\"bar ").count(), 8);
        assert_eq!(page.matches("<polyline").count(), 4);
        assert_eq!(page.matches("class=\"event ").count(), 3);
        assert_eq!(page.matches("class=\"edge\"").count(), 4);
        assert!(page.contains("+48: index into pool 3, 8 to 4 bytes"));
        assert!(page.contains("Its address reached the kernel"));
        assert!(page.contains("=&lt;b&gt;|") && !page.contains("<b>|"));
        for foreign in [
            "<script", "<link", "src=", "href=", "http", "@import", "NaN",
        ] {
            assert!(!page.contains(foreign), "{foreign}");
        }
    }
}
