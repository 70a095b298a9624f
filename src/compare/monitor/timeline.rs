//! Memory over time, in bounded space: when it fills, every other sample goes and the interval doubles.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

const MOST_SAMPLES: usize = 400;
/// Sampling takes at most one part in this many of the time, since it can hold up what it measures.
const SHARE: u32 = 20;
const LONGEST_SLEEP: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    pub rss_bytes: u64,
}

pub struct Timeline {
    pub samples: Vec<Sample>,
    /// Of the samples that have gone too.
    pub peak_bytes: u64,
    interval: Duration,
    due: Duration,
}

impl Timeline {
    pub fn new() -> Self {
        Self {
            samples: vec![Sample::default()],
            peak_bytes: 0,
            interval: Duration::from_millis(2),
            due: Duration::ZERO,
        }
    }

    pub fn sleep(&self) -> Duration {
        self.interval.min(LONGEST_SLEEP)
    }

    pub fn sample(&mut self, elapsed: Duration, measure: impl FnOnce() -> u64) {
        if elapsed < self.due {
            return;
        }
        let (start, rss_bytes) = (Instant::now(), measure());
        if rss_bytes == 0 {
            return; // it is exiting
        }
        let seconds = elapsed.as_secs_f64();
        self.samples.push(Sample { seconds, rss_bytes });
        self.peak_bytes = self.peak_bytes.max(rss_bytes);
        if self.samples.len() == MOST_SAMPLES {
            self.samples = self.samples.iter().copied().step_by(2).collect();
            self.interval *= 2;
        }
        self.due = elapsed + self.interval.max(SHARE * start.elapsed());
    }
}
