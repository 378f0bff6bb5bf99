//! The gradient of a contraction for one operand, which is a contraction too.

use super::{Contraction, Factor, TensorDesc};
use crate::error::{Error, Result};
use crate::types::{Binary, Extents, Layout, Reducer, Unary};

impl Contraction {
    /// The row-major gradient of each of `operands`, which exist.
    pub fn gradient_factors(&self, operands: &[usize]) -> Result<Vec<Factor>> {
        if (self.join, self.reducer) != (Binary::Multiply, Reducer::Sum) {
            return Err(Error::descriptor("only a sum of products has gradients"));
        }
        let mut chosen = vec![false; self.inputs.len()];
        let factor = |&operand: &usize| {
            let input = &self.inputs[operand];
            if std::mem::replace(&mut chosen[operand], true) {
                return Err(Error::descriptor(format!("the gradient of operand {operand} is asked for twice")));
            }
            let dtype = input.desc.dtype();
            if !dtype.real().is_float() {
                return Err(Error::UnsupportedDType { dtype, reason: format!("operand {operand} has no gradient") });
            }
            let desc = TensorDesc::new(input.desc.shape(), dtype)?;
            Ok(Factor { desc, modes: input.modes.clone(), unary: Unary::Identity })
        };
        operands.iter().map(factor).collect()
    }

    /// The contraction that writes the diagonal of `gradient`, which is that of `operand`. `cotangent` takes the
    /// operand's place, and the other inputs are conjugated.
    pub fn gradient(&self, operand: usize, gradient: &Factor, cotangent: &Factor) -> Result<Contraction> {
        let mut spec = Contraction { groups: Vec::new(), ..self.clone() };
        spec.inputs.iter_mut().for_each(|input| input.desc = input.desc.clone().conj());
        spec.inputs[operand] = cotangent.clone();
        let (modes, strides) = gradient.walk();
        let shape: Extents = modes.iter().map(|&mode| self.extents[mode]).collect();
        // The gradient is constant along a mode that no other tensor has, as if the cotangent were broadcast along it.
        let (mut spread, mut layout) = (cotangent.modes.clone(), cotangent.desc.layout().clone());
        for &mode in modes.iter().filter(|mode| !spec.inputs.iter().any(|input| input.walk().0.contains(mode))) {
            spread.push(mode);
            layout.shape.push(self.extents[mode]);
            layout.strides.push(0);
        }
        spec.inputs[operand] = Factor { desc: cotangent.desc.with_layout(&layout)?, modes: spread, ..*cotangent };
        spec.output = Factor { desc: gradient.desc.with_layout(&Layout { shape, strides })?, modes, ..*gradient };
        Ok(spec)
    }
}
