//! Cuts work on rows into sets of whole rows that each fit the bindings.

use super::Context;
use crate::backend::gpu::{self, Recipe};
use crate::program::{ALIGNMENT, Rows};

/// Some of the rows.
pub(super) struct Share {
    pub recipe: Recipe,
    /// For each argument: the share's origin in elements from the tensor's, and how far before that it reaches.
    pub windows: Vec<(isize, usize)>,
}

/// `None` if one row alone does not fit, or the kernels decline.
pub(super) fn shares(context: &Context, rows: &Rows) -> Option<Vec<Share>> {
    let (bounds, mut shares) = (&context.bounds, Vec::new());
    let mut waiting = vec![(rows.clone(), [0isize; 3])];
    while let Some((mut rows, origins)) = waiting.pop() {
        let reaches: Vec<_> = rows.layouts().map(|(_, layout)| layout.reach()).collect::<Option<_>>()?;
        let mut sizes = rows.layouts().map(|(access, _)| access.dtype.size()).zip(&reaches);
        let too_wide = sizes.position(|(size, (a, b))| (a + b + 1) * size + bounds.alignment > bounds.binding);
        drop(sizes);
        let too_many = rows.step.outputs().saturating_mul(rows.step.terms()) >= 1 << 30;
        if too_wide.is_none() && !too_many {
            let recipe = gpu::rows::recipe(&rows, &context.limits)?;
            let quick = recipe.seconds <= bounds.seconds * recipe.launches.len() as f64 || rows.step.outputs() == 1;
            if quick && recipe.workspace.iter().all(|&bytes| bytes <= bounds.binding) {
                shares.push(Share { recipe, windows: origins.into_iter().zip(reaches.iter().map(|r| r.0)).collect() });
                continue;
            }
        }
        let strides = too_wide.and_then(|at| rows.layouts().nth(at)).map(|(_, layout)| layout.strides);
        let weight =
            |axis: usize| (rows.step.extents[axis] - 1) * strides.as_ref().map_or(1, |s| s[axis].unsigned_abs());
        let axis = (0..rows.step.kept).filter(|&axis| weight(axis) > 0).max_by_key(|&axis| weight(axis))?;
        if let Some((access, mut row)) = too_wide.and_then(|at| rows.layouts().nth(at)) {
            row.shape[..rows.step.kept].fill(1);
            row.reach().filter(|(a, b)| (a + b + 1) * access.dtype.size() + bounds.alignment <= bounds.binding)?;
        }
        let (extent, mut second, mut shifted) = (rows.step.extents[axis], rows.clone(), origins);
        // A power of two keeps the second half aligned.
        let half = extent.next_power_of_two() / 2;
        (rows.step.extents[axis], second.step.extents[axis]) = (half, extent - half);
        for (access, origin) in second.accesses_mut().zip(&mut shifted) {
            let shift = access.strides[axis] * half as isize;
            access.aligned &= (shift.unsigned_abs() * access.dtype.size()).is_multiple_of(ALIGNMENT);
            *origin += shift;
        }
        waiting.extend([(second, shifted), (rows, origins)]);
    }
    Some(shares)
}
