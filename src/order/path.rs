//! Orders as users write them. A path in SSA form numbers every tensor once; one in opt_einsum's form names positions
//! in a list, from which each step removes its operands and to whose end it adds the result.

use super::Pairs;
use crate::error::{Error, Result};

fn bad(reason: String) -> Error {
    Error::Path { reason }
}

/// Checks a path in SSA form. A step of one operand only renames it, and one of three or more goes left to right.
pub(crate) fn from_ssa(inputs: usize, path: &[Vec<usize>]) -> Result<Pairs> {
    let mut ids: Vec<Option<usize>> = (0..inputs).map(Some).collect();
    let mut pairs = Vec::with_capacity(inputs);
    for (number, step) in path.iter().enumerate() {
        let mut made = None;
        for &operand in step {
            let slot = ids.get_mut(operand);
            let slot =
                slot.ok_or_else(|| bad(format!("step {number} takes tensor {operand}, which is not yet made")))?;
            let id =
                slot.take().ok_or_else(|| bad(format!("step {number} takes tensor {operand}, which is used up")))?;
            made = Some(made.map_or(id, |left| {
                pairs.push([left, id]);
                inputs + pairs.len() - 1
            }));
        }
        ids.push(Some(made.ok_or_else(|| bad(format!("step {number} is empty")))?));
    }
    match ids.iter().flatten().count() {
        1 => Ok(pairs),
        left => Err(bad(format!("it stops with {left} tensors left"))),
    }
}

/// Checks a path in opt_einsum's form.
pub(crate) fn from_positions(inputs: usize, path: &[Vec<usize>]) -> Result<Pairs> {
    let mut list: Vec<usize> = (0..inputs).collect();
    let mut ssa = Vec::with_capacity(path.len());
    for (number, step) in path.iter().enumerate() {
        let mut positions = step.clone();
        positions.sort_unstable();
        if let Some(position) = positions.last().filter(|&&position| position >= list.len()) {
            return Err(bad(format!("step {number} takes position {position}, but {} tensors are left", list.len())));
        }
        if let Some(twice) = positions.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(bad(format!("step {number} takes position {} twice", twice[0])));
        }
        ssa.push(step.iter().map(|&position| list[position]).collect());
        for &position in positions.iter().rev() {
            list.remove(position);
        }
        list.push(inputs + number);
    }
    from_ssa(inputs, &ssa)
}

/// A valid order in opt_einsum's form.
pub(crate) fn to_positions(pairs: &[[usize; 2]]) -> Vec<Vec<usize>> {
    if pairs.is_empty() {
        return vec![vec![0]];
    }
    let inputs = pairs.len() + 1;
    let mut list: Vec<usize> = (0..inputs).collect();
    let step = |(number, pair): (usize, &[usize; 2])| {
        let mut positions = pair.map(|id| list.partition_point(|&other| other < id));
        positions.sort_unstable();
        list.remove(positions[1]);
        list.remove(positions[0]);
        list.push(inputs + number);
        positions.to_vec()
    };
    pairs.iter().enumerate().map(step).collect()
}
