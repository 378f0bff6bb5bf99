//! Gives windows, gathers and scatters memory to address, and cuts the formula where they need a tensor whole.
//!
//! Only an argument can be read under other strides or at positions. So a value that is read in such a way, one that
//! gives positions, and the sum of a scatter are each *stored*: a phase of its own makes it, and it is an argument of the
//! later ones.

use rustc_hash::FxHashMap;

use super::addressing::Axis;
use super::draft::{Draft, Mark, Source, Term, Whole, distinct};
use super::products::Replacements;
use super::{Choices, Numbers};
use crate::error::{Error, Result};
use crate::program::{Lookup, Node, Pointwise, Positions, SortedTable};
use crate::spec::TensorDesc;
use crate::types::{DType, Mode, Modes};

/// The most lookups of one tensor. With that tensor and the other end of the step, the CPU's kernels walk eight.
const MOST_LOOKUPS: usize = 6;

/// A formula as drafts that run one after another.
pub(crate) struct Phases {
    pub(super) draft: Draft,
    /// What each phase writes.
    results: Vec<Vec<Whole>>,
    /// The bytes of each stored tensor.
    pub stored: Vec<usize>,
    /// For each of the draft's checks, the stored tensor that has its greatest position.
    pub checked: Vec<usize>,
    /// The argument that is the table of some positions along axes with some extents, by the rows in its tiles.
    sorted: FxHashMap<(Vec<(usize, usize)>, usize), usize>,
}

impl Draft {
    pub fn into_phases(self) -> Result<Phases> {
        let (results, stored, checked, sorted) = Default::default();
        let mut phases = Phases { draft: self, results, stored, checked, sorted };
        let is_cut = !phases.draft.addressings.is_empty() || !phases.draft.checks.is_empty();
        if is_cut {
            phases.cut()?;
        }
        let last = std::mem::take(&mut phases.draft.results);
        phases.results.extend((!last.is_empty() || phases.results.is_empty()).then_some(last));
        if is_cut {
            phases.draft.results = phases.results.concat();
            phases.draft.note_loads(&phases.draft.count_reads());
        }
        Ok(phases)
    }
}

impl Phases {
    pub fn count(&self) -> usize {
        self.results.len()
    }

    pub fn draft(&self, phase: usize) -> Draft {
        let mut draft = self.draft.clone();
        draft.results.clone_from(&self.results[phase]);
        draft
    }

    pub fn choices(&self) -> Choices {
        self.draft.choices
    }

    /// Whether a phase depends on a number that each run is given.
    pub fn takes_numbers(&self, phase: usize) -> bool {
        if self.draft.numbers.given.is_empty() {
            return false;
        }
        let draft = self.draft(phase);
        let reads = draft.count_reads();
        let nodes = draft.graph.nodes.iter().filter(|node| node.outputs().any(|value| reads[value] > 0));
        let used = nodes.flat_map(|node| node.term.scalars().chain(node.epilogue.expression.scalars()));
        let mut terms = used.map(Term::Number).chain(draft.results.iter().map(|result| result.term));
        terms.any(|term| matches!(term, Term::Number(_)) && draft.known(term).is_none())
    }

    pub fn into_numbers(self) -> Numbers {
        self.draft.numbers
    }

    /// For each stored tensor, the phase that writes it and the last that needs it.
    pub fn lives(&self) -> Vec<[usize; 2]> {
        let mut lives = vec![[usize::MAX, 0]; self.stored.len()];
        for phase in (0..self.count()).filter(|_| !self.stored.is_empty()) {
            let draft = self.draft(phase);
            let read = draft.count_reads().into_iter().zip(&draft.graph.values).filter(|(reads, _)| *reads > 0);
            let arguments = read.filter_map(|(_, value)| value.argument.as_ref()).map(|argument| argument.index);
            for mut index in arguments.chain(draft.results.iter().map(|result| result.argument)) {
                while let Source::Moved { of, .. } = draft.sources[index] {
                    index = of;
                }
                if let Source::Stored(number) = draft.sources[index] {
                    lives[number] = [lives[number][0].min(phase), phase];
                }
            }
        }
        self.checked.iter().for_each(|&number| lives[number][1] = self.count());
        lives
    }

    /// Replaces the addressed nodes, and takes from the results all that the new phases write.
    fn cut(&mut self) -> Result<()> {
        let (reads, layouts) = (self.draft.count_reads(), self.layouts());
        let mut results = std::mem::take(&mut self.draft.results);
        let checks = results.split_off(results.len() - self.draft.checks.len());
        let mut replaced = Replacements::default();
        for (mut node, mark) in self.draft.take_nodes() {
            let old = node.indices.take().unwrap_or(node.output);
            if reads[old] == 0 {
                continue;
            }
            self.draft.statements.clone_from(&node.statements);
            node.inputs.iter_mut().for_each(|read| read.value = self.draft.replaced_value(read.value, &replaced));
            let mut new = if let Mark::Addressed(addressing) = mark {
                let mut axes = self.draft.axes(&node, addressing);
                if axes.iter().filter(|axis| self.is_looked_up(axis)).count() > MOST_LOOKUPS {
                    let reason =
                        format!("more than {MOST_LOOKUPS} axes of one tensor are gathered, scattered or padded");
                    return Err(Error::descriptor(reason));
                }
                if self.draft.addressings[addressing].scatters {
                    self.group_scatter(&mut node, &mut axes)?;
                    self.scatter(&node, &axes, &mut results)?
                } else {
                    let x = self.with_channels_last(node.inputs[0].value, &axes)?;
                    self.gather(x, &axes, self.draft.modes(Term::Value(old)))
                }
            } else if let Some(value) = self.grouped_product(&node)? {
                value
            } else {
                self.draft.add_again(node, old, mark, &Replacements::default())
            };
            if let Some(modes) = layouts.get(&old).filter(|_| self.draft.writer(new).is_some()) {
                new = self.store(Term::Value(new), modes, self.draft.dtype(new))?;
            }
            replaced.insert(old, new);
        }
        for check in checks {
            let greatest = self.draft.replacement(check.term, &replaced);
            self.store(greatest, &[], check.desc.dtype())?;
            self.checked.push(self.stored.len() - 1);
        }
        results.iter_mut().for_each(|result| result.term = self.draft.replacement(result.term, &replaced));
        self.draft.results = results;
        Ok(())
    }

    /// The values that must be arguments, each with its modes in the order of its axes where it is first addressed.
    fn layouts(&mut self) -> FxHashMap<usize, Modes> {
        let (draft, mut layouts) = (&mut self.draft, FxHashMap::default());
        let reads = draft.count_reads();
        for (node, mark) in draft.graph.nodes.clone().into_iter().zip(draft.marks.clone()) {
            let Mark::Addressed(addressing) = mark else { continue };
            let axes = draft.axes(&node, addressing);
            let gathered = (!draft.addressings[addressing].scatters).then_some(node.inputs[0].value);
            let values = gathered.into_iter().chain(axes.iter().filter_map(|axis| axis.positions));
            let channels = gathered.filter(|_| reads[node.output] > 0).and_then(|value| draft.channels(value, &axes));
            for value in values.filter(|_| reads[node.output] > 0) {
                let root = draft.graph.root(value);
                let mut modes = draft.graph.values[root].modes.clone();
                let place = |mode: Mode| axes.iter().position(|axis| axis.mode == draft.graph.seen(value, mode));
                let rank = |mode: Mode| (Some(draft.graph.seen(value, mode)) == channels, place(mode));
                modes.sort_by_key(|&mode| (Some(value) == gathered).then(|| rank(mode)));
                layouts.entry(root).or_insert(modes);
            }
        }
        layouts
    }

    /// A new stored tensor, dense in the order of `modes`, that nothing writes yet.
    fn allocate(&mut self, term: Term, modes: &[Mode], dtype: DType) -> Result<Whole> {
        let shape: Vec<usize> = modes.iter().map(|&mode| self.draft.graph.extents[mode]).collect();
        let desc = TensorDesc::new(&shape, dtype)?;
        self.draft.sources.push(Source::Stored(self.stored.len()));
        self.stored.push(desc.len() * dtype.size());
        Ok(Whole { term, modes: modes.into(), desc, argument: self.draft.sources.len() - 1 })
    }

    /// Adds a phase that writes `term`, and returns the value that later ones read.
    pub(super) fn store(&mut self, term: Term, modes: &[Mode], dtype: DType) -> Result<usize> {
        let whole = self.allocate(term, modes, dtype)?;
        let value = self.draft.argument_for(&whole);
        self.results.push(vec![whole]);
        Ok(value)
    }

    /// `value` as an argument. If it is none yet, it is stored in the order of `modes`.
    pub(super) fn stored_value(&mut self, value: usize, modes: &[Mode]) -> Result<usize> {
        match self.draft.writer(value) {
            Some(_) => self.store(Term::Value(value), modes, self.draft.dtype(value)),
            None => Ok(value),
        }
    }

    /// The argument `x`, or a copy of it that suits a sliding window better.
    fn with_channels_last(&mut self, x: usize, axes: &[Axis]) -> Result<usize> {
        let Some(channels) = self.draft.channels(x, axes) else { return Ok(x) };
        let mut modes = self.draft.modes(Term::Value(x));
        modes.sort_by_key(|&mode| (mode == channels, axes.iter().position(|axis| axis.mode == mode)));
        self.store(Term::Value(x), &modes, self.draft.dtype(x))
    }

    /// A dense tensor that starts at element `start` of an argument.
    pub(super) fn dense_window(&mut self, of: usize, start: usize, modes: &[Mode], dtype: DType) -> usize {
        let stride = |at: usize| self.draft.graph.count(&modes[at + 1..]) as isize;
        let axes: Vec<(Mode, isize)> = modes.iter().enumerate().map(|(at, &mode)| (mode, stride(at))).collect();
        self.draft.sources.push(Source::Moved { of, offset: start as isize });
        self.draft.argument(self.draft.sources.len() - 1, dtype, axes.into_iter())
    }

    /// Adds a phase that sorts the entries of some positions, each of which comes with the extent of its axis, unless
    /// there is one. Returns the argument that it writes.
    pub(super) fn sort(&mut self, positions: &[(usize, usize)], tile: usize) -> Result<(usize, SortedTable)> {
        let inputs: Vec<usize> = positions.iter().map(|own| own.0).collect();
        let (modes, extents): (Modes, Vec<usize>) =
            (self.draft.span(inputs.iter().copied()), positions.iter().map(|own| own.1).collect());
        let keys = TensorDesc::new(&extents, DType::U8)?.len();
        let table = SortedTable { entries: self.draft.graph.count(&modes), keys, tile };
        if let Some(&argument) = self.sorted.get(&(positions.to_vec(), tile)) {
            return Ok((argument, table));
        }
        let (tensor, kind) = (inputs.len(), Positions::Sorting { tile });
        let lookup = |(positions, extent)| Lookup { tensor, positions, extent, stride: 0, kind };
        let lookups = extents.into_iter().enumerate().map(lookup).collect();
        let node = Node { term: Pointwise::default(), lookups, ..self.draft.node(&inputs, table.dtype()) };
        let term = Term::Value(self.draft.push(node, modes.clone(), table.dtype(), Mark::Scatter));
        let whole = self.allocate(term, &modes, table.dtype())?;
        self.stored.pop();
        self.stored.push(TensorDesc::new(&[table.len()], table.dtype())?.len() * table.dtype().size());
        let argument = *self.sorted.entry((positions.to_vec(), tile)).or_insert(whole.argument);
        self.results.push(vec![whole]);
        Ok((argument, table))
    }

    /// Whether no stride can stand for the axis.
    fn is_looked_up(&self, axis: &Axis) -> bool {
        let leaves = |affine| !self.draft.stays_inside(affine, self.draft.graph.extents[axis.mode]);
        axis.positions.is_some() || axis.affine.as_ref().is_some_and(leaves)
    }

    /// A step that takes `first` as it is. Each of `axes` is a mode of `tensor`, whose strides `stride` gives, with its
    /// positions.
    fn look_up(
        &self,
        first: usize,
        tensor: Option<usize>,
        axes: &[(Mode, usize, Positions)],
        stride: impl Fn(Mode) -> isize,
    ) -> Node {
        let inputs: Vec<usize> = [first].into_iter().chain(axes.iter().map(|axis| axis.1)).collect();
        let lookup = |(positions, &(mode, _, kind)): (usize, &(Mode, usize, Positions))| Lookup {
            tensor: tensor.unwrap_or(inputs.len()),
            positions,
            extent: self.draft.graph.extents[mode],
            stride: stride(mode),
            kind,
        };
        let lookups = (1..).zip(axes).map(lookup).collect();
        Node { term: Pointwise::default(), lookups, ..self.draft.node(&inputs, DType::Bool) }
    }

    /// A window on the memory of `x` with the strides of the affine subscripts, and then a gather for the others. That has
    /// the modes `kept`.
    pub(super) fn gather(&mut self, x: usize, axes: &[Axis], kept: Modes) -> usize {
        let (looked_up, strided): (Vec<&Axis>, Vec<&Axis>) = axes.iter().partition(|axis| self.is_looked_up(axis));
        let draft = &mut self.draft;
        let root = draft.graph.root(x);
        let own = draft.graph.values[root].clone();
        let argument = own.argument.as_ref().unwrap_or_else(|| unreachable!("what is gathered from has been stored"));
        let seen: Modes = own.modes.iter().map(|&mode| draft.graph.seen(x, mode)).collect();
        let stride = |mode: Mode| seen.iter().zip(&argument.strides).filter(|it| *it.0 == mode).map(|it| it.1).sum();
        let moved = |draft: &mut Draft, offset: isize, dtype: DType, steps: &[(Mode, isize)]| {
            let total = |mode: Mode| (mode, steps.iter().filter(|step| step.0 == mode).map(|step| step.1).sum());
            draft.sources.push(Source::Moved { of: argument.index, offset });
            let modes = distinct(steps.iter().map(|step| step.0));
            draft.argument(draft.sources.len() - 1, dtype, modes.into_iter().map(total))
        };

        let plain = distinct(axes.iter().filter(|axis| axis.is_plain()).map(|axis| axis.mode));
        let (mut offset, mut steps) =
            (0, plain.iter().map(|&mode| (mode, stride(mode))).collect::<Vec<(Mode, isize)>>());
        for axis in strided {
            let Some(affine) = &axis.affine else { continue };
            offset += affine.offset as isize * stride(axis.mode);
            steps.extend(affine.terms.iter().map(|&(mode, by)| (mode, by as isize * stride(axis.mode))));
        }
        let window = moved(draft, offset, own.dtype, &steps);
        if draft.conjugated.contains(&root) {
            draft.conjugated.insert(window);
        }
        let mut lookups = Vec::new();
        for axis in looked_up {
            lookups.extend(axis.positions.map(|positions| (axis.mode, positions, Positions::Listed)));
            if let (None, Some(affine)) = (axis.positions, &axis.affine) {
                // No element of these positions is read, so any memory can stand for them.
                let steps: Vec<(Mode, isize)> = affine.terms.iter().map(|&(mode, by)| (mode, by as isize)).collect();
                lookups.push((axis.mode, moved(draft, 0, own.dtype, &steps), Positions::Affine(affine.offset as i32)));
            }
        }
        if lookups.is_empty() {
            return window;
        }
        let gather = Node { compute: own.dtype.accumulator(), ..self.look_up(window, Some(0), &lookups, stride) };
        self.draft.push(gather, kept, own.dtype, Mark::Gather)
    }

    /// Adds a phase for a scatter. If its sum is one of `results`, the phase writes that.
    fn scatter(&mut self, node: &Node, axes: &[Axis], results: &mut Vec<Whole>) -> Result<usize> {
        let (draft, modes) = (&self.draft, axes.iter().map(|axis| axis.mode).collect::<Modes>());
        let as_result = |(at, result): (usize, &Whole)| {
            let Term::Value(value) = result.term else { return None };
            let is_sum = draft.graph.root(value) == node.output && result.desc.dtype() == node.compute;
            if !is_sum || [draft.elements(value), draft.size(&modes)] != [result.desc.len() as f64; 2] {
                return None;
            }
            let own = |&seen: &Mode| {
                modes.iter().copied().find(|&mode| draft.graph.seen(value, mode) == seen).unwrap_or(seen)
            };
            Some((at, result.modes.iter().map(own).collect::<Modes>()))
        };
        let whole = match results.iter().enumerate().find_map(as_result) {
            Some((at, modes)) => Whole { modes, ..results.remove(at) },
            None => self.allocate(Term::Value(node.output), &modes, node.compute)?,
        };
        let stride =
            |mode: Mode| whole.modes.iter().position(|&own| own == mode).map_or(0, |at| whole.desc.strides()[at]);
        let extents = &self.draft.graph.extents;
        let kept: Modes =
            axes.iter().filter(|axis| axis.is_plain() && extents[axis.mode] > 1).map(|axis| axis.mode).collect();
        let (shape, strides): (Vec<usize>, Vec<isize>) = kept.iter().map(|&mode| (extents[mode], stride(mode))).unzip();
        let listed = |axis: &Axis| Some((axis.mode, axis.positions?, Positions::Listed));
        let mut targets: Vec<_> = axes.iter().filter_map(listed).collect();
        if !self.draft.choices.is_host {
            let positions: Vec<_> = targets.iter().map(|target| (target.1, extents[target.0])).collect();
            let entries = self.draft.span(targets.iter().map(|target| target.1));
            let (argument, table) = self.sort(&positions, 0)?;
            let table = self.dense_window(argument, 0, &entries, table.dtype());
            targets.iter_mut().for_each(|target| *target = (target.0, table, Positions::Sorted));
        }
        let scatter = Node { compute: node.compute, ..self.look_up(node.inputs[0].value, None, &targets, stride) };
        let term = Term::Value(self.draft.push(scatter, kept.clone(), node.compute, Mark::Scatter));
        let desc = TensorDesc::strided(&shape, &strides, node.compute)?;
        self.results.push(vec![Whole { term, modes: kept, desc, argument: whole.argument }]);
        Ok(self.draft.argument_for(&whole))
    }
}
