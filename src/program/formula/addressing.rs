//! Reading and writing a value under subscripts that are not plain indices: windows, gathers and scatters.
//!
//! Each is one linear node, which no pass looks into until `phases` gives it memory to address. Its inputs are the value,
//! any positions, and for each mode that it names a table of that mode's positions. Nothing reads those tables, but they
//! make the modes part of the node, as they are of any other.

use super::choices::Choice;
use super::draft::{Draft, Mark, Term, distinct, renaming};
use super::reductions::counter;
use crate::program::{Comparison, Node, Pointwise};
use crate::types::{DType, Mode, Modes};

/// A constant plus whole multiples of the positions along some modes.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Affine {
    pub offset: i64,
    pub terms: Vec<(Mode, i64)>,
}

/// One axis of the tensor that is addressed. With neither kind of subscript it is *plain*, and its mode is one of both
/// the input and the output. With both they are equal, and the affine one leaves the axis. Where loads pad, an affine
/// subscript that leaves its axis needs no positions.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Axis {
    pub mode: Mode,
    pub affine: Option<Affine>,
    /// A value that suits a [`Lookup`](crate::program::Lookup).
    pub positions: Option<usize>,
}

/// What a node with [`Mark::Addressed`] does. Numbers of the node's inputs stand for the modes and the values in its axes.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Addressing {
    /// Whether the output is addressed, and not the input.
    pub scatters: bool,
    axes: Vec<Axis>,
}

/// In an [`Addressing`], a mode of extent 1, which has no table.
const UNIT: usize = usize::MAX;

/// The gradient of a window is another only if its axis is at most so many times as long as the window's path. Otherwise
/// most of that sum would be padding.
const MOST_SPREAD: usize = 2;

/// Positions within this of 0 can be computed in 32 bits, also in a ragged last tile.
const NEAR: i64 = 1 << 29;

impl Axis {
    pub fn plain(mode: Mode) -> Axis {
        Axis { mode, affine: None, positions: None }
    }

    pub fn affine(mode: Mode, offset: i64, terms: impl IntoIterator<Item = (Mode, i64)>) -> Axis {
        Axis { affine: Some(Affine { offset, terms: terms.into_iter().collect() }), ..Axis::plain(mode) }
    }

    pub fn computed(mode: Mode, positions: usize) -> Axis {
        Axis { positions: Some(positions), ..Axis::plain(mode) }
    }

    pub fn is_plain(&self) -> bool {
        self.affine.is_none() && self.positions.is_none()
    }

    fn modes_mut(&mut self) -> impl Iterator<Item = &mut Mode> {
        let terms = self.affine.iter_mut().flat_map(|affine| &mut affine.terms);
        [&mut self.mode].into_iter().chain(terms.map(|term| &mut term.0))
    }
}

impl Draft {
    /// The least and the greatest value.
    fn reach(&self, affine: &Affine) -> [i64; 2] {
        let reach = |&(mode, by): &(Mode, i64)| by * self.graph.extents[mode].saturating_sub(1) as i64;
        [i64::min, i64::max].map(|side| affine.offset + affine.terms.iter().map(|it| side(reach(it), 0)).sum::<i64>())
    }

    pub(super) fn stays_inside(&self, affine: &Affine, extent: usize) -> bool {
        let [low, high] = self.reach(affine);
        low >= 0 && (high as usize) < extent
    }

    /// If that is chosen, the mode that a copy of `x` should have last: a window slides along its fastest axis, so that
    /// neighbouring windows are misaligned, but not along this one.
    pub(super) fn channels(&mut self, x: usize, axes: &[Axis]) -> Option<Mode> {
        /// So many channels fill a vector of 16-bit elements.
        const FEWEST_CHANNELS: usize = 8;
        let slides = |axis: &&Axis| {
            axis.affine.as_ref().is_some_and(|affine| {
                let ([low, high], modes) = (self.reach(affine), affine.terms.iter().map(|term| term.0));
                self.size(&modes.collect::<Modes>()) > (high - low + 1) as f64
            })
        };
        let root = self.graph.root(x);
        let mut order: Vec<&Axis> = axes.iter().collect();
        if self.writer(x).is_none() {
            let modes = self.graph.memory_order(root);
            order.sort_by_key(|axis| modes.iter().position(|&own| self.graph.seen(x, own) == axis.mode));
        }
        order.last().copied().filter(slides)?;
        let is_channel = |axis: &&Axis| axis.positions.is_none() && self.graph.extents[axis.mode] >= FEWEST_CHANNELS;
        let channels = order.into_iter().rev().filter(|axis| !slides(axis)).find(is_channel)?.mode;
        let is_own = self.graph.values[x].modes.contains(&channels);
        (is_own && self.choices.takes(Choice::ChannelsLast)).then_some(channels)
    }

    /// The sum of `affine` and of some multiples of integers, as positions along an axis of this extent.
    pub(super) fn positions_along(&mut self, extent: usize, affine: &Affine, gathered: &[(Term, i64)]) -> usize {
        let counts = counter(extent);
        if let (&[(Term::Value(only), 1)], 0, []) = (gathered, affine.offset, &affine.terms[..]) {
            let own = self.dtype(only);
            let suits = own.is_integer() && own.size() >= counts.size();
            return if suits { only } else { self.convert(only, counts, Mark::None) };
        }
        let is_near = gathered.is_empty() && self.reach(affine).iter().all(|end| end.abs() < NEAR);
        let dtype = if is_near { counts } else { DType::I64 };
        let varying = affine.terms.iter().filter(|term| term.1 != 0);
        let indices: Vec<(Term, i64)> = varying.map(|&(mode, by)| (self.position(mode, dtype), by)).collect();
        let m = self.math(dtype);
        let scaled = |&(term, by): &(Term, i64)| if by == 1 { term } else { m.multiply(term, m.number(by)) };
        let addends = gathered.iter().chain(&indices).map(scaled);
        let offset = (affine.offset != 0).then(|| m.number(affine.offset));
        let sum = addends.chain(offset).reduce(|sum, addend| m.add(sum, addend)).unwrap_or(m.number(0));
        let sum = self.tensor(sum, dtype);
        self.convert(sum, dtype, Mark::None)
    }

    /// The positions as unsigned numbers, in which a negative one lies beyond its axis too.
    pub(super) fn unsigned(&mut self, positions: usize) -> (Term, DType) {
        let dtype = if self.dtype(positions).size() == 4 { DType::U32 } else { DType::U64 };
        (Term::Value(self.convert(positions, dtype, Mark::None)), dtype)
    }

    fn addressed(&mut self, x: usize, mut axes: Vec<Axis>, reduced: &[Mode], scatters: bool, dtype: DType) -> usize {
        let mut inputs = vec![x];
        let mut input = |value: usize| {
            inputs.push(value);
            inputs.len() - 1
        };
        for axis in &mut axes {
            axis.positions = axis.positions.map(&mut input);
            axis.affine.iter_mut().for_each(|it| it.terms.retain(|term| term.1 != 0 && self.graph.extents[term.0] > 1));
            for mode in axis.modes_mut() {
                let table = self.position(*mode, counter(self.graph.extents[*mode]));
                *mode = if let Term::Value(table) = table { input(table) } else { UNIT };
            }
        }
        let addressing = Addressing { scatters, axes };
        let number = self.addressings.iter().position(|known| *known == addressing).unwrap_or_else(|| {
            self.addressings.push(addressing);
            self.addressings.len() - 1
        });
        let node = Node { term: Pointwise::default(), ..self.node(&inputs, dtype.accumulator()) };
        self.add(node, reduced, dtype, Mark::Addressed(number))
    }

    /// The axes of a node whose mark has this number.
    pub(super) fn axes(&mut self, node: &Node, addressing: usize) -> Vec<Axis> {
        let mut axes = self.addressings[addressing].axes.clone();
        for axis in &mut axes {
            axis.positions = axis.positions.map(|input| node.inputs[input].value);
            for mode in axis.modes_mut() {
                let table = node.inputs.get(*mode).map(|read| self.graph.values[read.value].modes[0]);
                *mode = table.unwrap_or_else(|| self.fresh(1));
            }
        }
        axes
    }

    /// The elements of `x` at the subscripts of `axes`, or 0 outside it. No subscript has the mode of an axis that is not
    /// plain.
    pub(super) fn gather(&mut self, x: Term, dtype: DType, mut axes: Vec<Axis>) -> Term {
        let addressed: Modes = axes.iter().filter(|axis| !axis.is_plain()).map(|axis| axis.mode).collect();
        if addressed.is_empty() {
            return x;
        }
        if self.size(&addressed) == 0.0 {
            return self.literal(0);
        }
        for axis in &mut axes {
            let extent = self.graph.extents[axis.mode];
            if let Some(affine) = axis.affine.as_ref().filter(|affine| !self.stays_inside(affine, extent)) {
                let is_near = extent < NEAR as usize && self.reach(affine).iter().all(|end| end.abs() < NEAR);
                if !(is_near && self.choices.takes(Choice::PadsInLoads)) {
                    axis.positions = Some(self.positions_along(extent, affine, &[]));
                }
            }
        }
        let x = self.tensor(x, dtype);
        // The result must not gain a mode that `x` lacks, or a sum that moves to `x` would lose the equal terms along it.
        axes.retain(|axis| !axis.is_plain() || self.graph.values[x].modes.contains(&axis.mode));
        Term::Value(self.addressed(x, axes, &addressed, false, self.dtype(x)))
    }

    /// The sum of `x` along `entries`, with each term at the positions of `axes`. The mode of an axis that has positions
    /// is new, and the other modes of `x` and of the positions are those of plain axes.
    pub(super) fn scatter(&mut self, x: Term, dtype: DType, given: &[Axis], entries: &[Mode]) -> Term {
        let addressed: Modes = given.iter().filter(|axis| !axis.is_plain()).map(|axis| axis.mode).collect();
        if self.size(&addressed) == 0.0 || self.size(entries) == 0.0 {
            return self.literal(0);
        }
        let varying = self.span(given.iter().filter_map(|axis| axis.positions));
        let x = self.sum(x, &entries.iter().copied().filter(|mode| !varying.contains(mode)).collect::<Modes>(), dtype);
        if addressed.is_empty() {
            return x;
        }
        // Where positions vary along a plain axis too, that axis is scattered along by its own position.
        let batch: Modes = varying.into_iter().filter(|mode| !entries.contains(mode)).collect();
        let apart: Modes = batch.iter().map(|&mode| self.fresh(self.graph.extents[mode])).collect();
        let (rename, mut axes) = (renaming(&batch, &apart), Vec::<Axis>::new());
        for &Axis { mode, positions, .. } in given {
            let own = Affine { offset: 0, terms: vec![(rename(mode), 1)] };
            let positions = match positions {
                _ if axes.iter().any(|earlier| earlier.mode == mode) => continue,
                Some(positions) => Some(self.view(positions, &rename)),
                None => batch.contains(&mode).then(|| self.positions_along(self.graph.extents[mode], &own, &[])),
            };
            axes.push(Axis { mode, affine: None, positions });
        }
        let (x, reduced) = (self.renamed(x, &rename), self.span(axes.iter().filter_map(|axis| axis.positions)));
        let x = self.tensor(x, dtype);
        let sum = self.addressed(x, axes, &reduced, true, dtype.accumulator());
        Term::Value(self.convert(sum, dtype, Mark::None))
    }

    /// The gradient of an addressed node's first input, where `adjoint` is that of its output; and the modes that it is
    /// given along.
    pub(super) fn transposed(&mut self, node: &Node, addressing: usize, adjoint: Term, dtype: DType) -> (Term, Modes) {
        let axes = self.axes(node, addressing);
        let plain = distinct(axes.iter().filter(|axis| axis.is_plain()).map(|axis| axis.mode));
        if self.addressings[addressing].scatters {
            let entries = self.span(axes.iter().filter_map(|axis| axis.positions));
            return (self.gather(adjoint, dtype, axes), distinct(plain.into_iter().chain(entries)));
        }
        let uses = |draft: &Draft, axis: &Axis, mode: Mode| match (&axis.affine, axis.positions) {
            (Some(affine), _) => affine.terms.iter().any(|term| term.0 == mode),
            (None, Some(positions)) => draft.graph.values[positions].modes.contains(&mode),
            (None, None) => axis.mode == mode,
        };
        // A shift or a reversal is undone by another, a window that slides in steps of 1 by the sum over another, and a
        // constant by a mask. Any other subscript needs a scatter.
        let (mut scattered, mut shifted, mut constants, mut taps) = (Vec::new(), Vec::new(), Vec::new(), Modes::new());
        for axis in &axes {
            let extent = self.graph.extents[axis.mode];
            let longest = |affine: &Affine| affine.terms.iter().copied().max_by_key(|term| self.graph.extents[term.0]);
            let is_own = |term: &(Mode, i64)| axes.iter().filter(|it| uses(self, it, term.0)).count() == 1;
            match axis.affine.as_ref().map(|affine| (affine, longest(affine))) {
                Some((affine, None)) => constants.push((axis.mode, affine.offset)),
                Some((affine, Some((mode, sign @ (1 | -1)))))
                    if affine.terms.iter().all(is_own)
                        && (affine.terms.len() == 1 || extent <= MOST_SPREAD * self.graph.extents[mode]) =>
                {
                    let others = affine.terms.iter().filter(|term| term.0 != mode).map(|&(tap, by)| (tap, -sign * by));
                    scattered.extend(affine.terms.iter().map(|term| Axis::plain(term.0)));
                    shifted.extend(others.clone().map(|(tap, _)| Axis::plain(tap)));
                    taps.extend(others.clone().map(|(tap, _)| tap));
                    shifted.push(Axis::affine(
                        mode,
                        -sign * affine.offset,
                        [(axis.mode, sign)].into_iter().chain(others),
                    ));
                }
                other => {
                    let affine = || other.map(|(affine, _)| self.positions_along(extent, affine, &[]));
                    scattered.push(Axis { positions: axis.positions.or_else(affine), ..Axis::plain(axis.mode) });
                    shifted.push(Axis::plain(axis.mode));
                }
            }
        }
        let mut entries = self.graph.values[node.output].modes.clone();
        entries.retain(|mode| scattered.iter().all(|axis| axis.mode != *mode));
        let spread = self.scatter(adjoint, dtype, &scattered, &entries);
        let windows = self.gather_before_product(spread, &shifted, &taps);
        let windows = windows.unwrap_or_else(|| self.gather(spread, dtype, shifted));
        let mut gradient = if taps.is_empty() { windows } else { self.sum(windows, &taps, dtype) };
        for (mode, constant) in constants {
            let extent = self.graph.extents[mode];
            if !(0..extent as i64).contains(&constant) {
                gradient = self.literal(0);
            } else if extent > 1 {
                let position = self.position(mode, counter(extent));
                let m = self.math(counter(extent));
                let is_read = m.compare(Comparison::Equal, position, m.number(constant));
                let m = self.math(dtype);
                gradient = m.select(is_read, gradient, m.number(0));
            }
        }
        (gradient, distinct(axes.iter().map(|axis| axis.mode)))
    }
}
