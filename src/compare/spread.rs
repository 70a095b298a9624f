//! A quantity measured several times, and whether two of them really differ.

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub median: f64,
    pub mean: f64,
    /// The sample standard deviation, which takes two runs.
    pub stddev: Option<f64>,
    pub min: f64,
    pub max: f64,
    pub runs: usize,
}

impl Spread {
    /// `values` must not be empty.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let runs = values.len();
        let mean = values.iter().sum::<f64>() / runs as f64;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        Self {
            median: values[(runs - 1) / 2].midpoint(values[runs / 2]),
            mean,
            stddev: (runs > 1).then(|| (squares / (runs - 1) as f64).sqrt()),
            min: values[0],
            max: values[runs - 1],
            runs,
        }
    }

    /// Whether a two-sided t-test at 95% fails to tell the two apart. Unknown after one run.
    pub fn within_noise_of(&self, other: &Spread) -> Option<bool> {
        let variance_of_mean = |spread: &Spread| Some(spread.stddev?.powi(2) / spread.runs as f64);
        let error = (variance_of_mean(self)? + variance_of_mean(other)?).sqrt();
        Some((self.mean - other.mean).abs() <= critical_t(self.runs + other.runs - 2) * error)
    }
}

/// The 97.5th percentile of Student's t, by its Cornish-Fisher expansion: 3% low at 2 degrees of
/// freedom, and within 0.5% from 4 on.
fn critical_t(degrees_of_freedom: usize) -> f64 {
    let inverse = (degrees_of_freedom as f64).recip();
    1.96 + inverse * (2.372 + inverse * (2.823 + inverse * 2.556))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn summarises() {
        let spread = Spread::of([9.0, 1.0, 2.0, 4.0]);
        assert_eq!(
            (spread.median, spread.mean, spread.min, spread.max),
            (3.0, 4.0, 1.0, 9.0)
        );
        assert_eq!(spread.stddev, Some((38.0f64 / 3.0).sqrt()));
    }

    #[test]
    fn tells_a_difference_from_noise() {
        let native = Spread::of([1.0, 1.1, 0.9]);
        assert_eq!(
            Spread::of([1.05, 1.15, 0.95]).within_noise_of(&native),
            Some(true)
        );
        assert_eq!(
            Spread::of([0.5, 0.6, 0.4]).within_noise_of(&native),
            Some(false)
        );
        assert_eq!(Spread::of([0.5]).within_noise_of(&native), None);
    }

    #[test]
    fn critical_values_match_the_tables() {
        for (degrees, exact, tolerance) in [
            (2, 4.303, 0.035),
            (4, 2.776, 0.005),
            (8, 2.306, 0.005),
            (60, 2.0, 0.005),
        ] {
            assert!(
                (critical_t(degrees) / exact - 1.0).abs() < tolerance,
                "{degrees}"
            );
        }
    }
}
