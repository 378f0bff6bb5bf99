//! How long a search may go on.

use std::time::{Duration, Instant};

/// The allowance of one job.
#[derive(Clone, Copy)]
pub(super) enum Allowance {
    /// Counted work, in rough nanoseconds. The outcome does not depend on the machine's speed.
    Work(f64),
    /// A span of time from a start.
    Time(Instant, Duration),
}

impl Allowance {
    /// The share that is used up after `work`.
    pub fn used(self, work: f64) -> f64 {
        match self {
            Allowance::Work(allowed) => work / allowed.max(1.0),
            Allowance::Time(start, span) => start.elapsed().as_secs_f64() / span.as_secs_f64().max(1e-9),
        }
    }

    /// About how much work there is room for.
    pub fn work(self) -> f64 {
        match self {
            Allowance::Work(allowed) => allowed,
            Allowance::Time(_, span) => span.as_nanos() as f64,
        }
    }

    /// An allowance for a job that starts now, of `share` of this one. It never outlasts this one.
    pub fn share(self, share: f64) -> Allowance {
        match self {
            Allowance::Work(allowed) => Allowance::Work(allowed * share),
            Allowance::Time(start, span) => {
                Allowance::Time(Instant::now(), span.mul_f64(share.min(1.0)).min(span.saturating_sub(start.elapsed())))
            }
        }
    }
}
