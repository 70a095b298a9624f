//! What the checker says of a region that is wrong.

#[derive(Clone, Copy, Debug)]
pub enum Rule {
    /// Original code and the runtime get the program's values in all that is live.
    Exit,
    /// Whatever can fault has a snapshot, which rebuilds all that is live.
    Snapshot,
    /// Every check comes before an instruction's first store.
    Order,
    /// Memory is reached through the program's own address, or the record that it belongs to.
    Address,
    /// Each instruction is done once, on the program's values, and stores what it should.
    Value,
    /// Emitted code goes where the program would.
    Control,
}

/// A rule that is broken, and how.
pub struct Breach(pub Rule, pub String);

pub type Verdict<T = ()> = Result<T, Breach>;

pub fn breach<T>(rule: Rule, how: &str) -> Verdict<T> {
    Err(Breach(rule, how.into()))
}

pub fn require(holds: bool, rule: Rule, otherwise: &str) -> Verdict {
    if holds {
        Ok(())
    } else {
        breach(rule, otherwise)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{rule:?} rule, at {at:#x} in the code for {original:#x}: {how}")]
pub struct Flaw {
    pub rule: Rule,
    pub at: u64,
    pub original: u64,
    pub how: String,
}

impl Breach {
    pub fn at(self, at: u64, original: u64) -> Flaw {
        let Self(rule, how) = self;
        Flaw {
            rule,
            at,
            original,
            how,
        }
    }
}
