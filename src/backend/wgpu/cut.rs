//! Cuts a group into pieces that each fit a binding, 32-bit indices and a watchdog's patience.
//!
//! A piece is a box of the group's axes. Where a reduced axis is cut, the pieces of one box of the output leave their
//! results in a buffer of partial results, and a last piece merges them in order.

use crate::backend::gpu::quote::Quote;
use crate::backend::gpu::{self, Limits, parts};
use crate::program::{ALIGNMENT, Access, Estimate, Group, Place, Positions, Step};
use crate::types::Extents;

/// The most outputs in a piece.
const OUTPUTS: usize = 1 << 30;

/// The partial results are the cut group's own workspace. A piece sees them as one more argument.
const PARTIALS: Place = Place::Workspace(0);

/// What one piece may not exceed.
#[derive(Clone, Debug)]
pub(super) struct Bounds {
    /// The bytes of a binding.
    pub binding: usize,
    /// A binding starts on a multiple of this many bytes.
    pub alignment: usize,
    /// The modelled time of a piece, and of a submission.
    pub seconds: f64,
    /// The terms of one reduction.
    pub terms: usize,
}

/// A group whose tensors are all arguments, and what those stand for.
pub(super) struct Piece {
    pub group: Group,
    pub windows: Vec<Window>,
}

/// The part of a tensor that a piece walks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Window {
    pub place: Place,
    /// The piece's origin, in elements from the tensor's.
    pub origin: isize,
    /// How many elements before that origin the piece reaches.
    pub before: usize,
}

/// A group and the extents of its boxes: on the outer axes of several steps, on a sweep's batch, on those that number the rows of a
/// selection or a scatter, and on all axes of any other step.
pub(super) struct Cut<'a> {
    group: &'a Group,
    extents: Extents,
}

fn is_stored(access: &Access) -> bool {
    !matches!(access.place, Place::Local(_))
}

/// The cheapest way to sum a piece whose workspace fits a binding.
pub(super) fn quote(piece: &Group, limits: &Limits, bounds: &Bounds) -> Option<Quote> {
    let fitting = gpu::quotes(piece, limits).into_iter().filter(|quote| quote.estimate.workspace <= bounds.binding);
    fitting.min_by(|a, b| a.estimate.seconds.total_cmp(&b.estimate.seconds))
}

/// The price of all the pieces together, without listing them.
pub(super) fn estimate(group: &Group, limits: &Limits, bounds: &Bounds) -> Option<Estimate> {
    let (cut, first) = Cut::priced(group, limits, bounds)?;
    let boxes = cut.count(0..cut.extents.len());
    if boxes == 1 {
        return Some(first);
    }
    let price = |piece: Piece| quote(&piece.group, limits, bounds).map(|quote| quote.estimate);
    // The box at the far corner is smaller, and may choose another family.
    let last = price(cut.piece(&cut.corner(boxes - 1), 0))?;
    let merge = match cut.parts() {
        1 => Estimate { seconds: 0.0, workspace: 0, ..first },
        _ => price(cut.merge(&cut.corner(0)))?,
    };
    Some(Estimate {
        family: first.family,
        seconds: first.seconds * boxes as f64 + merge.seconds * cut.count(0..cut.kept()) as f64,
        workspace: first.workspace.max(last.workspace).max(merge.workspace).saturating_add(cut.partial_bytes()),
    })
}

impl<'a> Cut<'a> {
    /// `None` if the group does not fit when cut along those axes alone, or has several steps and too many buffers.
    pub fn new(group: &'a Group, limits: &Limits, bounds: &Bounds) -> Option<Cut<'a>> {
        Cut::priced(group, limits, bounds).map(|(cut, _)| cut)
    }

    /// The cut, and the price of its first piece.
    fn priced(group: &'a Group, limits: &Limits, bounds: &Bounds) -> Option<(Cut<'a>, Estimate)> {
        let first = &group.steps[0];
        if group.is_sweep() && first.as_sweep().is_none_or(|_| gpu::sweep::turns(first, limits) > bounds.terms) {
            return None;
        }
        if group.steps.len() > 1
            && group.steps.iter().flat_map(Step::accesses).filter(|a| is_stored(a)).count() > limits.buffers
        {
            return None;
        }
        let axes = match group.steps.len() {
            1 if group.is_sweep() => first.as_sweep()?.batch().len(),
            1 if first.sorts() => 0,
            1 if first.reducer.selects() || first.scatters() => first.row_axes(),
            1 => first.extents.len(),
            _ => group.outer,
        };
        let mut cut = Cut { group, extents: Extents::from_slice(&first.extents[..axes]) };
        loop {
            let axis = match cut.excess(limits, bounds) {
                Some(axis) => axis?,
                None => {
                    let piece = (cut.count(0..axes) > 1).then(|| cut.piece(&cut.corner(0), 0).group);
                    let piece = piece.as_ref().unwrap_or(group);
                    if let Some(best) = quote(piece, limits, bounds) {
                        return Some((cut, best.estimate));
                    }
                    // A smaller box only helps if some family would run this one with a larger workspace.
                    gpu::quotes(piece, limits).first()?;
                    let halvable = (0..axes).rev().filter(|&axis| cut.extents[axis] > 1);
                    halvable.max_by_key(|&axis| (axis < first.kept, cut.extents[axis]))?
                }
            };
            let extent = &mut cut.extents[axis];
            // Round numbers keep the boxes aligned and their tiles full.
            *extent = extent.div_ceil(2).next_multiple_of((extent.next_power_of_two() / 16).clamp(1, 256));
        }
    }

    /// If a box is too large, the axis to halve, provided that there is one.
    fn excess(&self, limits: &Limits, bounds: &Bounds) -> Option<Option<usize>> {
        let heaviest = |axes: std::ops::Range<usize>, weight: &dyn Fn(usize) -> usize| {
            axes.rev().filter(|&axis| self.extents[axis] > 1 && weight(axis) > 0).max_by_key(|&axis| weight(axis))
        };
        let longest = |axes| heaviest(axes, &|axis| self.extents[axis]);
        let (kept, all) = (self.kept(), self.extents.len());
        let (mut seconds, by_rows) = (0.0, gpu::rows::takes(self.group) || self.group.steps[0].scatters());
        for step in &self.group.steps {
            let extent = |axis: usize| *self.extents.get(axis).unwrap_or(&step.extents[axis]);
            let volume = |axes: std::ops::Range<usize>| axes.map(extent).fold(1, usize::saturating_mul);
            for (tensor, access) in step.accesses().enumerate().filter(|(_, access)| is_stored(access)) {
                let span = |axis: usize| (extent(axis) - 1).saturating_mul(access.strides[axis].unsigned_abs());
                let looked_up =
                    step.lookups_of(tensor).map(|it| (it.extent - 1).saturating_mul(it.stride.unsigned_abs()));
                let elements = (0..step.extents.len()).map(span).chain(looked_up).fold(1, usize::saturating_add);
                if elements.saturating_mul(access.dtype.size()) > bounds.binding - bounds.alignment {
                    return Some(heaviest(0..all, &span));
                }
            }
            if step.sweep.is_some() {
                // Its family keeps each launch short.
                return None;
            }
            if step.scatters() && step.sorted_table().len() > (bounds.binding - bounds.alignment) / size_of::<i32>() {
                return Some(None);
            }
            let (outputs, terms) = (volume(0..step.kept), volume(step.kept..step.extents.len()));
            if by_rows {
                // These kernels bound their own loops, and each of their launches moves an element about twice.
                let elements = volume(0..step.row_axes()).saturating_mul(terms);
                let is_slow = 2.0 * elements as f64 * step.compute.size() as f64 / limits.bandwidth > bounds.seconds;
                match longest(0..all) {
                    Some(axis) if is_slow || elements >= OUTPUTS => return Some(Some(axis)),
                    _ => continue,
                }
            }
            if terms > bounds.terms {
                return Some(longest(kept..all));
            }
            if outputs > OUTPUTS {
                return Some(longest(0..kept));
            }
            let flops = if step.compute.is_complex() { 8.0 } else { 2.0 } * outputs as f64 * terms as f64;
            // Only products of two inputs come near the peak.
            let caution = if limits.has_watchdog { limits.caution(step.compute) } else { 1.0 };
            seconds += caution * flops / limits.flops(step.compute) * if step.inputs.len() == 2 { 1.0 } else { 8.0 };
        }
        if self.partial_bytes() > bounds.binding
            && let Some(axis) = longest(0..kept)
        {
            return Some(Some(axis));
        }
        let outputs = self.extents[..kept].iter().product::<usize>();
        (seconds > bounds.seconds).then(|| longest(0..if outputs > 1 << 20 { kept } else { all }))
    }

    fn kept(&self) -> usize {
        self.group.steps[0].kept.min(self.extents.len())
    }

    /// The number of boxes along these axes.
    fn count(&self, axes: std::ops::Range<usize>) -> usize {
        axes.map(|axis| self.group.steps[0].extents[axis].div_ceil(self.extents[axis])).fold(1, usize::saturating_mul)
    }

    /// The number of boxes that make one box of the output.
    fn parts(&self) -> usize {
        self.count(self.kept()..self.extents.len())
    }

    /// The elements from one partial result to the next.
    fn partial_stride(&self) -> usize {
        let outputs = self.extents[..self.kept()].iter().fold(1, |n: usize, &extent| n.saturating_mul(extent));
        outputs.min(OUTPUTS).next_multiple_of(ALIGNMENT / self.group.steps[0].compute.size())
    }

    /// The size of the buffer of partial results.
    pub fn partial_bytes(&self) -> usize {
        match self.parts() {
            1 => 0,
            parts => parts.saturating_mul(self.partial_stride() * self.group.steps[0].compute.size()),
        }
    }

    /// The first coordinates of a box, by its number.
    fn corner(&self, mut number: usize) -> Extents {
        let mut corner = self.extents.clone();
        for axis in (0..corner.len()).rev() {
            let count = self.count(axis..axis + 1);
            corner[axis] *= number % count;
            number /= count;
        }
        corner
    }

    /// All the pieces, in the order in which they run.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> + '_ {
        let parts = self.parts();
        (0..self.count(0..self.extents.len())).flat_map(move |number| {
            let (corner, part) = (self.corner(number), number % parts);
            [self.piece(&corner, part)].into_iter().chain((parts > 1 && part == parts - 1).then(|| self.merge(&corner)))
        })
    }

    /// The group with the extents of the box at `corner`.
    fn boxed(&self, corner: &[usize]) -> Group {
        let mut group = self.group.clone();
        for step in &mut group.steps {
            for ((extent, first), most) in step.extents.iter_mut().zip(corner).zip(&self.extents) {
                *extent = (*extent - first).min(*most);
            }
        }
        group
    }

    fn piece(&self, corner: &[usize], part: usize) -> Piece {
        let mut group = self.boxed(corner);
        if self.parts() > 1 {
            group.steps[0] = parts::one(&group.steps[0], PARTIALS);
        }
        Piece::new(group, corner, part * self.partial_stride())
    }

    fn merge(&self, corner: &[usize]) -> Piece {
        let step = parts::merge(&self.boxed(corner).steps[0], PARTIALS, self.parts(), self.partial_stride());
        Piece::new(Group::single(step), &corner[..self.kept()], 0)
    }
}

impl Piece {
    /// Moves each tensor's origin to `corner`, or that of the partial results to `partial`, and drops unit axes.
    fn new(mut group: Group, corner: &[usize], partial: usize) -> Piece {
        let mut windows: Vec<(Window, usize)> = Vec::new();
        for step in &mut group.steps {
            let moved = |access: &Access| corner.iter().zip(&access.strides).map(|(&at, &by)| at as isize * by).sum();
            let mut reaches: Vec<(isize, _)> =
                step.accesses().enumerate().map(|(at, own)| (moved(own), step.reach_with_lookups(at, own))).collect();
            for lookup in &mut step.lookups {
                // Affine positions have no memory, so it is their first that moves.
                if let Positions::Affine(first) = &mut lookup.kind {
                    *first += moved(&step.inputs[lookup.positions].access) as i32;
                    reaches[lookup.positions] = (0, (0, 0));
                }
            }
            for (access, (moved, (before, after))) in step.accesses_mut().zip(reaches).filter(|it| is_stored(it.0)) {
                let origin = if access.place == PARTIALS { partial as isize } else { moved };
                let window = (Window { place: access.place, origin, before }, after);
                let number = windows.iter().position(|&other| other == window).unwrap_or_else(|| {
                    windows.push(window);
                    windows.len() - 1
                });
                access.place = Place::Argument(number);
                access.aligned &= (origin.unsigned_abs() * access.dtype.size()).is_multiple_of(ALIGNMENT);
            }
        }
        for axis in (0..group.outer).rev() {
            if group.steps[0].extents[axis] == 1 {
                group.outer -= 1;
                for step in &mut group.steps {
                    step.extents.remove(axis);
                    step.kept -= 1;
                    step.accesses_mut().for_each(|access| _ = access.strides.remove(axis));
                }
            }
        }
        if group.steps.len() == 1 && !group.is_sweep() && group.steps[0].extents.contains(&1) {
            group = Group::single(group.steps.remove(0).canonical(0));
        }
        Piece { group, windows: windows.into_iter().map(|(window, _)| window).collect() }
    }
}
