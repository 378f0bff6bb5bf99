//! One-call contractions of block-sparse tensors, and of lists of dense ones.

use rustc_hash::FxHashMap;

use super::tensor::joined;
use super::{BlockDesc, BlockTensor};
use crate::api::{Device, Einsum, Operand, Tensor, contract_iter};
use crate::error::{Error, Result};
use crate::spec::BlockStructure;
use crate::types::DType;

/// Something that a block-sparse contraction reads: a [`BlockTensor`], or any dense [`Operand`].
pub trait BlockOperand: Parts {}

/// Seals [`BlockOperand`].
pub trait Parts {
    /// The values, and the structure of a block-sparse tensor.
    #[doc(hidden)]
    fn parts(&self) -> (&dyn Operand, Option<&BlockStructure>);
}

impl<T: Operand> BlockOperand for T {}

impl<T: Operand> Parts for T {
    fn parts(&self) -> (&dyn Operand, Option<&BlockStructure>) {
        (self, None)
    }
}

impl BlockOperand for BlockTensor {}

impl Parts for BlockTensor {
    fn parts(&self) -> (&dyn Operand, Option<&BlockStructure>) {
        (self.values(), Some(self.structure()))
    }
}

/// [`contract`](crate::contract) for block-sparse operands, among which dense ones may be. The result has every block that
/// they can make. The plan is cached by their structures.
///
/// ```
/// use einfold::{BlockTensor, Tensor, contract_blocks};
/// let x = BlockTensor::from_blocks(&[[1, 1]; 2], &[([0, 1], Tensor::from_vec(vec![2.0], &[1, 1])?)])?;
/// let y = contract_blocks("ij,j->i", &[&x, &Tensor::from_vec(vec![5.0, 7.0], &[2])?])?;
/// assert_eq!(y.to_dense()?.to_vec::<f64>()?, [14.0, 0.0]);
/// assert_eq!(contract_blocks("ij,jk->ik", &[&x, &x])?.structure().blocks().len(), 0);
/// # Ok::<(), einfold::Error>(())
/// ```
///
/// # Errors
/// Those of [`Einsum::parse`] and [`Einsum::contract_blocks`].
pub fn contract_blocks(expression: &str, operands: &[&dyn BlockOperand]) -> Result<BlockTensor> {
    Einsum::parse(expression)?.contract_blocks(operands)
}

impl Einsum {
    /// [`contract_blocks`] with these options.
    ///
    /// # Errors
    /// Those of [`Einsum::plan_blocks`] and [`BlockPlan::run`](crate::BlockPlan::run).
    pub fn contract_blocks(&self, operands: &[&dyn BlockOperand]) -> Result<BlockTensor> {
        let (values, structures): (Vec<_>, Vec<_>) = operands.iter().map(|operand| operand.parts()).unzip();
        let describe = |(values, structure): (&&dyn Operand, Option<&BlockStructure>)| {
            let desc = values.lend()?.desc().clone();
            structure.map_or_else(|| Ok(desc.clone().into()), |structure| BlockDesc::new(structure, desc.clone()))
        };
        let descs = values.iter().zip(structures).map(describe).collect::<Result<Vec<_>>>()?;
        let device = values.first().map_or(Ok(Device::host()), |first| first.lend().map(|loan| loan.device))?;
        let plan = self.plan_blocks(&descs, device)?;
        let Some(structure) = plan.structure() else { unreachable!("only a gradient has no structure") };
        BlockTensor::new(structure, plan.run(&values)?)
    }
}

/// The results of contractions of one expression on floats, which are views of one buffer.
fn together(expression: &str, lists: &[&[&Tensor]], dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
    let shapes: Vec<Vec<_>> = lists.iter().map(|list| list.iter().map(|operand| operand.shape()).collect()).collect();
    let plan = Einsum::parse(expression)?.plan_each(&shapes, dtype, device)?;
    let column = |operand: usize| joined(&lists.iter().map(|list| list[operand]).collect::<Vec<_>>());
    let operands = (0..lists[0].len()).map(column).collect::<Result<Vec<_>>>()?;
    let values = plan.run(&operands.iter().map(|operand| operand as &dyn Operand).collect::<Vec<_>>())?;
    let blocks =
        plan.structure().into_iter().flat_map(|own| own.blocks().map(|(at, range)| (own.block_shape(at), range)));
    blocks.map(|(shape, range)| values.slice(0, range)?.reshape(&shape[1..])).collect()
}

/// Runs unrelated contractions of dense tensors, and returns their results in order.
///
/// Those that differ only in their extents run together, as the blocks of one block-sparse contraction. Their operands are
/// first copied into one buffer, and their results share another. Any on integers, or that broadcast, run one by one.
///
/// ```
/// use einfold::{Tensor, contract_each};
/// let (x, y) = (Tensor::from_vec(vec![1.0, 2.0], &[2])?, Tensor::from_vec(vec![1.0, 2.0, 3.0], &[3])?);
/// let results = contract_each(&[("i,i", &[&x, &x]), ("i,i", &[&y, &y]), ("i->", &[&y])])?;
/// assert_eq!(results.iter().map(Tensor::item).collect::<Result<Vec<f64>, _>>()?, [5.0, 14.0, 6.0]);
/// # Ok::<(), einfold::Error>(())
/// ```
///
/// # Errors
/// Those of [`contract`](crate::contract).
pub fn contract_each(contractions: &[(&str, &[&Tensor])]) -> Result<Vec<Tensor>> {
    let mut groups = FxHashMap::<_, Vec<usize>>::default();
    for (at, &(expression, operands)) in contractions.iter().enumerate() {
        let forms: Vec<_> = operands.iter().map(|own| (own.shape().len(), own.dtype(), own.device().name())).collect();
        groups.entry((expression, forms)).or_default().push(at);
    }
    let mut results = vec![None; contractions.len()];
    for ((expression, forms), members) in groups {
        let dtype = DType::promote(forms.iter().map(|form| form.1));
        if members.len() > 1 && dtype.real().is_float() {
            let lists: Vec<_> = members.iter().map(|&at| contractions[at].1).collect();
            match together(expression, &lists, dtype, lists[0][0].device()) {
                Ok(own) => members.into_iter().zip(own).for_each(|(at, result)| results[at] = Some(result)),
                // Run alone, each of these is either valid or gets an error of its own.
                Err(
                    Error::Extent { .. }
                    | Error::DeviceMismatch { .. }
                    | Error::MemoryLimit { .. }
                    | Error::OutOfMemory { .. },
                ) => {}
                Err(error) => return Err(error),
            }
        }
    }
    let finish = |(result, &(expression, operands)): (Option<Tensor>, &(&str, &[&Tensor]))| {
        result.map_or_else(|| contract_iter(expression, operands), Ok)
    };
    results.into_iter().zip(contractions).map(finish).collect()
}
