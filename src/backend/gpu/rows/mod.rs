//! The row family, whose kernels work on whole rows: softmax, searches for a few elements, and a merge sort for many.
//!
//! Extents and strides are launch parameters. A kernel depends on them only through the shape of its team of threads.

mod search;
mod softmax;
mod sort;
mod team;

use super::{Candidate, Limits};
use crate::program::{Group, Step};

/// Lists of candidates and ragged last blocks count up to twice the elements, so from here on indices have 64 bits.
pub(super) const WIDE_ELEMENTS: usize = 1 << 30;

/// Whether the group is this family's alone. No other family can run it.
pub(crate) fn takes(group: &Group) -> bool {
    group.needs_whole_rows()
}

/// The one way to run a group that the family takes. It costs microseconds, and builds no kernel.
///
/// `None` if the group is neither a selection nor a softmax, or indices would be too wide. A softmax that is faster as
/// separate steps has an infinite time.
pub(crate) fn candidate<'a>(group: &'a Group, limits: &'a Limits) -> Option<Candidate<'a>> {
    let spans = group.steps.iter().flat_map(|step| step.accesses().map(|access| step.reach(access)));
    let span = spans.map(|(before, after)| before.saturating_add(after)).max().unwrap_or(0);
    let is_wide = |rows: &Step| {
        let wide = span.max(rows.outputs().saturating_mul(rows.terms())) >= WIDE_ELEMENTS;
        (!wide || limits.wide_indices).then_some(wide)
    };
    let Some(selection) = group.as_selection() else {
        let rows = group.as_softmax()?;
        let wide = is_wide(&rows)?;
        return softmax::candidate(rows, limits, wide);
    };
    let wide = is_wide(&selection.rows)?;
    if selection.count <= search::MOST {
        search::candidate(selection, limits, wide)
    } else {
        sort::candidate(selection, limits, wide)
    }
}

/// The modelled time of launches with so many blocks each; `None` if one has too many for a grid.
fn seconds(rows: &Step, limits: &Limits, blocks: impl IntoIterator<Item = usize>) -> Option<f64> {
    let each = limits.launch_seconds + rows.bytes() / limits.bandwidth;
    blocks.into_iter().map(|blocks| i32::try_from(blocks).is_ok().then_some(each)).sum()
}
