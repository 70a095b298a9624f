//! When the stats are written while the program runs.
//!
//! The runtime has no thread and no timer, so it can write only while it has other work. A program
//! may go idle after any of that, which is why news does not wait for the period.

use analysis::reason::Reason;

const PERIOD_SECONDS: f64 = 1.0;
/// Writing takes at most one part in this many of the time, but for the news that cannot wait.
const SHARE: f64 = 200.0;
/// The first switch is written at once, and so is the one that makes this many times the last count.
const GROWTH: u64 = 4;

/// How many switches there have been, and why the runtime has given up.
pub type News = (u64, Option<Reason>);

pub struct Schedule {
    written: News,
    /// The earliest time for news, and the time for anything else.
    affordable: f64,
    due: f64,
}

impl Schedule {
    pub fn new(now: f64) -> Self {
        Self {
            written: (0, None),
            affordable: now,
            due: now + PERIOD_SECONDS,
        }
    }

    pub fn is_due(&self, now: f64, news: News) -> bool {
        let cannot_wait = news.1 != self.written.1 || news.0 >= (GROWTH * self.written.0).max(1);
        cannot_wait || now >= self.due || news != self.written && now >= self.affordable
    }

    pub fn hasten(&mut self) {
        self.due = 0.0;
    }

    /// The `news` was dealt with from `start` to `end`.
    pub fn done(&mut self, news: News, start: f64, end: f64) {
        self.written = news;
        self.affordable = end + SHARE * (end - start);
        self.due = self.affordable.max(end + PERIOD_SECONDS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_of_switches_takes_a_small_share() {
        let (mut schedule, mut now, mut writes) = (Schedule::new(0.0), 0.0, 0);
        for switches in 1..=100_000 {
            now += 1e-4;
            if schedule.is_due(now, (switches, None)) {
                schedule.done((switches, None), now, now + 1e-3);
                (now, writes) = (now + 1e-3, writes + 1);
            }
        }
        assert!((45..60).contains(&writes), "{writes}");
    }

    #[test]
    fn news_comes_before_the_period() {
        let mut schedule = Schedule::new(5.0);
        assert!(!schedule.is_due(5.9, (0, None)) && schedule.is_due(6.0, (0, None)));
        assert!(schedule.is_due(5.0, (1, None)));
        schedule.done((1, None), 5.0, 5.001);
        assert!(!schedule.is_due(5.1, (2, None)) && schedule.is_due(5.3, (2, None)));
        assert!(schedule.is_due(5.1, (1, Some(Reason::AsyncIo))));
        assert!(!schedule.is_due(5.9, (1, None)));
    }
}
