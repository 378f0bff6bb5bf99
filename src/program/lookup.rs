//! Gathers and scatters: axes of a tensor along which other tensors give the positions.

use smallvec::SmallVec;

use super::{Arg, Step};

/// An axis of one of a step's tensors that no loop runs along. At each point of the loops, an input of 32-bit or 64-bit
/// integers gives the position on it.
///
/// On an input that is a *gather*, and a position outside the axis reads 0. On the output it is a *scatter*: each term
/// is added at its position, or dropped if that is outside, and what no term reaches becomes 0. A step that scatters sums,
/// has no epilogue, and stores in its compute dtype. None of its positions, also those of its gathers, vary along a kept
/// axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lookup {
    /// The number of an input, or else of all the inputs for the output.
    pub tensor: usize,
    /// The number of the input that has the positions. It has no lookup itself, and the term need not use it.
    pub positions: usize,
    /// At least 1. Below 2³¹ if the positions have 32 bits, so that negative ones are outside as unsigned numbers too.
    pub extent: usize,
    pub stride: isize,
}

/// Whether a node or a step with so many inputs scatters.
pub(super) fn scatters(lookups: &[Lookup], inputs: usize) -> bool {
    lookups.iter().any(|lookup| lookup.tensor == inputs)
}

impl Step {
    pub fn scatters(&self) -> bool {
        scatters(&self.lookups, self.inputs.len())
    }

    /// The lookups of the tensor with this place in [`Step::accesses`].
    pub fn lookups_of(&self, tensor: usize) -> impl Iterator<Item = &Lookup> + Clone {
        self.lookups.iter().filter(move |lookup| lookup.tensor == tensor)
    }

    /// Whether the term reads this input. If not, the input only gives positions.
    pub fn term_reads(&self, input: usize) -> bool {
        self.term.uses(Arg::operand(input))
    }

    /// A step that stands for this one in a cost model. It has no lookups, and moves as much as if each position were
    /// the next after the one before. It addresses other elements, so it must never run.
    pub fn as_strided(&self) -> Step {
        let mut step = Step { lookups: Vec::new(), ..self.clone() };
        for lookup in &self.lookups {
            let positions = &self.inputs[lookup.positions].access.strides;
            let mut axes: SmallVec<[usize; 8]> = (0..positions.len()).filter(|&axis| positions[axis] != 0).collect();
            axes.sort_by_key(|&axis| positions[axis].unsigned_abs());
            let access = step.inputs.get_mut(lookup.tensor).map_or(&mut step.output, |input| &mut input.access);
            let mut stride = lookup.stride.saturating_abs();
            for axis in axes {
                access.strides[axis] = access.strides[axis].saturating_abs().max(stride.min(MOST_STRIDE));
                stride = stride.saturating_mul(self.extents[axis] as isize);
            }
        }
        for (_, input) in step.inputs.iter_mut().enumerate().filter(|(at, _)| !self.term_reads(*at)) {
            input.access.strides.fill(0);
            input.access.dtype = self.compute;
        }
        step
    }
}

/// To a cost model all large strides are alike, and its products of this one do not overflow.
const MOST_STRIDE: isize = 1 << (usize::BITS / 2 - 2);
