//! The tensor that keeps only some of its blocks.

use std::fmt;

use super::{BlockDesc, BlockPlan};
use crate::api::{Device, Einsum, Tensor, contract};
use crate::error::{Error, Result};
use crate::spec::{BlockStructure, TensorDesc};
use crate::types::{Binary, DType, Scalar};

/// A block-sparse tensor: a [`BlockStructure`], and the elements of its blocks in one buffer on any device. Blocks that
/// are absent are zero. Clones share the elements.
///
/// ```
/// use einfold::{BlockTensor, Tensor, contract_blocks};
/// let (one, four) = (Tensor::from_vec(vec![3.0], &[1, 1])?, Tensor::from_vec(vec![0.0, 1.0, 1.0, 0.0], &[2, 2])?);
/// let x = BlockTensor::from_blocks(&[[1, 2]; 2], &[([0, 0], one), ([1, 1], four)])?;
/// let square = contract_blocks("ij,jk->ik", &[&x, &x])?;
/// assert_eq!(square.to_dense()?.to_vec::<f64>()?, [9.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]);
/// assert_eq!(square.add(&x.scale(2.0)?)?.dot(&x)?.item::<f64>()?, 49.0);
/// # Ok::<(), einfold::Error>(())
/// ```
#[derive(Clone)]
pub struct BlockTensor {
    structure: BlockStructure,
    values: Tensor,
}

impl BlockTensor {
    /// The tensor whose blocks have `values`, in the order of [`BlockStructure::blocks`]. Nothing is copied.
    ///
    /// # Errors
    /// [`Error::Descriptor`] unless `values` has one axis with [`BlockStructure::elements`] elements, and
    /// [`Error::UnsupportedDType`] unless they are floats or complex numbers.
    pub fn new(structure: &BlockStructure, values: Tensor) -> Result<BlockTensor> {
        BlockDesc::new(structure, values.desc())?;
        if !values.dtype().real().is_float() {
            let reason = "blocks hold floats or complex numbers".into();
            return Err(Error::UnsupportedDType { dtype: values.dtype(), reason });
        }
        Ok(BlockTensor { structure: structure.clone(), values })
    }

    /// Copies blocks, each with its coordinates, into one buffer of their promoted dtype. With no block, the tensor is of
    /// f64 and on the CPU.
    ///
    /// # Errors
    /// [`Error::Descriptor`] if a block's shape is not that of its sections, and those of [`BlockStructure::new`],
    /// [`Tensor::concat`] and [`BlockTensor::new`].
    pub fn from_blocks(
        sections: &[impl AsRef<[usize]>],
        blocks: &[(impl AsRef<[usize]>, Tensor)],
    ) -> Result<BlockTensor> {
        let structure = BlockStructure::new(sections, blocks.iter().map(|(coordinates, _)| coordinates))?;
        let mut blocks: Vec<_> = blocks.iter().map(|(coordinates, block)| (coordinates.as_ref(), block)).collect();
        blocks.sort_unstable_by_key(|&(coordinates, _)| coordinates);
        for &(coordinates, block) in &blocks {
            let (own, shape) = (block.shape(), structure.block_shape(coordinates));
            if own != shape {
                return Err(Error::descriptor(format!(
                    "block {coordinates:?} has shape {own:?}, but its sections {shape:?}"
                )));
            }
        }
        let values = joined(&blocks.into_iter().map(|(_, block)| block).collect::<Vec<_>>());
        BlockTensor::new(&structure, values?)
    }

    /// The blocks of a dense tensor that `structure` has. Its other elements are dropped.
    ///
    /// # Errors
    /// [`Error::Descriptor`] if the shapes differ, and those of [`BlockPlan::copy`].
    pub fn from_dense(dense: &Tensor, structure: &BlockStructure) -> Result<BlockTensor> {
        let (from, to) = (BlockDesc::within(structure, dense.desc())?, packed(structure, dense.dtype())?);
        BlockTensor::new(structure, BlockPlan::copy(&from, &to, dense.device())?.run(&[dense])?)
    }

    /// The dense tensor, with zeros where blocks are absent.
    ///
    /// # Errors
    /// [`Error::SizeOverflow`], [`Error::OutOfMemory`], or a failure of the device.
    pub fn to_dense(&self) -> Result<Tensor> {
        let to = BlockDesc::within(&self.structure, TensorDesc::new(&self.structure.shape(), self.values.dtype())?)?;
        BlockPlan::copy(&self.desc()?, &to, self.values.device())?.run(&[&self.values])
    }

    /// The tensor with the blocks of `structure`. New ones are zero, and those that it lacks are dropped.
    ///
    /// # Errors
    /// Those of [`BlockPlan::copy`].
    pub fn with_structure(&self, structure: &BlockStructure) -> Result<BlockTensor> {
        if *structure == self.structure {
            return Ok(self.clone());
        }
        let plan = BlockPlan::copy(&self.desc()?, &packed(structure, self.values.dtype())?, self.values.device())?;
        BlockTensor::new(structure, plan.run(&[&self.values])?)
    }

    pub(super) fn desc(&self) -> Result<BlockDesc> {
        BlockDesc::new(&self.structure, self.values.desc())
    }

    /// The sections, and the blocks that are present.
    pub fn structure(&self) -> &BlockStructure {
        &self.structure
    }

    /// The elements of all blocks, on one axis. They tell the dtype and the device too.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// A view of the block with these coordinates, if it is present.
    pub fn block(&self, coordinates: &[usize]) -> Option<Tensor> {
        let range = self.structure.find(coordinates)?;
        self.values.slice(0, range).and_then(|own| own.reshape(&self.structure.block_shape(coordinates))).ok()
    }

    /// This tensor if it is on `device`; otherwise a copy there.
    ///
    /// # Errors
    /// Those of [`Tensor::to`].
    pub fn to(&self, device: &Device) -> Result<BlockTensor> {
        BlockTensor::new(&self.structure, self.values.to(device)?)
    }

    /// The complex conjugate, applied when the elements are read.
    #[must_use]
    pub fn conj(&self) -> BlockTensor {
        BlockTensor { structure: self.structure.clone(), values: self.values.conj() }
    }

    /// A copy with axis `axes[i]` as axis `i`.
    ///
    /// # Errors
    /// [`Error::Descriptor`] unless `axes` names each axis once, and those of [`Einsum::contract_blocks`].
    pub fn permute(&self, axes: &[usize]) -> Result<BlockTensor> {
        let rank = self.structure.sections().len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            return Err(Error::descriptor(format!("{axes:?} does not name each of {rank} axes once")));
        }
        let (input, output): (Vec<_>, Vec<_>) = (0..).zip(axes.iter().map(|&axis| axis as i64)).unzip();
        Einsum::from_labels(&[input], Some(&output))?.contract_blocks(&[self])
    }

    /// Each element times `factor`.
    ///
    /// # Errors
    /// Those of [`Tensor::scale`].
    pub fn scale(&self, factor: impl Into<Scalar>) -> Result<BlockTensor> {
        BlockTensor::new(&self.structure, self.values.scale(factor)?)
    }

    /// The sum, which has the blocks of both.
    ///
    /// # Errors
    /// [`Error::Rank`] or [`Error::Sections`] if the sections differ, and those of [`Tensor::zip`].
    pub fn add(&self, other: &BlockTensor) -> Result<BlockTensor> {
        let structure = self.structure.union(&other.structure)?;
        let (own, other) = (self.with_structure(&structure)?, other.with_structure(&structure)?);
        BlockTensor::new(&structure, own.values.zip(Binary::Add, &other.values)?)
    }

    /// The inner product, in which this tensor is conjugated, as a tensor with no axis.
    ///
    /// # Errors
    /// As for [`BlockTensor::add`].
    pub fn dot(&self, other: &BlockTensor) -> Result<Tensor> {
        self.structure.check_sections(&other.structure)?;
        contract("i,i", &[&self.values.conj(), &other.with_structure(&self.structure)?.values])
    }

    /// The square root of the sum of the squared magnitudes. Waits for the device.
    ///
    /// # Errors
    /// A failure of the device.
    pub fn norm(&self) -> Result<f64> {
        let dtype = self.values.dtype();
        let values = if dtype == dtype.accumulator() { self.values.clone() } else { self.values.cast(DType::F32)? };
        let square = contract("i,i", &[&values.conj(), &values])?.to(Device::host())?;
        Ok(square.map(crate::types::Unary::Abs)?.cast(DType::F64)?.item::<f64>()?.sqrt())
    }
}

/// The elements of some tensors on one axis, one tensor after another.
pub(super) fn joined(tensors: &[&Tensor]) -> Result<Tensor> {
    let flat = tensors
        .iter()
        .map(|tensor| tensor.contiguous()?.reshape(&[tensor.desc().len()]))
        .collect::<Result<Vec<_>>>()?;
    let (dtype, device) = flat.first().map_or((DType::F64, Device::host()), |first| (first.dtype(), first.device()));
    if !flat.iter().all(|part| part.device().is_cpu() && part.dtype() == dtype) {
        return Tensor::concat(&flat, 0);
    }
    // On the host, planning a copy for each length would cost more than the copies.
    let desc = TensorDesc::new(&[flat.iter().fold(0, |sum, part| part.shape()[0].saturating_add(sum))], dtype)?;
    Tensor::filled(desc, device, |mut rest| {
        flat.iter().filter(|part| part.shape()[0] > 0).try_for_each(|part| {
            let own;
            (own, rest) = std::mem::take(&mut rest).split_at_mut(part.shape()[0] * dtype.size());
            part.download_into(part.offset() * dtype.size(), own)
        })
    })
}

fn packed(structure: &BlockStructure, dtype: DType) -> Result<BlockDesc> {
    BlockDesc::new(structure, TensorDesc::new(&[structure.elements()], dtype)?)
}

impl fmt::Debug for BlockTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BlockTensor({:?}, {} on {})", self.structure, self.values.dtype(), self.values.device())
    }
}
