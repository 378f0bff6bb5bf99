//! Kernels that work on whole rows: softmax, searches for a few elements, and a merge sort for many.

mod search;
mod softmax;
mod sort;
mod team;

use super::{Limits, Recipe};
use crate::program::{Access, Rows, Task};
use crate::types::Layout;

/// The launches for `rows`. `None` if softmax is faster as ordinary steps, or indices would be too wide.
pub(crate) fn recipe(rows: &Rows, limits: &Limits) -> Option<Recipe> {
    let step = &rows.step;
    // Lists of candidates and ragged last blocks count up to twice the elements.
    let spans = rows.layouts().map(|(_, layout): (&Access, Layout)| layout.reach().map_or(usize::MAX, |(a, b)| a + b));
    let largest = spans.fold(step.outputs().saturating_mul(step.terms()), usize::max);
    let wide = largest >= 1 << 30;
    if wide && !limits.wide_indices {
        return None;
    }
    let (workspace, launches) = match &rows.task {
        Task::Softmax => ([0; 2], vec![softmax::launch(step, limits, wide)?]),
        Task::Search(task) if task.count <= search::MOST => search::launches(step, task, limits, wide),
        Task::Search(task) => sort::launches(step, task, wide),
    };
    let seconds = launches.len() as f64 * (limits.launch_seconds + step.bytes() / limits.bandwidth);
    let fits = launches.iter().all(|launch| i32::try_from(launch.blocks).is_ok());
    fits.then_some(Recipe { family: "rows", seconds, workspace, launches })
}
