//! Finds the reductions that could make their matrix a tile at a time, and never store it.
//!
//! Each may become a [`Sweep`] that makes its scores itself. The nodes that it stands for stay for any other readers, and
//! vanish if they have none. Whether that pays is for the planner to price.

use super::band::Masked;
use super::draft::{Draft, Mark};
use super::masks::{EXACT, identity};
use super::online::Along;
use super::scores::Matrix;
use crate::program::sweep::{Sweep, SweepModes};
use crate::program::{Arg, Comparison, Node, Op, Pointwise, Read};
use crate::types::{Binary, DType, Mode, Modes, Reducer, Unary};

/// A matrix with no score is swept only if it has this many times the elements of anything that it is made of.
const LEAST_EXPANSION: f64 = 4.0;

/// Sweeps that share scores. A score vanishes only if all its readers make it again, so they are taken together.
#[derive(Default)]
pub(crate) struct Family {
    /// Nodes, each with the place of the one that it replaces. Several with one place run in their order.
    nodes: Vec<(usize, Node)>,
    scores: Vec<usize>,
}

/// A matrix, which is reduced along its columns unless the output has them.
struct Reduction<'a> {
    /// The node that the sweep replaces, and the value that it writes.
    at: usize,
    output: usize,
    column: Mode,
    term: Pointwise,
    inputs: &'a [usize],
    values: Option<usize>,
    is_online: bool,
}

impl Draft {
    /// The one mode that a node reduces, if it has one.
    fn column(&self, node: &Node) -> Option<Mode> {
        let mut reduced = self.loops(node).into_iter().filter(|&mode| !self.has(node.output, mode));
        reduced.next().filter(|_| reduced.next().is_none())
    }

    /// The sweep whose rows run along `row`.
    fn sweep_by(&mut self, reduction: &Reduction<'_>, row: Mode, width: Option<Mode>) -> Option<Family> {
        let &Reduction { at, output, column, ref term, inputs, values, is_online } = reduction;
        let node = Node { output, ..self.graph.nodes[at].clone() };
        let elements = self.elements_of(term, inputs, Matrix { row, column, compute: node.compute })?;
        let factors = elements.scores.iter().flat_map(|score| score.factors);
        let reads: Vec<usize> = factors.chain(values).chain(elements.extras.iter().copied()).collect();
        let (whole, seen) = (self.size(&self.span(inputs.iter().copied())), self.span(reads.iter().copied()));
        let expands = elements.extras.iter().all(|&extra| LEAST_EXPANSION * self.elements(extra) <= whole);
        if (elements.scores.is_empty() && !is_online && !(expands && (values.is_some() || node.reducer.selects())))
            || !self.graph.values[node.output].modes.iter().chain([&column]).all(|mode| seen.contains(mode))
            || reads.iter().any(|&value| self.dtype(value).is_complex())
        {
            return None;
        }
        let reducer = if is_online { Reducer::Sum } else { node.reducer };
        let sides = [row, column].map(|mode| self.graph.extents[mode]);
        let masked = Masked { term: &elements.term, row: elements.scores.len(), sides, numbers: &self.numbers };
        let reduces = !self.has(node.output, column);
        let (band, inside) = masked.band(identity(if is_online { Reducer::Max } else { reducer }).filter(|_| reduces));
        let may_round = values.is_some_and(|values| self.dtype(values) == self.dtype(inputs[0]));
        let (scores, depths) = elements.scores.iter().map(|score| (score.term.clone(), score.depth.clone())).unzip();
        let sweep = Sweep { scores, reduces, has_values: values.is_some(), is_online, may_round, band, inside };
        let node = Node {
            inputs: reads.into_iter().map(Read::plain).collect(),
            term: elements.term,
            reducer,
            sweep: Some(Box::new((sweep, SweepModes { row, width, column, depths }))),
            statements: [elements.statements, node.statements].concat(),
            ..node
        };
        Some(Family { nodes: vec![(at, node)], scores: elements.scores.iter().map(|score| score.node).collect() })
    }

    /// The sweep with the most rows, of those that have a score if any does.
    fn sweep(&mut self, reduction: &Reduction<'_>) -> Option<Family> {
        let mut kept = self.graph.values[reduction.output].modes.clone();
        kept.sort_by_key(|&mode| std::cmp::Reverse(self.graph.extents[mode]));
        let matrix = self.span(reduction.inputs.iter().copied());
        let width = kept.iter().copied().find(|mode| !matrix.contains(mode));
        let is_row = |&mode: &Mode| {
            matrix.contains(&mode) && mode != reduction.column && reduction.values.is_none_or(|it| !self.has(it, mode))
        };
        let rows: Modes = kept.into_iter().filter(is_row).collect();
        // A matrix that is narrower than the result may as well be stored.
        if width.is_some_and(|width| self.graph.extents[width] > self.graph.extents[reduction.column]) {
            return None;
        }
        let sweeps = rows.into_iter().filter_map(|row| self.sweep_by(reduction, row, width));
        sweeps.min_by_key(|family| family.scores.is_empty())
    }

    /// The ways to see the product of two values as a matrix times values that have a mode of their own.
    fn factorings(&self, inputs: &[usize], column: Mode) -> Vec<[usize; 2]> {
        let &[first, second] = inputs else { return Vec::new() };
        let is_wider = |x: usize, y: usize| self.graph.values[x].modes.iter().any(|&mode| !self.has(y, mode));
        let suits = |&[x, y]: &[usize; 2]| self.has(x, column) && self.has(y, column) && is_wider(y, x);
        [[first, second], [second, first]].into_iter().filter(suits).collect()
    }

    /// The sweep for a node that reduces one mode.
    fn reducing(&mut self, at: usize) -> Option<Family> {
        let node = self.graph.nodes[at].clone();
        let (column, compute, output) = (self.column(&node)?, node.compute, node.output);
        let inputs: Vec<usize> = node.inputs.iter().map(|read| read.value).collect();
        let plain =
            Reduction { at, output, column, term: node.term.clone(), inputs: &inputs, values: None, is_online: false };
        match node.reducer {
            Reducer::Sum if node.term == Pointwise::product(2) => {}
            Reducer::Sum | Reducer::Min | Reducer::Max => return self.sweep(&plain),
            // The best column is carried as a float.
            Reducer::Select { count: 1, .. } if self.graph.extents[column] as f64 <= EXACT => {
                return self.sweep(&plain);
            }
            _ => return None,
        }
        let factorings = self.factorings(&inputs, column);
        let is_matrix_product = factorings.len() == 2;
        for [matrix, values] in factorings {
            let x = Along { draft: self, column, compute }.softmax(matrix);
            let (inputs, term, is_online) = (&[x.unwrap_or(matrix)], Pointwise::default(), x.is_some());
            if let Some(family) =
                self.sweep(&Reduction { at, output, column, term, inputs, values: Some(values), is_online })
            {
                return Some(family);
            }
        }
        if is_matrix_product { None } else { self.sweep(&plain) }
    }

    /// The sweep for a node that divides a weighted sum of powers by their plain sum.
    fn normalising(&mut self, at: usize) -> Option<Family> {
        let node = self.graph.nodes[at].clone();
        let [sum, total] = &node.inputs[..] else { return None };
        let writer = self.writer(sum.value).filter(|&writer| self.fits(writer, node.compute))?;
        let product = &self.graph.nodes[writer];
        let is_quotient = node.term == Pointwise::fold([Binary::Divide]) && !self.reduces(&node);
        self.column(product).filter(|_| is_quotient && product.reducer == Reducer::Sum)?;
        let inputs = (product.term == Pointwise::product(2)).then(|| self.open(sum.value, writer))?;
        let column = self.span(inputs.iter().copied()).into_iter().find(|&mode| !self.has(sum.value, mode))?;
        self.factorings(&inputs, column).into_iter().find_map(|[matrix, values]| {
            let (mut along, term) = (Along { draft: self, column, compute: node.compute }, Pointwise::default());
            let power = along.power(&term, &[matrix]).filter(|&power| along.total(total.value) == Some(power))?;
            self.sweep(&Reduction {
                at,
                output: node.output,
                column,
                term,
                inputs: &[power.x],
                values: Some(values),
                is_online: true,
            })
        })
    }

    /// For a node that sums the powers below a peak: a sweep that makes both, and a node that passes the sum on.
    fn totalling(&mut self, at: usize) -> Option<Family> {
        let node = self.graph.nodes[at].clone();
        let (column, compute) = (self.column(&node).filter(|_| node.reducer == Reducer::Sum)?, node.compute);
        let inputs: Vec<usize> = node.inputs.iter().map(|read| read.value).collect();
        let power = Along { draft: self, column, compute }.power(&node.term, &inputs)?;
        let (peak, first) = (self.graph.root(power.peak), self.writer(power.peak)?);
        let own = self.graph.nodes[first].clone();
        let (column, inputs) = (self.column(&own)?, &[own.inputs[0].value]);
        let total = self.graph.intermediate(self.graph.values[peak].modes.clone(), compute);
        let mut family = self.sweep(&Reduction {
            at: first,
            output: total,
            column,
            term: own.term,
            inputs,
            values: None,
            is_online: true,
        })?;
        family.nodes[0].1.indices = Some(peak);
        let seen = self.graph.values[power.peak].view.clone();
        let total = self.view(total, |mode| seen.as_ref().map_or(mode, |view| view.seen(mode)));
        // Below an infinite peak some power is NaN. Shader compilers would fold the peak minus itself, so this compares.
        let [infinity, nan] = self.numbers.non_finite().map(Arg::scalar);
        let mut spoiled = Pointwise::default();
        let size = spoiled.push(Op::Unary(Unary::Abs, Arg::Operand(1)));
        let is_infinite = spoiled.push(Op::Compare(Comparison::Equal, size, infinity));
        spoiled.push(Op::Select(is_infinite, nan, Arg::Operand(0)));
        let (inputs, term) =
            if power.is_finite { (vec![total], Pointwise::default()) } else { (vec![total, power.peak], spoiled) };
        family.nodes.push((at, Node { inputs: inputs.into_iter().map(Read::plain).collect(), term, ..node }));
        Some(family)
    }

    /// For a node that sums along several modes: a sweep along one of them, and a node that sums along the others.
    fn summing(&mut self, at: usize) -> Option<Family> {
        let node = self.graph.nodes[at].clone();
        let (inputs, loops): (Vec<usize>, _) = (node.inputs.iter().map(|read| read.value).collect(), self.loops(&node));
        let mut reduced: Modes = loops.iter().copied().filter(|&mode| !self.has(node.output, mode)).collect();
        if node.reducer != Reducer::Sum || reduced.len() < 2 || self.expands_product(&node) {
            return None;
        }
        reduced.sort_by_key(|&mode| self.graph.extents[mode]);
        reduced.into_iter().rev().find_map(|column| {
            let output =
                self.graph.intermediate(loops.iter().copied().filter(|&mode| mode != column).collect(), node.compute);
            let term = node.term.clone();
            let mut family =
                self.sweep(&Reduction { at, output, column, term, inputs: &inputs, values: None, is_online: false })?;
            family.nodes.push((
                at,
                Node {
                    inputs: [Read::plain(output)].into_iter().collect(),
                    term: Pointwise::default(),
                    ..node.clone()
                },
            ));
            Some(family)
        })
    }

    /// The sweep that stores a function of several scores. One score alone has its function in its own epilogue.
    fn storing(&mut self, at: usize) -> Option<Family> {
        let node = self.graph.nodes[at].clone();
        let inputs: Vec<usize> = node.inputs.iter().map(|read| read.value).collect();
        // The last mode is most often the contiguous one.
        let family = self.graph.values[node.output].modes.clone().into_iter().rev().find_map(|column| {
            let term = node.term.clone();
            self.sweep(&Reduction {
                at,
                output: node.output,
                column,
                term,
                inputs: &inputs,
                values: None,
                is_online: false,
            })
            .filter(|it| it.scores.len() > 1)
        });
        family.map(|family| Family { scores: Vec::new(), ..family })
    }

    /// All the sweeps that could be made. The draft gains values for them, but its nodes stay as they are. Only if the
    /// device `stores` are there any that do not reduce.
    pub fn find_sweeps(&mut self, stores: bool) -> Vec<Family> {
        let (reads, mut families) = (self.count_reads(), Vec::<Family>::new());
        // Whether a function of the same size reads each value.
        let mut is_inner = vec![false; reads.len()];
        // A total comes before its peak here, and then takes that peak's place too.
        for at in (0..self.graph.nodes.len()).rev() {
            let node = &self.graph.nodes[at];
            let is_taken = |at: usize| families.iter().flat_map(|it| &it.nodes).any(|node| node.0 == at);
            let is_needed = node.outputs().any(|value| reads[value] > 0) && !is_taken(at);
            let is_own = self.can_sweep(at, node.compute) || node.reducer.selects();
            if !(is_needed && is_own && matches!(node.compute, DType::F32 | DType::F64)) {
                continue;
            }
            let (is_function, is_last) = (!self.reduces(node), !is_inner[node.output]);
            let inner = node
                .inputs
                .iter()
                .filter(|read| is_function && self.elements(read.value) == self.elements(node.output));
            inner.for_each(|read| is_inner[self.graph.root(read.value)] = true);
            let found = match is_function {
                true => self.normalising(at).or_else(|| (stores && is_last).then(|| self.storing(at)).flatten()),
                false => self
                    .totalling(at)
                    .filter(|family| !is_taken(family.nodes[0].0))
                    .or_else(|| self.reducing(at))
                    .or_else(|| self.summing(at)),
            };
            let Some(mut family) = found else { continue };
            let is_kin = |other: &mut Family| other.scores.iter().any(|score| family.scores.contains(score));
            for other in families.extract_if(.., is_kin).collect::<Vec<_>>() {
                family.nodes.extend(other.nodes);
                family.scores.extend(other.scores);
            }
            families.push(family);
        }
        families
    }

    /// Puts the sweeps of `families` in the places of the nodes that they stand for.
    pub fn adopt<'a>(&mut self, families: impl Iterator<Item = &'a Family> + Clone) {
        for (at, own) in self.take_nodes().into_iter().enumerate() {
            let marked = |node: &Node| (node.clone(), if node.sweep.is_some() { Mark::Sweep } else { Mark::None });
            let others = families.clone().flat_map(|family| &family.nodes).filter(|node| node.0 == at);
            let others: Vec<_> = others.map(|node| marked(&node.1)).collect();
            for (node, mark) in if others.is_empty() { vec![own] } else { others } {
                self.writers.extend(node.outputs().zip(std::iter::repeat(self.graph.nodes.len())));
                self.graph.nodes.push(node);
                self.marks.push(mark);
            }
        }
    }
}
