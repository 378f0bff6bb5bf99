//! Gives each step modes of its own, and then merges a reader's with its writer's wherever no step loses a loop by that.
//!
//! Steps are fused and sliced along the modes that they share. Where a value is read under two sets of modes that cannot
//! be merged, as in `T[i,j] + T[j,i]`, the second read is a view, or else the value is made again.

use rustc_hash::{FxHashMap, FxHashSet};

use super::draft::{Draft, distinct};
use crate::program::{Argument, Graph, Node, Value, View};
use crate::types::{Mode, Modes, Strides};

/// A value is made again, and not viewed, if that takes at most one part in so many of all the work.
const REMADE_SHARE: f64 = 16.0;
/// The most steps that are added to make values again.
const MOST_REMADE: usize = 256;

/// A step, or a repetition of it.
struct Instance {
    node: usize,
    /// The class of the first of the node's loops; those of the others follow.
    first: usize,
    /// For each read of an intermediate, the instance that writes it.
    writers: Vec<Option<usize>>,
}

/// Disjoint sets of loops, none of which has two loops of one instance.
#[derive(Default)]
struct Classes {
    parents: Vec<usize>,
    /// The instances that have a loop in each class.
    members: Vec<FxHashSet<usize>>,
}

impl Classes {
    fn find(&self, mut class: usize) -> usize {
        while self.parents[class] != class {
            class = self.parents[class];
        }
        class
    }

    /// Merges those of the pairs that can be, or if `all_or_none`, only if all can. Returns whether all were.
    fn merge(&mut self, pairs: impl Iterator<Item = [usize; 2]>, all_or_none: bool) -> bool {
        let (mut merged, mut is_complete) = (Vec::new(), true);
        for pair in pairs {
            let mut pair = pair.map(|class| self.find(class));
            pair.sort_by_key(|&class| self.members[class].len());
            let Ok([small, large]) = self.members.get_disjoint_mut(pair) else { continue };
            if small.is_disjoint(large) {
                large.extend(small.iter());
                self.parents[pair[0]] = pair[1];
                merged.push(pair);
            } else {
                is_complete = false;
            }
        }
        for [small, large] in merged.into_iter().rev().filter(|_| all_or_none && !is_complete) {
            self.parents[small] = small;
            self.members[small].clone().iter().for_each(|member| _ = self.members[large].remove(member));
        }
        is_complete
    }
}

struct Unifier<'a> {
    draft: &'a Draft,
    /// By node.
    loops: Vec<Modes>,
    of_node: Vec<Vec<usize>>,
    instances: Vec<Instance>,
    classes: Classes,
}

/// The draft's steps as a graph in which only intermediates have views.
pub(super) fn unify(draft: &Draft, remakes: bool) -> Graph {
    let old = &draft.graph;
    let loops: Vec<Modes> = old.nodes.iter().map(|node| draft.loops(node)).collect();
    let (mut writers, mut work) = (FxHashMap::default(), Vec::<f64>::new());
    for (at, node) in old.nodes.iter().enumerate() {
        let before: f64 =
            node.reads().filter_map(|read| writers.get(&old.root(read.value))).map(|&at: &usize| work[at]).sum();
        work.push(before + draft.size(&loops[at]));
        writers.extend(node.outputs().filter(|&value| old.values[value].argument.is_none()).map(|value| (value, at)));
    }
    let total: f64 = loops.iter().map(|loops| draft.size(loops)).sum();
    let of_node = vec![Vec::new(); loops.len()];
    let mut unifier = Unifier { draft, loops, of_node, instances: Vec::new(), classes: Classes::default() };
    let mut remade = 0;
    for (at, node) in old.nodes.iter().enumerate().rev() {
        if old.values[node.output].argument.is_some() {
            unifier.instantiate(at);
        }
        for reader in unifier.of_node[at].clone() {
            for read in node.reads() {
                let writer = writers.get(&old.root(read.value)).map(|&writer| {
                    let known = unifier.of_node[writer].clone();
                    known.iter().copied().find(|&own| unifier.link(reader, read.value, own, true)).unwrap_or_else(
                        || {
                            let is_remade = remade < MOST_REMADE && (remakes || work[writer] * REMADE_SHARE <= total);
                            remade += usize::from(is_remade && !known.is_empty());
                            let own = known
                                .first()
                                .copied()
                                .filter(|_| !is_remade)
                                .unwrap_or_else(|| unifier.instantiate(writer));
                            unifier.link(reader, read.value, own, false);
                            own
                        },
                    )
                });
                unifier.instances[reader].writers.push(writer);
            }
        }
    }
    unifier.graph()
}

impl Unifier<'_> {
    fn instantiate(&mut self, node: usize) -> usize {
        let (number, first) = (self.instances.len(), self.classes.parents.len());
        self.classes.parents.extend(first..first + self.loops[node].len());
        self.classes.members.resize(self.classes.parents.len(), [number].into_iter().collect());
        self.instances.push(Instance { node, first, writers: Vec::new() });
        self.of_node[node].push(number);
        number
    }

    /// The class of the loop that has this mode in the draft.
    fn class(&self, instance: usize, mode: Mode) -> usize {
        let Instance { node, first, .. } = self.instances[instance];
        self.classes.find(first + self.loops[node].iter().position(|&own| own == mode).unwrap_or(0))
    }

    /// For each axis of `value`: its class in the writer, and in the reader.
    fn axes(&self, reader: usize, value: usize, writer: usize) -> Vec<[usize; 2]> {
        let old = &self.draft.graph;
        let pair = |&mode: &Mode| [self.class(writer, mode), self.class(reader, old.seen(value, mode))];
        old.values[old.root(value)].modes.iter().map(pair).collect()
    }

    fn link(&mut self, reader: usize, value: usize, writer: usize, all_or_none: bool) -> bool {
        let axes = self.axes(reader, value, writer);
        self.classes.merge(axes.into_iter(), all_or_none)
    }

    /// The instances as nodes, whose modes are the classes.
    fn graph(&self) -> Graph {
        let old = &self.draft.graph;
        let mut graph = Graph { extents: vec![1; self.classes.parents.len()], ..Graph::default() };
        // The new value for each output of each instance.
        let mut written: FxHashMap<(usize, usize), usize> = FxHashMap::default();
        for &instance in self.of_node.iter().flatten() {
            let Instance { node, writers, .. } = &self.instances[instance];
            self.loops[*node].iter().for_each(|&mode| graph.extents[self.class(instance, mode)] = old.extents[mode]);
            let mut node: Node = old.nodes[*node].clone();
            for (read, writer) in node.inputs.iter_mut().chain(&mut node.epilogue.inputs).zip(writers) {
                let root = old.root(read.value);
                read.conjugate ^= self.draft.conjugated.contains(&root);
                read.value = match *writer {
                    None => self.value(&mut graph, instance, read.value),
                    Some(writer) => {
                        let (axes, of) = (self.axes(instance, read.value, writer), written[&(writer, root)]);
                        let renames: Vec<_> =
                            axes.iter().filter(|it| it[0] != it[1]).map(|it| (it[0], it[1])).collect();
                        let modes = distinct(axes.iter().map(|axis| axis[1]));
                        if renames.is_empty() { of } else { graph.view(View { of, renames }, modes) }
                    }
                };
            }
            for output in [&mut node.output].into_iter().chain(&mut node.indices) {
                let new = self.value(&mut graph, instance, *output);
                written.insert((instance, std::mem::replace(output, new)), new);
            }
            node.sweep.iter_mut().for_each(|sweep| sweep.1.rename(|mode| self.class(instance, mode)));
            graph.nodes.push(node);
        }
        graph
    }

    /// Adds `value` under the modes of `instance`. A view must be one of an argument, which then gets other strides.
    fn value(&self, graph: &mut Graph, instance: usize, value: usize) -> usize {
        let old = &self.draft.graph;
        let root = &old.values[old.root(value)];
        let axes: Modes = root.modes.iter().map(|&mode| self.class(instance, old.seen(value, mode))).collect();
        let modes = distinct(axes.iter().copied());
        let argument = root.argument.as_ref().map(|argument| {
            let stride = |mode| axes.iter().zip(&argument.strides).filter(|it| it.0 == mode).map(|it| it.1).sum();
            Argument { strides: modes.iter().map(stride).collect::<Strides>(), ..*argument }
        });
        graph.values.push(Value { modes, argument, ..root.clone() });
        graph.values.len() - 1
    }
}
