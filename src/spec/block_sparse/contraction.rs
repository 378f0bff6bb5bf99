//! An expression bound to block-sparse and dense operands: every mode gets its sections.

use std::ops::Range;

use super::structure::{BlockStructure, disagreement};
use crate::error::{Error, Result};
use crate::spec::{Contraction, TensorDesc};
use crate::syntax::Expression;
use crate::types::{DType, Modes};

/// How a tensor's blocks lie in its buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Storage {
    /// One after another.
    Blocks(BlockStructure),
    /// In their places in a row-major tensor of this shape. Without a structure, all are present.
    Dense(Vec<usize>, Option<BlockStructure>),
}

impl Storage {
    pub fn structure(&self) -> Option<&BlockStructure> {
        match self {
            Storage::Blocks(structure) => Some(structure),
            Storage::Dense(_, structure) => structure.as_ref(),
        }
    }

    /// The shape of the buffer.
    pub fn shape(&self) -> Vec<usize> {
        match self {
            Storage::Blocks(structure) => vec![structure.elements()],
            Storage::Dense(shape, _) => shape.clone(),
        }
    }

    fn rank(&self) -> usize {
        match self {
            Storage::Blocks(structure) => structure.sections().len(),
            Storage::Dense(shape, _) => shape.len(),
        }
    }
}

/// One tensor of a contraction.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockFactor {
    /// One for each axis.
    pub modes: Modes,
    pub storage: Storage,
}

/// A sum of products. Each tensor's structure or shape agrees with the sections of its modes.
///
/// A result whose storage is given may repeat a mode, or have one that no input has. So the form is closed under
/// exchanging the result with an input, which gives a gradient.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockContraction {
    /// By mode.
    pub sections: Vec<Vec<usize>>,
    pub inputs: Vec<BlockFactor>,
    pub output: Modes,
    /// `None` if the result has the blocks that the inputs make.
    pub result: Option<Storage>,
    /// The runs of inputs in parentheses, inner ones first.
    pub groups: Vec<Range<usize>>,
}

/// The modes of an expression on operands of these ranks.
fn modes(expression: &Expression, ranks: impl Iterator<Item = usize>) -> Result<Contraction> {
    let descs: Result<Vec<_>> = ranks.map(|rank| TensorDesc::new(&vec![1; rank], DType::Bool)).collect();
    Contraction::new(expression, &descs?, true)
}

impl BlockContraction {
    /// A dense operand is cut as the others are. `strict` refuses to broadcast its axes of extent 1.
    pub fn new(expression: &Expression, operands: Vec<Storage>, strict: bool) -> Result<BlockContraction> {
        let bound = modes(expression, operands.iter().map(Storage::rank))?;
        let factors = bound.inputs.into_iter().zip(operands);
        let mut inputs: Vec<_> =
            factors.map(|(factor, storage)| BlockFactor { modes: factor.modes, storage }).collect();
        // The sections of each mode, and the operand that gave them.
        let mut known: Vec<Option<(Vec<usize>, usize)>> = vec![None; bound.labels.len()];
        for (operand, input) in inputs.iter().enumerate() {
            for (&mode, own) in input.modes.iter().zip(input.storage.structure().map_or(&[][..], |own| own.sections()))
            {
                let (sections, first) = known[mode].get_or_insert_with(|| (own.clone(), operand));
                if sections != own {
                    return Err(disagreement(bound.labels[mode], [*first, operand], [sections, own]));
                }
            }
        }
        // Axes of extent 1 come last, when it is known whether they are broadcast.
        for units in [false, true] {
            for (operand, BlockFactor { modes, storage }) in inputs.iter_mut().enumerate() {
                let Storage::Dense(shape, None) = storage else { continue };
                let named = modes.clone();
                for (axis, &extent) in shape.iter().enumerate().filter(|(_, extent)| (**extent == 1) == units) {
                    let (mode, label) = (named[axis], bound.labels[named[axis]]);
                    if let Some(other) = (0..axis).find(|&other| named[other] == mode && shape[other] != extent) {
                        return Err(Error::Extent { label, operands: [operand; 2], extents: [shape[other], extent] });
                    }
                    let (sections, first) = known[mode].get_or_insert_with(|| (vec![extent], operand));
                    let extents = [sections.iter().sum(), extent];
                    if extents[0] != extent {
                        if strict || !units {
                            return Err(Error::Extent { label, operands: [*first, operand], extents });
                        }
                        // A broadcast axis is a mode of its own, whose sum has one term.
                        modes[axis] = known.len();
                        known.push(Some((vec![1], operand)));
                    }
                }
            }
        }
        let sections = known.into_iter().flatten().map(|(sections, _)| sections).collect();
        Ok(BlockContraction { sections, inputs, output: bound.output.modes, result: None, groups: bound.groups })
    }

    /// One expression on several lists of dense operands, as one contraction of block-diagonal tensors. Each mode has a
    /// section for each list, and every tensor has a further first axis that numbers the lists.
    pub fn diagonal(expression: &Expression, lists: &[Vec<&[usize]>]) -> Result<BlockContraction> {
        let first = lists.first().ok_or_else(|| Error::descriptor("there is no list of operands"))?;
        let bound = modes(expression, first.iter().map(|shape| shape.len()))?;
        let (mut sections, number) = (vec![Vec::new(); bound.labels.len()], bound.labels.len());
        let mut givers = vec![0; number];
        for (list, shapes) in lists.iter().enumerate() {
            if shapes.len() != first.len() {
                return Err(Error::InputCount { expected: first.len(), actual: shapes.len() });
            }
            for (operand, (factor, shape)) in bound.inputs.iter().zip(shapes).enumerate() {
                if shape.len() != factor.modes.len() {
                    return Err(Error::Rank { operand, rank: shape.len(), labels: factor.modes.len() });
                }
                for (&mode, &extent) in factor.modes.iter().zip(*shape) {
                    if sections[mode].len() == list {
                        sections[mode].push(extent);
                        givers[mode] = operand;
                    }
                    let (operands, extents) = ([givers[mode], operand], [sections[mode][list], extent]);
                    if extents[0] != extent {
                        return Err(Error::Extent { label: bound.labels[mode], operands, extents });
                    }
                }
            }
        }
        sections.push(vec![1; lists.len()]);
        let factor = |modes: &Modes| -> Result<BlockFactor> {
            let modes: Modes = [number].into_iter().chain(modes.iter().copied()).collect();
            let own: Vec<_> = modes.iter().map(|&mode| &sections[mode]).collect();
            let blocks = (0..lists.len()).map(|list| Modes::from_elem(list, modes.len()));
            Ok(BlockFactor { storage: Storage::Blocks(BlockStructure::new(&own, blocks)?), modes })
        };
        let inputs = bound.inputs.iter().map(|input| factor(&input.modes)).collect::<Result<_>>()?;
        let BlockFactor { modes: output, storage } = factor(&bound.output.modes)?;
        Ok(BlockContraction { sections, inputs, output, result: Some(storage), groups: bound.groups })
    }

    /// The copy of a tensor into other storage with the same sections.
    pub fn copy(from: Storage, to: Storage) -> Result<BlockContraction> {
        let (Some(own), Some(other)) = (from.structure(), to.structure()) else {
            return Err(Error::descriptor("both sides of a copy need a structure"));
        };
        own.check_sections(other)?;
        let (sections, output): (_, Modes) = (own.sections().to_vec(), (0..own.sections().len()).collect());
        let inputs = vec![BlockFactor { modes: output.clone(), storage: from }];
        Ok(BlockContraction { sections, inputs, output, result: Some(to), groups: Vec::new() })
    }

    /// The contraction whose result is shaped as input `operand`, and which has a tensor like `result` in its place.
    pub fn transposed(&self, operand: usize, result: &Storage) -> BlockContraction {
        let mut inputs = self.inputs.clone();
        let cotangent = BlockFactor { modes: self.output.clone(), storage: result.clone() };
        let BlockFactor { modes: output, storage } = std::mem::replace(&mut inputs[operand], cotangent);
        BlockContraction { sections: self.sections.clone(), inputs, output, result: Some(storage), groups: Vec::new() }
    }
}
