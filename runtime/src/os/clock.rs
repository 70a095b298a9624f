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

    /// How long this thread has run for, which stands still with the rest.
    pub fn thread_seconds(self) -> f64 {
        match self {
            Self::Cpu => super::sys::thread_seconds(),
            Self::Stopped(_) => 0.0,
        }
    }

    /// How long plain instructions take now, against the usual 8 to a nanosecond. A core that is shared with
    /// another thread takes twice as long. Finding out takes about 20 µs.
    pub fn pace(self) -> f64 {
        const LAPS: u32 = 16_000;
        const USUAL_SECONDS: f64 = 10.0 * LAPS as f64 / 8e9;
        if let Self::Stopped(_) = self {
            return 1.0;
        }
        let start = self.thread_seconds();
        // SAFETY: uses only its operands.
        unsafe {
            std::arch::asm!("2:", ".rept 2; add {1}, {0}; add {2}, {0}; add {3}, {0}; add {4}, {0}; .endr", "dec {0}; jnz 2b",
inout(reg) u64::from(LAPS) => _, out(reg) _, out(reg) _, out(reg) _, out(reg) _, options(nomem, nostack))
        };
        (self.thread_seconds() - start) / USUAL_SECONDS
    }

    /// From any start.
    pub fn wall_seconds(self) -> f64 {
        match self {
            Self::Cpu => super::sys::seconds(),
            Self::Stopped(seconds) => seconds,
        }
    }

    /// How long the program has run for.
    pub fn seconds(self) -> f64 {
        match self {
            Self::Cpu => super::sys::cpu_seconds(),
            Self::Stopped(seconds) => seconds,
        }
    }
}
