//! A graph in the making, in which each node is one operation and equal operations are one node.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::addressing::Addressing;
use super::{Check, Choices, Numbers};
use crate::program::{Argument, Graph, Node, Op, Pointwise, Read, Value, View};
use crate::spec::TensorDesc;
use crate::types::{Binary, DType, Mode, Modes, Precision, Reducer, Scalar, Strides};

/// What an operation takes and gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Term {
    /// A value of the graph. It is the same along every mode that it lacks.
    Value(usize),
    /// An index into the run's scalars.
    Number(usize),
}

/// What the passes must know of a node beside its arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Mark {
    None,
    /// The user asked for its rounding to 16 bits.
    Cast,
    /// No gradient flows through it.
    Constant,
    /// It is a step of a softmax, and keeps the form that the backends' row families know.
    Row,
    /// It is a window, a gather or a scatter, by the [`Addressing`] with this number.
    Addressed(usize),
    /// It is what has become of such a node in its phase, and has lookups.
    Gather,
    Scatter,
    /// It holds the nodes between some scores and their reduction.
    Sweep,
}

/// What an argument of the graph is bound to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    /// One of the run's tensors or results: that with the argument's own number.
    Given,
    /// An earlier argument, with its origin moved by so many elements.
    Moved { of: usize, offset: isize },
    /// The numbers from 0 on.
    Positions { dtype: DType, count: usize },
    /// Memory that lasts through a phase.
    Held { bytes: usize },
    /// The tensor with this number among those that one phase leaves to others.
    Stored(usize),
}

/// A whole tensor: a result, or an operand.
#[derive(Clone, Debug)]
pub(super) struct Whole {
    pub term: Term,
    /// One for each axis.
    pub modes: Modes,
    pub desc: TensorDesc,
    pub argument: usize,
}

/// All that a node's value depends on. Modes are numbered as the inputs first name them.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    inputs: SmallVec<[(usize, Modes); 2]>,
    kept: Modes,
    expressions: [Pointwise; 2],
    reducer: Reducer,
    dtypes: [DType; 2],
    mark: Mark,
}

/// Until it is finished, a value's dtype is the one that NumPy would give it, and no node writes a result.
#[derive(Clone, Default)]
pub(crate) struct Draft {
    pub(super) graph: Graph,
    /// By node.
    pub(super) marks: Vec<Mark>,
    /// The node that writes each intermediate.
    pub(super) writers: FxHashMap<usize, usize>,
    /// Until the draft is cut into phases, the greatest position for each of the `checks` follows the formula's own.
    pub(super) results: Vec<Whole>,
    pub checks: Vec<Check>,
    pub(super) addressings: Vec<Addressing>,
    pub choices: Choices,
    /// By argument. The run's tensors come first, and then its results.
    pub(super) sources: Vec<Source>,
    /// The arguments that are read conjugated.
    pub(super) conjugated: FxHashSet<usize>,
    pub numbers: Numbers,
    pub(super) precision: Precision,
    /// The statements that new nodes belong to.
    pub(super) statements: Vec<Arc<str>>,
    /// The value of each node, and the modes that its key numbers.
    known: FxHashMap<Key, (usize, Modes)>,
    views: FxHashMap<View, usize>,
    positions: FxHashMap<(usize, DType), usize>,
}

/// `modes` without repetitions.
pub(super) fn distinct(modes: impl IntoIterator<Item = Mode>) -> Modes {
    let mut all = Modes::new();
    for mode in modes {
        if !all.contains(&mode) {
            all.push(mode);
        }
    }
    all
}

/// The renaming that takes each of `from` to its counterpart in `to`, and leaves other modes as they are.
pub(super) fn renaming<'a>(from: &'a [Mode], to: &'a [Mode]) -> impl Fn(Mode) -> Mode + 'a {
    |mode| from.iter().position(|&own| own == mode).map_or(mode, |at| to[at])
}

impl Draft {
    /// The results, each in a new row-major tensor.
    pub fn result_descs(&self) -> Vec<TensorDesc> {
        self.results[..self.results.len() - self.checks.len()].iter().map(|result| result.desc.clone()).collect()
    }

    pub(super) fn fresh(&mut self, extent: usize) -> Mode {
        self.graph.extents.push(extent);
        self.graph.extents.len() - 1
    }

    pub(super) fn literal(&mut self, value: impl Into<Scalar>) -> Term {
        Term::Number(self.numbers.literal(value.into()))
    }

    pub(super) fn known(&self, term: Term) -> Option<Scalar> {
        if let Term::Number(index) = term { self.numbers.known(index) } else { None }
    }

    pub(super) fn modes(&self, term: Term) -> Modes {
        if let Term::Value(value) = term { self.graph.values[value].modes.clone() } else { Modes::new() }
    }

    pub(super) fn dtype(&self, value: usize) -> DType {
        self.graph.values[value].dtype
    }

    pub(super) fn size(&self, modes: &[Mode]) -> f64 {
        modes.iter().map(|&mode| self.graph.extents[mode] as f64).product()
    }

    pub(super) fn elements(&self, value: usize) -> f64 {
        self.size(&self.graph.values[value].modes)
    }

    /// The modes that any of `values` has.
    pub(super) fn span(&self, values: impl IntoIterator<Item = usize>) -> Modes {
        distinct(values.into_iter().flat_map(|value| self.graph.values[value].modes.iter().copied()))
    }

    /// The modes of a node's loop nest.
    pub(super) fn loops(&self, node: &Node) -> Modes {
        self.span(node.reads().map(|read| read.value).chain([node.output]))
    }

    pub(super) fn reduces(&self, node: &Node) -> bool {
        self.loops(node).len() > self.graph.values[node.output].modes.len()
    }

    /// Whether the node multiplies two values and uses each of their elements several times.
    pub(super) fn expands_product(&self, node: &Node) -> bool {
        let volume = self.size(&self.loops(node));
        node.term == Pointwise::product(2)
            && node.sweep.is_none()
            && node.inputs.iter().all(|read| self.elements(read.value) < volume)
    }

    pub(super) fn writer(&self, value: usize) -> Option<usize> {
        self.writers.get(&self.graph.root(value)).copied()
    }

    /// Adds the argument `index` as a value, which has those of the `axes` that are longer than 1.
    pub(super) fn argument(&mut self, index: usize, dtype: DType, axes: impl Iterator<Item = (Mode, isize)>) -> usize {
        let (modes, strides): (Modes, Strides) = axes.filter(|axis| self.graph.extents[axis.0] > 1).unzip();
        self.graph.values.push(Value::new(dtype, modes, Some(Argument { index, strides, aligned: true })));
        self.graph.values.len() - 1
    }

    /// Adds the memory of a whole tensor as a value.
    pub(super) fn argument_for(&mut self, Whole { modes, desc, argument, .. }: &Whole) -> usize {
        self.argument(*argument, desc.dtype(), modes.iter().copied().zip(desc.strides().iter().copied()))
    }

    /// The position along `mode`, in a dtype that holds it.
    pub(super) fn position(&mut self, mode: Mode, dtype: DType) -> Term {
        let count = self.graph.extents[mode];
        if count <= 1 {
            return self.literal(0);
        }
        let table = self.positions.get(&(count, dtype)).copied().unwrap_or_else(|| {
            self.sources.push(Source::Positions { dtype, count });
            self.argument(self.sources.len() - 1, dtype, [(mode, 1)].into_iter())
        });
        self.positions.insert((count, dtype), table);
        Term::Value(self.view(table, |_| mode))
    }

    /// `value` with each of its modes renamed. Where two get one name, that is their diagonal.
    pub(super) fn view(&mut self, value: usize, rename: impl Fn(Mode) -> Mode) -> usize {
        let of = self.graph.root(value);
        let pairs = self.graph.values[of].modes.iter().map(|&own| (own, rename(self.graph.seen(value, own))));
        let modes = distinct(pairs.clone().map(|pair| pair.1));
        let view = View { of, renames: pairs.filter(|pair| pair.0 != pair.1).collect() };
        if view.renames.is_empty() {
            return of;
        }
        *self.views.entry(view).or_insert_with_key(|view| self.graph.view(view.clone(), modes))
    }

    pub(super) fn renamed(&mut self, term: Term, rename: impl Fn(Mode) -> Mode) -> Term {
        if let Term::Value(value) = term { Term::Value(self.view(value, rename)) } else { term }
    }

    /// The inputs of `node`, which writes `value`, as the reader of that sees them. The modes that the node reduces get
    /// new names, so that they meet none of the reader's.
    pub(super) fn open(&mut self, value: usize, node: usize) -> SmallVec<[usize; 3]> {
        let node = self.graph.nodes[node].clone();
        let (from, kept) = (self.loops(&node), self.graph.values[node.output].modes.clone());
        let mut rename = |mode: Mode| match kept.contains(&mode) {
            true => self.graph.seen(value, mode),
            false => self.fresh(self.graph.extents[mode]),
        };
        let to: Modes = from.iter().map(|&mode| rename(mode)).collect();
        node.inputs.iter().map(|read| self.view(read.value, renaming(&from, &to))).collect()
    }

    /// A node with these inputs and no output yet.
    pub(super) fn node(&self, inputs: &[usize], compute: DType) -> Node {
        let reads: SmallVec<[Read; 3]> = inputs.iter().map(|&value| Read::plain(value)).collect();
        Node {
            precision: self.precision,
            statements: self.statements.clone(),
            ..Node::new(&reads, compute, usize::MAX)
        }
    }

    /// The value of `node`, which reduces the modes of its inputs that are `reduced`; of a selection, its indices. If
    /// another node makes the same under any modes, that is a view of its value.
    pub(super) fn add(&mut self, node: Node, reduced: &[Mode], dtype: DType, mark: Mark) -> usize {
        let graph = &self.graph;
        let axes = |value: usize| graph.values[graph.root(value)].modes.iter().map(move |&own| graph.seen(value, own));
        let all = distinct(node.inputs.iter().flat_map(|read| axes(read.value)));
        let number = |mode: Mode| all.iter().position(|&own| own == mode).unwrap_or(0);
        let kept: Modes = all.iter().copied().filter(|mode| !reduced.contains(mode)).collect();
        let key = Key {
            inputs: node
                .inputs
                .iter()
                .map(|read| (graph.root(read.value), axes(read.value).map(number).collect()))
                .collect(),
            kept: kept.iter().map(|&mode| number(mode)).collect(),
            expressions: [node.term.clone(), node.epilogue.expression.clone()],
            reducer: node.reducer,
            dtypes: [node.compute, dtype],
            mark,
        };
        if let Some((value, theirs)) = self.known.get(&key).cloned() {
            return self.view(value, renaming(&theirs, &all));
        }
        let value = self.push(node, kept, dtype, mark);
        self.known.insert(key, (value, all));
        value
    }

    /// The value of `node`, which has the modes `kept`, whether or not another node makes the same.
    pub(super) fn push(&mut self, mut node: Node, kept: Modes, dtype: DType, mark: Mark) -> usize {
        let value = self.graph.intermediate(kept.clone(), dtype);
        self.graph.values[value].is_cast = mark == Mark::Cast;
        node.output = value;
        if node.reducer.selects() {
            (node.output, node.indices) = (self.graph.intermediate(kept, node.compute), Some(value));
        }
        self.writers.insert(value, self.graph.nodes.len());
        self.graph.nodes.push(node);
        self.marks.push(mark);
        value
    }

    /// Takes the nodes out, so that a pass can add their replacements.
    pub(super) fn take_nodes(&mut self) -> Vec<(Node, Mark)> {
        self.known.clear();
        self.writers.clear();
        self.graph.nodes.drain(..).zip(self.marks.drain(..)).collect()
    }

    /// How often each value is read, itself or through a view, on the way to the results.
    pub(super) fn count_reads(&self) -> Vec<usize> {
        let mut reads = vec![0; self.graph.values.len()];
        for result in self.results.iter().filter(|result| !result.desc.is_empty()) {
            if let Term::Value(value) = result.term {
                reads[self.graph.root(value)] += 1;
            }
        }
        for node in self.graph.nodes.iter().rev() {
            if node.outputs().any(|value| reads[value] > 0) {
                node.inputs.iter().for_each(|read| reads[self.graph.root(read.value)] += 1);
            }
        }
        reads
    }

    /// Whether the arithmetic of a node means the same inside another that computes in `compute`.
    pub(super) fn fits(&self, node: usize, compute: DType) -> bool {
        let (mark, node) = (self.marks[node], &self.graph.nodes[node]);
        if !matches!(mark, Mark::None | Mark::Constant) || node.inputs.is_empty() || node.reducer.selects() {
            return false;
        }
        // A comparison is 0 or 1 in any dtype, and logic is written with operators that keep it so.
        let compares = matches!(node.term.ops(), [Op::Compare(..)]);
        let is_logic = node.compute == DType::Bool
            && !self.reduces(node)
            && node.term.as_join() != Some(Binary::Add)
            && node.inputs.iter().all(|read| self.dtype(read.value) == DType::Bool);
        (node.compute == compute && (compares || self.dtype(node.output).accumulator() == compute))
            || (is_logic && !compute.is_complex())
    }

    /// For each node, whether it is pointwise and so much larger than the stored values that it is made of, that making
    /// it again for each reader costs less than storing it.
    pub(super) fn find_expanding(&self) -> Vec<bool> {
        /// At this ratio, a stored value's write and two reads outweigh reading two sources twice by far.
        const EXPANSION: f64 = 4.0;
        let (mut sources, mut expanding): (Vec<f64>, Vec<bool>) = (Vec::new(), Vec::new());
        for node in &self.graph.nodes {
            let source = |read: &Read| match self.writer(read.value).filter(|&writer| expanding[writer]) {
                Some(writer) => sources[writer],
                None => self.elements(read.value),
            };
            let largest = node.inputs.iter().map(source).fold(1.0, f64::max);
            expanding.push(!self.reduces(node) && self.elements(node.output) >= EXPANSION * largest);
            sources.push(largest);
        }
        expanding
    }
}
