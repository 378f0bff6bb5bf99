//! Picks the kernel family for a group.

use super::{Candidate, Limits, Schedule, direct, patch, rows, scatter, simt, sort, sweep};
use crate::program::Group;

/// The best few ways of each family to run the group by the schedule of one of its quotes, fastest first; `each` from a
/// family at most. No kernel is built.
pub(crate) fn candidates<'a>(
    group: &'a Group,
    schedule: &Schedule,
    limits: &'a Limits,
    each: usize,
) -> Vec<Candidate<'a>> {
    if group.is_sweep() {
        return sweep::candidate(&group.steps[0], limits).into_iter().collect();
    }
    if rows::takes(group) {
        return rows::candidate(group, limits).into_iter().collect();
    }
    match &group.steps[..] {
        [step] if step.sorts() => return sort::candidate(step, limits).into_iter().collect(),
        [step] if step.scatters() => return scatter::candidate(step, limits).into_iter().collect(),
        [step] if !step.lookups.is_empty() => return direct::candidates(step, schedule, limits, each),
        _ => {}
    }
    #[cfg(test)]
    let each = super::tests::PICK.get().map_or(each, |(_, rank)| rank + 1);
    let mut candidates = patch::candidates(group, schedule, limits, each);
    if let [step] = &group.steps[..] {
        if !schedule.is_cooperative {
            candidates.extend(direct::candidates(step, schedule, limits, each));
        }
        candidates.extend(simt::candidates(step, schedule, limits, each));
    }
    candidates.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    #[cfg(test)]
    super::tests::force(&mut candidates);
    candidates
}
