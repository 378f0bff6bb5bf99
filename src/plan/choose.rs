//! Among good orders and layouts, the one with the lowest modelled time on the device.

use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::order::{self, Network, Tree};
use crate::program::{Ending, Graph, Program, lower, natural_layouts};
use crate::spec::{Contraction, TensorDesc};

fn graph(spec: &Contraction, tree: &Tree) -> Graph {
    Graph::contract(spec, &tree.pairs, Ending::Store, &|_| true)
}

pub(super) fn network(spec: &Contraction) -> Network {
    Network {
        inputs: spec.inputs.iter().map(|factor| factor.walk().0).collect(),
        output: spec.output.walk().0,
        extents: spec.extents.iter().map(|&extent| extent.max(1)).collect(),
        groups: spec.groups.clone(),
    }
}

/// The fastest of the planner's candidates.
pub(super) fn order(spec: &Contraction, backend: &dyn Backend) -> Result<(Tree, Program)> {
    let mut best = Err(Error::Path { reason: "the planner found no order".into() });
    for tree in order::candidates(&network(spec)) {
        match (lower(graph(spec, &tree), backend), &best) {
            (Ok(program), Ok((_, known))) if program.seconds() >= Program::seconds(known) => {}
            (Err(_), Ok(_)) => {}
            (lowered, _) => best = lowered.map(|program| (tree, program)),
        }
    }
    best
}

/// Gives the result the dense layout that the last step writes fastest.
pub(super) fn result_layout(
    spec: &mut Contraction,
    tree: &Tree,
    program: &mut Program,
    backend: &dyn Backend,
) -> Result<()> {
    let first = graph(spec, tree);
    for layout in first.nodes.last().map(|node| natural_layouts(&first, node)).unwrap_or_default() {
        let output = &spec.output;
        let mut axes: Vec<usize> = (0..output.modes.len()).collect();
        axes.sort_by_key(|&axis| layout.iter().position(|&mode| mode == output.modes[axis]));
        let mut trial = spec.clone();
        trial.output.desc = TensorDesc::dense(output.desc.shape(), axes.into_iter().rev(), output.desc.dtype())?;
        let lowered = lower(graph(&trial, tree), backend)?;
        if lowered.seconds() < program.seconds() {
            (*spec, *program) = (trial, lowered);
        }
    }
    Ok(())
}
