//! The time that the policy goes by.

/// Stops the clock at this many seconds, so that a run's decisions do not depend on the machine.
pub const VARIABLE: &[u8] = b"PTRPRESS_CLOCK=";

#[derive(Clone, Copy, Default)]
pub enum Clock {
    #[default]
    Cpu,
    Stopped(f64),
}

impl Clock {
    pub fn parse(seconds: &[u8]) -> Option<Self> {
        let seconds: f64 = str::from_utf8(seconds).ok()?.trim().parse().ok()?;
        (seconds >= 0.0).then_some(Self::Stopped(seconds))
    }

    /// How long the program has run for.
    pub fn seconds(self) -> f64 {
        match self {
            Self::Cpu => super::sys::cpu_seconds(),
            Self::Stopped(seconds) => seconds,
        }
    }
}
