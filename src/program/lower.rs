//! Graph to program.

use super::arena::{self, Life};
use super::graph::Graph;
use super::unit::Unit;
use super::{CostModel, Group, Place, Program, Step, fuse, layout};
use crate::error::{Error, Result};

/// No machine has this much, and sums of such sizes cannot overflow.
const MOST_BYTES: usize = 1 << if usize::BITS > 32 { 46 } else { 30 };

/// Fuses, lays out and prices `graph`.
///
/// # Errors
/// [`Error::SizeOverflow`] if an intermediate is beyond any memory.
pub(crate) fn lower(mut graph: Graph, model: &dyn CostModel) -> Result<Program> {
    let nodes = std::mem::take(&mut graph.nodes);
    for node in &nodes {
        let value = &graph.values[node.output];
        if value.argument.is_none() && graph.bytes(node.output) > MOST_BYTES {
            let shape = value.modes.iter().map(|&mode| graph.extents[mode]).collect();
            return Err(Error::SizeOverflow { shape, dtype: value.dtype });
        }
    }
    let is_formula = nodes.iter().any(|node| !node.statements.is_empty());
    layout::follow_writers(&mut graph, &nodes);
    let mut units: Vec<Unit> = nodes.into_iter().map(Unit::single).collect();
    if units.len() > 1 {
        units.iter_mut().for_each(|unit| unit.seconds = unit.cost(&graph, model));
        let all = vec![true; units.len()];
        layout::improve(&mut graph, &mut units, &all, model);
        let is_fused;
        (units, is_fused) = fuse::fuse(&graph, units, model);
        if is_fused.contains(&true) {
            layout::improve(&mut graph, &mut units, &is_fused, model);
        }
    }

    let mut program = Program { groups: Vec::with_capacity(units.len()), ..Program::default() };
    let mut lives: Vec<Life> = Vec::new();
    let mut temporaries: Vec<Option<usize>> = vec![None; graph.values.len()];
    for (at, unit) in units.iter().enumerate() {
        let mut group: Group = unit.group(&graph);
        for access in group.steps.iter_mut().flat_map(Step::accesses_mut) {
            if let Place::Temporary(value) = access.place {
                let index = *temporaries[value].get_or_insert_with(|| {
                    lives.push(Life { bytes: graph.bytes(value), first: at, last: at });
                    lives.len() - 1
                });
                (lives[index].last, access.place) = (at, Place::Temporary(index));
            }
        }
        for mut mention in unit.mentions(&graph, at) {
            if let Place::Temporary(value) = &mut mention.place {
                *value = temporaries[*value].unwrap_or(*value);
            }
            program.mentions.push(mention);
        }
        let declined = || match &group.steps[..] {
            [step] if !step.lookups.is_empty() => {
                Error::descriptor("a gather, a scatter or a pad spans more memory than the device can bind")
            }
            _ if unit.last().reducer.selects() => Error::descriptor("the rows are too long for the device to search"),
            _ => Error::descriptor("the device has no kernel for a step of this operation"),
        };
        program.estimates.push(model.estimate(&group).ok_or_else(declined)?);
        program.groups.push(group);
        if is_formula {
            program.statements.push(unit.statements());
        }
    }
    (program.temporaries, program.arenas) = arena::place(&lives, model.shares_arena());
    Ok(program)
}
