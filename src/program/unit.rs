//! Nodes that run together, and the loop nests that they become. Labels end here.

use smallvec::SmallVec;

use super::graph::{Graph, Node, Read};
use super::{Access, CostModel, Epilogue, Group, Input, Local, Mention, Place, Step};
use crate::types::{Extents, Mode, Modes, Strides};

/// A [`Group`] over modes.
#[derive(Clone, Debug)]
pub(super) struct Unit {
    /// Only the last one's output is read outside the unit.
    pub nodes: SmallVec<[Node; 1]>,
    /// Modes that every node keeps; none for a single node.
    pub outer: Modes,
    /// The modelled time with the present layouts, once it has been asked for; infinite if the backend declines.
    pub seconds: f64,
}

impl Unit {
    pub fn single(node: Node) -> Unit {
        Unit { nodes: smallvec::smallvec![node], outer: Modes::new(), seconds: 0.0 }
    }

    pub fn last(&self) -> &Node {
        &self.nodes[self.nodes.len() - 1]
    }

    /// Which of the unit's locals `value` is.
    fn local(&self, value: usize) -> Option<usize> {
        self.nodes[..self.nodes.len() - 1].iter().position(|node| node.output == value)
    }

    /// The values that the unit reads from device memory, themselves or through views.
    pub fn sources<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = usize> + 'a {
        let values = self.nodes.iter().flat_map(Node::reads).map(|read| graph.root(read.value));
        values.filter(|&value| self.local(value).is_none())
    }

    /// The names of the statements that the unit holds a part of.
    pub fn statements(&self) -> String {
        let mut names: Vec<&str> = Vec::new();
        for name in self.nodes.iter().flat_map(|node| &node.statements) {
            if !names.contains(&&**name) {
                names.push(name);
            }
        }
        names.join(", ")
    }

    /// The sources, and then the value that the unit writes.
    pub fn tensors<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = usize> + 'a {
        self.sources(graph).chain([self.last().output])
    }

    /// Asks the model for the time that [`Unit::seconds`] keeps.
    pub fn cost(&self, graph: &Graph, model: &dyn CostModel) -> f64 {
        model.seconds(&self.group(graph))
    }

    /// The loop nests. A temporary's index is its value's.
    pub fn group(&self, graph: &Graph) -> Group {
        if let [node] = &self.nodes[..] {
            let (step, modes) = self.step(graph, node, &[]);
            return Group::single(match &node.sweep {
                Some(sweep) => step.arranged(&modes, &sweep.1),
                None => step.canonical(0),
            });
        }
        let mut outer = graph.memory_order(self.last().output);
        outer.retain(|mode| self.outer.contains(mode));
        let mut steps: SmallVec<[Step; 1]> = self.nodes.iter().map(|node| self.step(graph, node, &outer).0).collect();
        let mut fixed = outer.len();
        for axis in (1..fixed).rev() {
            let extent = steps[0].extents[axis];
            let continues =
                |access: &Access| access.strides[axis].checked_mul(extent as isize) == Some(access.strides[axis - 1]);
            if steps.iter().flat_map(Step::accesses).all(continues) {
                for step in &mut steps {
                    step.extents[axis] *= step.extents[axis - 1];
                    step.extents.remove(axis - 1);
                    step.accesses_mut().for_each(|access| _ = access.strides.remove(axis - 1));
                    step.kept -= 1;
                }
                fixed -= 1;
            }
        }
        let locals = self.nodes[..self.nodes.len() - 1].iter().map(|node| Local {
            dtype: node.compute,
            elements: graph.count(&graph.values[node.output].modes) / graph.count(&outer),
        });
        let steps = steps.into_iter().map(|step| step.canonical(fixed)).collect();
        Group { outer: fixed, steps, locals: locals.collect() }
    }

    /// The tensors of each node, as the group with this number. A temporary's index is its value's.
    pub fn mentions<'a>(&'a self, graph: &'a Graph, group: usize) -> impl Iterator<Item = Mention> + 'a {
        let of_node = |node: &'a Node| node.reads().map(|read| (read.value, false)).chain([(node.output, true)]);
        self.nodes.iter().flat_map(of_node).map(move |(value, is_written)| Mention {
            group,
            place: self.access(graph, value, &[]).place,
            is_written,
            axes: graph.values[value].modes.iter().map(|&mode| (mode, graph.extents[mode])).collect(),
        })
    }

    /// The loop nest of a node, and the mode of each of its axes.
    fn step(&self, graph: &Graph, node: &Node, outer: &[Mode]) -> (Step, Modes) {
        let mut axes = Modes::from_slice(outer);
        let mut add = |value: usize| {
            for &mode in &graph.values[value].modes {
                if !axes.contains(&mode) {
                    axes.push(mode);
                }
            }
            axes.len()
        };
        let kept = add(node.output);
        node.inputs.iter().for_each(|read| _ = add(read.value));
        if node.reducer.selects() {
            axes[..kept].sort_by_key(|mode| !graph.values[node.inputs[0].value].modes.contains(mode));
            axes[kept..].sort_unstable();
        }
        let input = |read: &Read| Input {
            access: self.access(graph, read.value, &axes),
            conjugate: read.conjugate,
            prologue: read.prologue.clone(),
        };
        let step = Step {
            extents: axes.iter().map(|&mode| graph.extents[mode]).collect::<Extents>(),
            kept,
            inputs: node.inputs.iter().map(input).collect(),
            term: node.term.clone(),
            reducer: node.reducer,
            compute: node.compute,
            precision: node.precision,
            epilogue: Epilogue {
                inputs: node.epilogue.inputs.iter().map(input).collect(),
                expression: node.epilogue.expression.clone(),
            },
            output: self.access(graph, node.output, &axes),
            indices: node.indices.map(|value| Box::new(self.access(graph, value, &axes))),
            lookups: node.lookups.clone(),
            sweep: node.sweep.as_ref().map(|sweep| Box::new(sweep.0.clone())),
        };
        (step, axes)
    }

    fn access(&self, graph: &Graph, view: usize, axes: &[Mode]) -> Access {
        let index = graph.root(view);
        let (value, local) = (&graph.values[index], self.local(index));
        let mut strides = Strides::from_elem(0, axes.len());
        let mut dense = 1;
        for (own, mode) in value.modes.iter().enumerate().rev() {
            let on_chip_outer = local.is_some() && self.outer.contains(mode);
            if let Some(axis) = axes.iter().position(|&axis| axis == graph.seen(view, *mode)).filter(|_| !on_chip_outer)
            {
                strides[axis] += value.argument.as_ref().map_or(dense, |argument| argument.strides[own]);
                dense = dense.saturating_mul(graph.extents[*mode] as isize);
            }
        }
        let (place, dtype, aligned) = match (&value.argument, local) {
            (Some(argument), _) => (Place::Argument(argument.index), value.dtype, argument.aligned),
            (None, Some(local)) => (Place::Local(local), self.nodes[local].compute, true),
            (None, None) => (Place::Temporary(index), value.dtype, true),
        };
        Access { place, dtype, strides, aligned }
    }
}
