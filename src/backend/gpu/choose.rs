//! Picks the kernel family for a group.

use super::{Candidate, Limits};
use crate::program::Group;

/// The family with the lowest modelled time, or `None` if none can run the group. No kernel is built.
pub(crate) fn choose<'a>(_group: &'a Group, _limits: &'a Limits) -> Option<Candidate<'a>> {
    let candidates: [Option<Candidate<'a>>; 0] = [];
    candidates.into_iter().flatten().min_by(|a, b| a.seconds.total_cmp(&b.seconds))
}
