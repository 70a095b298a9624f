//! Line charts: RSS over time, and a scan's ratios over its values.

use maud::{Markup, html};

use super::colour;
use crate::compare::report::{Comparison, Row};
use crate::units::{self, printable};

const MIB: f64 = (1 << 20) as f64;

/// Maps values, from 0 to `x_end` and `y_end`, to the area inside a chart's margins.
struct Plot {
    width: f64,
    x_end: f64,
    y_end: f64,
}

impl Plot {
    const LEFT: f64 = 76.0;
    const RIGHT_MARGIN: f64 = 36.0;
    const TOP: f64 = 22.0;
    const BOTTOM: f64 = 270.0;
    const HEIGHT: f64 = 296.0;

    fn x(&self, value: f64) -> f64 {
        (Self::LEFT + (self.width - Self::LEFT - Self::RIGHT_MARGIN) * value / self.x_end).round()
    }

    fn y(&self, value: f64) -> f64 {
        (Self::BOTTOM - (Self::BOTTOM - Self::TOP) * value / self.y_end).round()
    }

    fn line(&self, class: &str, points: impl Iterator<Item = (f64, f64)>) -> Markup {
        let points: Vec<_> = points
            .map(|(x, y)| format!("{},{}", self.x(x), self.y(y)))
            .collect();
        html! { polyline class=(class) points=(points.join(" ")) {} }
    }

    fn draw(
        &self,
        label: &str,
        x_ticks: &[(f64, String)],
        y_ticks: &[(f64, String)],
        marks: Markup,
    ) -> Markup {
        html! {
            svg.chart viewBox=(format!("0 0 {} {}", self.width, Self::HEIGHT)) role="img" aria-label=(label) {
                @for (value, text) in y_ticks {
                    line.rule x1=(Self::LEFT) x2=(self.x(self.x_end)) y1=(self.y(*value)) y2=(self.y(*value)) {}
                    text x=(Self::LEFT - 8.0) y=(self.y(*value) + 4.0) text-anchor="end" { (text) }
                }
                @for (value, text) in x_ticks {
                    text x=(self.x(*value)) y=(Self::BOTTOM + 18.0) text-anchor="middle" { (text) }
                }
                (marks)
            }
        }
    }
}

/// Labelled multiples of 1, 2 or 5 times a power of ten, from 0 to the first that reaches `end`,
/// and that last multiple.
fn ticks(end: f64, unit: &str) -> (Vec<(f64, String)>, f64) {
    let end = end.max(1e-3);
    let power = 10f64.powf((end / 6.0).log10().floor());
    let step = [1.0, 2.0, 5.0]
        .map(|digit| digit * power)
        .into_iter()
        .find(|step| end / step <= 6.0);
    let step = step.unwrap_or(10.0 * power);
    let decimals = (-step.log10()).ceil().max(0.0) as usize;
    let steps = (end / step).ceil();
    let values = (0..=steps as u32).map(|index| f64::from(index) * step);
    (
        values
            .map(|value| (value, format!("{value:.decimals$}{unit}")))
            .collect(),
        steps * step,
    )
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
    let events = comparison
        .compressed()
        .stats
        .as_ref()
        .map_or(&[][..], |stats| &stats.events);
    let samples = || rows.iter().flat_map(|row| &row.timeline);
    let moments = samples()
        .map(|sample| sample.seconds)
        .chain(events.iter().map(|event| event.seconds));
    let (x_ticks, x_end) = ticks(moments.fold(0.0, f64::max), " s");
    let (y_ticks, y_end) = ticks(
        samples()
            .map(|sample| sample.rss_bytes as f64 / MIB)
            .fold(0.0, f64::max),
        " MiB",
    );
    let plot = Plot {
        width: 960.0,
        x_end,
        y_end,
    };
    let marks = html! {
        @for event in events {
            @let x = plot.x(event.seconds);
            g.event.(event.kind) {
                title { (event.kind) " pool " (event.pool) " at " (units::seconds(event.seconds, x_end)) }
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
        (plot.draw("RSS over time", &x_ticks, &y_ticks, marks))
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
    let parameters = || {
        comparisons
            .iter()
            .flat_map(|comparison| &comparison.parameter)
    };
    let x_ticks = parameters()
        .enumerate()
        .step_by(comparisons.len().div_ceil(6));
    let x_ticks: Vec<_> = x_ticks
        .map(|(index, at)| (index as f64, printable(&at.value)))
        .collect();
    let rows = &comparisons[0].rows;
    let chart = |title: &str, ratio: fn(&Row) -> f64| {
        let all = comparisons.iter().flat_map(|comparison| &comparison.rows);
        let (y_ticks, y_end) = ticks(all.map(ratio).fold(0.0, f64::max), "");
        let plot = Plot {
            width: 470.0,
            x_end: (comparisons.len() - 1) as f64,
            y_end,
        };
        let marks = html! {
            @for (index, row) in rows.iter().enumerate() {
                @let own = comparisons.iter().filter_map(|comparison| comparison.rows.get(index));
                (plot.line(colour(index, row), own.enumerate().map(|(x, row)| (x as f64, ratio(row)))))
            }
        };
        html! { section { h2 { (title) } (plot.draw(title, &x_ticks, &y_ticks, marks)) } }
    };
    html! {
        article {
            h1 { "Scan of " @for at in parameters().take(1) { code { (printable(&at.name)) } } }
            (legend(rows))
            div.pair {
                (chart("Peak memory, as a share of native", |row| row.memory_ratio))
                (chart("Wall time, as a share of native", |row| row.time_ratio))
            }
        }
    }
}
