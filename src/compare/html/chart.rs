//! Line charts: RSS over time, and a scan's ratios over its values.

use maud::{Markup, html};

use super::colour;
use crate::compare::report::{Comparison, Row};
use crate::units::{self, printable};

const MIB: f64 = (1 << 20) as f64;

/// The values from 0 to `end`, some of them labelled.
#[derive(Clone)]
struct Axis {
    end: f64,
    ticks: Vec<(f64, String)>,
}

/// Maps values to the area inside a chart's margins.
struct Plot {
    width: f64,
    x: Axis,
    y: Axis,
}

impl Plot {
    const LEFT: f64 = 76.0;
    const RIGHT_MARGIN: f64 = 36.0;
    const TOP: f64 = 22.0;
    const BOTTOM: f64 = 270.0;
    const HEIGHT: f64 = 296.0;

    fn x(&self, value: f64) -> f64 {
        (Self::LEFT + (self.width - Self::LEFT - Self::RIGHT_MARGIN) * value / self.x.end).round()
    }

    fn y(&self, value: f64) -> f64 {
        (Self::BOTTOM - (Self::BOTTOM - Self::TOP) * value / self.y.end).round()
    }

    fn line(&self, class: &str, points: impl Iterator<Item = (f64, f64)>) -> Markup {
        let points: Vec<_> = points
            .map(|(x, y)| format!("{},{}", self.x(x), self.y(y)))
            .collect();
        html! { polyline class=(class) points=(points.join(" ")) {} }
    }

    fn draw(&self, label: &str, marks: Markup) -> Markup {
        html! {
            svg.chart viewBox=(format!("0 0 {} {}", self.width, Self::HEIGHT)) role="img" aria-label=(label) {
                @for (value, text) in &self.y.ticks {
                    line.rule x1=(Self::LEFT) x2=(self.x(self.x.end)) y1=(self.y(*value)) y2=(self.y(*value)) {}
                    text x=(Self::LEFT - 8.0) y=(self.y(*value) + 4.0) text-anchor="end" { (text) }
                }
                @for (value, text) in &self.x.ticks {
                    text x=(self.x(*value)) y=(Self::BOTTOM + 18.0) text-anchor="middle" { (text) }
                }
                (marks)
            }
        }
    }
}

/// Labelled multiples of 1, 2 or 5 times a power of ten, from 0 to the first that reaches all `values`.
fn axis(values: impl Iterator<Item = f64>, unit: &str) -> Axis {
    let end = values.fold(1e-3, f64::max);
    let power = 10f64.powf((end / 6.0).log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power);
    let step = steps.find(|step| end / step <= 6.0).unwrap_or(10.0 * power);
    let decimals = (-step.log10()).ceil().max(0.0) as usize;
    let count = (end / step).ceil();
    let values = (0..=count as u32).map(|index| f64::from(index) * step);
    let label = |value| (value, format!("{value:.decimals$}{unit}"));
    Axis {
        end: count * step,
        ticks: values.map(label).collect(),
    }
}

fn legend(rows: &[Row]) -> Markup {
    html! {
        p.legend {
            @for (index, row) in rows.iter().enumerate() { span { i.(colour(index, row)) {} (printable(&row.name)) } }
        }
    }
}

pub fn timeline(comparison: &Comparison) -> Markup {
    let rows = &comparison.rows;
    if rows.iter().all(|row| row.timeline.len() < 3) {
        return html! { p.note { "The runs were too short to sample." } };
    }
    let stats = comparison.compressed().stats.as_ref();
    let events = stats.map_or(&[][..], |stats| &stats.events);
    let samples = || rows.iter().flat_map(|row| &row.timeline);
    let moments = samples().map(|sample| sample.seconds);
    let plot = Plot {
        width: 960.0,
        x: axis(moments.chain(events.iter().map(|it| it.seconds)), " s"),
        y: axis(samples().map(|it| it.rss_bytes as f64 / MIB), " MiB"),
    };
    let marks = html! {
        @for event in events {
            @let x = plot.x(event.seconds);
            g.event.(event.kind) {
                title { (event.kind) " pool " (event.pool) " at " (units::seconds(event.seconds, plot.x.end)) }
                line x1=(x) x2=(x) y1=(Plot::TOP - 8.0) y2=(Plot::BOTTOM) {}
                circle cx=(x) cy=(Plot::TOP - 12.0) r="4.5" {}
            }
        }
        @for (index, row) in rows.iter().enumerate() {
            (plot.line(colour(index, row), row.timeline.iter().map(|sample| (sample.seconds, sample.rss_bytes as f64 / MIB))))
        }
    };
    html! {
        (legend(rows))
        (plot.draw("RSS over time", marks))
        p.legend.note {
            span { "The last run of each variant." }
            @for (kind, meaning) in [("compress", "a pool is compressed"), ("widen", "a field is widened"), ("expand", "a pool is expanded")] {
                @if events.iter().any(|event| event.kind == kind) { span { i.dot.(kind) {} (meaning) } }
            }
        }
    }
}

/// The values are evenly spaced, since they need not be numbers.
pub fn scan(comparisons: &[Comparison]) -> Markup {
    let parameters = || comparisons.iter().flat_map(|it| &it.parameter);
    let ticks = parameters()
        .enumerate()
        .map(|(index, at)| (index as f64, printable(&at.value)));
    let x = Axis {
        end: (comparisons.len() - 1) as f64,
        ticks: ticks.step_by(comparisons.len().div_ceil(6)).collect(),
    };
    // Only some values may have an advised variant.
    let longest = comparisons.iter().max_by_key(|it| it.rows.len());
    let rows = &longest.unwrap_or(&comparisons[0]).rows;
    let chart = |title: &str, ratio: fn(&Row) -> f64| {
        let all = comparisons.iter().flat_map(|comparison| &comparison.rows);
        let (x, y) = (x.clone(), axis(all.map(ratio), ""));
        let plot = Plot { width: 470.0, x, y };
        let marks = html! {
            @for (index, row) in rows.iter().enumerate() {
                @let own = comparisons.iter().map(|it| it.rows.iter().find(|other| other.name == row.name));
                (plot.line(colour(index, row), own.enumerate().filter_map(|(x, row)| Some((x as f64, ratio(row?))))))
            }
        };
        html! { section { h2 { (title) } (plot.draw(title, marks)) } }
    };
    html! {
        article {
            h1 { "Scan of " @for at in parameters().take(1) { code { (printable(&at.name)) } } }
            (legend(rows))
            div.pair {
                @if comparisons[0].drive.is_some() {
                    (chart("Steady memory, as a share of native", |row| row.memory().ratio))
                }
                (chart("Peak memory, as a share of native", |row| row.memory_ratio))
                (chart("Wall time, as a share of native", |row| row.time_ratio))
            }
        }
    }
}
