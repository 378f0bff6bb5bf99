//! Operations on labelled tensors, before fusion and layout.

use std::sync::Arc;

use smallvec::SmallVec;

use super::pace;
use super::sweep::{Sweep, SweepModes};
use super::{Epilogue, Lookup, Pointwise};
use crate::spec::Factor;
use crate::types::{DType, Mode, Modes, Precision, Reducer, Strides, Unary};

/// A tensor that the caller binds at run time.
#[derive(Clone, Debug)]
pub(crate) struct Argument {
    pub index: usize,
    /// One for each mode of the value.
    pub strides: Strides,
    pub aligned: bool,
}

/// A tensor of a graph.
#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub dtype: DType,
    /// Distinct, and none of extent 0. An intermediate is dense in this order, slowest first, which lowering chooses.
    pub modes: Modes,
    /// `None` for an intermediate.
    pub argument: Option<Argument>,
    /// Set if the value is another under other modes. No node writes it, and its own `argument` is `None`.
    pub view: Option<Box<View>>,
    /// Whether the rounding to its dtype is part of the meaning, so that fusion may not skip it.
    pub is_cast: bool,
}

/// A value with some of its modes renamed. Where two get one name, the view is their diagonal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct View {
    /// It is no view itself.
    pub of: usize,
    /// Modes of that value, each with its other name.
    pub renames: Vec<(Mode, Mode)>,
}

/// A node's use of a value; see [`super::Input`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Read {
    pub value: usize,
    pub conjugate: bool,
    pub prologue: Pointwise,
}

/// A [`super::Step`] over modes. It reduces the modes of its inputs that its output lacks, and broadcasts along those
/// that only its output has.
///
/// If it selects, an index counts the reduced modes in rising order, and the mode that only the outputs have numbers
/// the places.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub inputs: SmallVec<[Read; 2]>,
    pub term: Pointwise,
    pub reducer: Reducer,
    pub compute: DType,
    pub precision: Precision,
    pub epilogue: Epilogue<Read>,
    pub output: usize,
    /// The second output of [`Reducer::Select`] or of an online sweep, with the modes of the first.
    pub indices: Option<usize>,
    /// Their tensors and their positions are arguments. Such a tensor's value lacks the axes that are looked up.
    pub lookups: Vec<Lookup>,
    pub sweep: Option<Box<(Sweep, SweepModes)>>,
    /// The statements of a formula that the node holds a part of.
    pub statements: Vec<Arc<str>>,
}

/// Nodes in an order that they can run in. One node writes each intermediate, and any number read it. Several nodes
/// may write arguments, so a graph can have several results.
#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    /// By mode.
    pub extents: Vec<usize>,
    pub values: Vec<Value>,
    pub nodes: Vec<Node>,
}

impl Value {
    pub fn new(dtype: DType, modes: Modes, argument: Option<Argument>) -> Value {
        Value { dtype, modes, argument, view: None, is_cast: false }
    }
}

impl View {
    /// The view's name for a mode of its value.
    pub fn seen(&self, mode: Mode) -> Mode {
        self.renames.iter().find(|rename| rename.0 == mode).map_or(mode, |rename| rename.1)
    }
}

impl Read {
    pub fn plain(value: usize) -> Read {
        Read { value, conjugate: false, prologue: Pointwise::default() }
    }

    /// The read of `value`, which stands for `factor`, with the factor's conjugation and operator.
    pub fn of(value: usize, factor: &Factor) -> Read {
        let folded = factor.unary == Unary::Conjugate;
        let conjugate = factor.desc.is_conjugated() != (folded && factor.desc.dtype().is_complex());
        Read { conjugate, ..Read::plain(value) }.unary(if folded { Unary::Identity } else { factor.unary })
    }

    /// The read with `unary` at the end of its prologue.
    pub fn unary(self, unary: Unary) -> Read {
        Read { prologue: self.prologue.unary(unary), ..self }
    }

    /// The read times this scalar of the run, if there is one.
    pub fn scaled(self, scalar: Option<usize>) -> Read {
        Read { prologue: self.prologue.scaled(scalar), ..self }
    }
}

impl Node {
    /// A sum of products with no epilogue.
    pub fn new(inputs: &[Read], compute: DType, output: usize) -> Node {
        Node {
            inputs: inputs.into(),
            term: Pointwise::product(inputs.len()),
            reducer: Reducer::Sum,
            compute,
            precision: Precision::Full,
            epilogue: Epilogue::default(),
            output,
            indices: None,
            lookups: Vec::new(),
            sweep: None,
            statements: Vec::new(),
        }
    }

    pub fn scatters(&self) -> bool {
        super::lookup::scatters(&self.lookups, self.inputs.len())
    }

    pub fn outputs(&self) -> impl Iterator<Item = usize> + use<> {
        [self.output].into_iter().chain(self.indices)
    }

    /// The inputs, and then those of the epilogue.
    pub fn reads(&self) -> impl Iterator<Item = &Read> {
        self.inputs.iter().chain(&self.epilogue.inputs)
    }
}

impl Graph {
    /// Adds `factor` as the argument `index`, and returns the value.
    pub fn argument(&mut self, index: usize, factor: &Factor, aligned: bool) -> usize {
        let (modes, strides) = factor.walk();
        let argument = Some(Argument { index, strides, aligned });
        self.values.push(Value::new(factor.desc.dtype(), modes, argument));
        self.values.len() - 1
    }

    /// Adds an intermediate, and returns the value.
    pub fn intermediate(&mut self, modes: Modes, dtype: DType) -> usize {
        self.values.push(Value::new(dtype, modes, None));
        self.values.len() - 1
    }

    /// The nodes that write arguments.
    pub fn writers(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| self.values[node.output].argument.is_some())
    }

    /// Adds a view, which has these modes, and returns the value.
    pub fn view(&mut self, view: View, modes: Modes) -> usize {
        let dtype = self.values[view.of].dtype;
        self.values.push(Value { view: Some(Box::new(view)), ..Value::new(dtype, modes, None) });
        self.values.len() - 1
    }

    /// The value that `value` is a view of, or else itself.
    pub fn root(&self, value: usize) -> usize {
        self.values[value].view.as_ref().map_or(value, |view| view.of)
    }

    /// The name that `value` has for a mode of its root.
    pub fn seen(&self, value: usize, mode: Mode) -> Mode {
        self.values[value].view.as_ref().map_or(mode, |view| view.seen(mode))
    }

    /// Whether the output of `node` may be passed on in the compute dtype, and need not be converted to its own first.
    pub fn may_skip_store(&self, node: &Node) -> bool {
        let output = &self.values[node.output];
        !output.is_cast && output.dtype.accumulator() == node.compute
    }

    pub fn count(&self, modes: &[Mode]) -> usize {
        modes.iter().fold(1, |count, &mode| count.saturating_mul(self.extents[mode]))
    }

    pub fn bytes(&self, value: usize) -> usize {
        self.count(&self.values[value].modes).saturating_mul(self.values[value].dtype.size())
    }

    /// The modes of `value` in memory order, slowest first.
    pub fn memory_order(&self, value: usize) -> Modes {
        let Value { modes, argument, view, .. } = &self.values[value];
        if let Some(view) = view {
            let mut order: Modes = modes.clone();
            let place = |mode: Mode| self.values[view.of].modes.iter().rposition(|&own| view.seen(own) == mode);
            order.sort_by_key(|&mode| place(mode));
            return order;
        }
        let Some(argument) = argument else { return modes.clone() };
        let mut axes: SmallVec<[usize; 8]> = (0..modes.len()).collect();
        axes.sort_by_key(|&axis| std::cmp::Reverse(pace(argument.strides[axis])));
        axes.iter().map(|&axis| modes[axis]).collect()
    }
}
