//! The plan of a contraction of block-sparse tensors.

use std::fmt;
use std::sync::Arc;

use crate::api::binding::{Bindings, bind_output};
use crate::api::{Device, Einsum, Operand, OperationPlan, Output, Tensor};
use crate::backend::Binding;
use crate::error::{Error, Result};
use crate::order::path;
use crate::plan::block_sparse::{BlockSparsePlan, Request, network};
use crate::plan::{Cached, Options, check_dtypes};
use crate::spec::block_sparse::{BlockContraction, Storage};
use crate::spec::{BlockStructure, Description, Kind, OperandDesc, TensorDesc};
use crate::types::{DType, Semiring};

/// An operand of a [`BlockPlan`]: the values of a block-sparse tensor with its structure, or a dense tensor.
#[derive(Clone, Debug)]
pub struct BlockDesc {
    storage: Storage,
    desc: TensorDesc,
}

impl BlockDesc {
    /// A block-sparse tensor. `values` has one axis, with the elements of all its blocks.
    ///
    /// # Errors
    /// [`Error::Descriptor`] if `values` has another shape.
    pub fn new(structure: &BlockStructure, values: TensorDesc) -> Result<BlockDesc> {
        if values.shape() != [structure.elements()] {
            return Err(Error::descriptor(format!("the values are {values}, but there are {structure:?}")));
        }
        Ok(BlockDesc { storage: Storage::Blocks(structure.clone()), desc: values })
    }

    /// A dense tensor, of which only the blocks that `structure` has are used.
    ///
    /// # Errors
    /// [`Error::Descriptor`] if their shapes differ.
    pub fn within(structure: &BlockStructure, dense: TensorDesc) -> Result<BlockDesc> {
        if dense.shape() != structure.shape() {
            let shape = structure.shape();
            return Err(Error::descriptor(format!("the tensor is {dense}, but the sections add up to {shape:?}")));
        }
        Ok(BlockDesc { storage: Storage::Dense(structure.shape(), Some(structure.clone())), desc: dense })
    }
}

/// A dense tensor, which is cut into the sections that the other operands have.
impl From<TensorDesc> for BlockDesc {
    fn from(desc: TensorDesc) -> BlockDesc {
        BlockDesc { storage: Storage::Dense(desc.shape().to_vec(), None), desc }
    }
}

/// A contraction of block-sparse tensors, compiled for their structures. It runs on their values.
///
/// Plans are kept in the device's cache, so asking for the same one again costs microseconds.
///
/// ```
/// use einfold::{BlockDesc, BlockStructure, Device, Einsum, Tensor};
/// let structure = BlockStructure::new(&[[1, 2]; 2], [[0, 0], [1, 1]])?;
/// let values = Tensor::from_vec(vec![3.0, 0.0, 1.0, 1.0, 0.0], &[5])?;
/// let desc = BlockDesc::new(&structure, values.desc())?;
/// let plan = Einsum::parse("ij,jk->ik")?.plan_blocks(&[desc.clone(), desc], &Device::cpu())?;
/// assert_eq!((plan.structure(), plan.multiply_adds()), (Some(&structure), 9.0));
/// assert_eq!(plan.run(&[&values, &values])?.to_vec::<f64>()?, [9.0, 1.0, 0.0, 0.0, 1.0]);
/// # Ok::<(), einfold::Error>(())
/// ```
#[derive(Clone)]
pub struct BlockPlan {
    cached: Arc<Cached<Request, BlockSparsePlan>>,
    output: TensorDesc,
    device: Device,
}

/// The bytes of the copy that an argument needs before tables in `dtype` can use it; 0 if it needs none.
fn copied(desc: &TensorDesc, dtype: DType) -> usize {
    let is_ready = desc.dtype() == dtype && desc.is_row_major() && !desc.is_conjugated();
    if is_ready { 0 } else { desc.len().max(1).saturating_mul(dtype.size()) }
}

impl Einsum {
    /// Plans the contraction of block-sparse operands, among which dense ones may be. The result has every block that
    /// they can make. The memory limit, a path, parentheses and a search apply as they do to [`Einsum::plan`].
    ///
    /// # Errors
    /// [`Error::Sections`] if two operands cut a label differently, [`Error::UnsupportedDType`] unless the result is of
    /// floats or complex numbers, [`Error::Descriptor`] with a semiring, rescaling or constants, and those of
    /// [`Einsum::plan`].
    pub fn plan_blocks(&self, operands: &[BlockDesc], device: &Device) -> Result<BlockPlan> {
        let storages = operands.iter().map(|operand| operand.storage.clone()).collect();
        let spec = BlockContraction::new(&self.expression, storages, self.strict)?;
        self.plan_bound(spec, &operands.iter().map(|operand| operand.desc.clone()).collect::<Vec<_>>(), device)
    }

    /// Plans this expression on each of several lists of dense operands, which have these shapes and differ in their
    /// extents. Operand `i` of a run has the row-major elements of operand `i` of each list in turn. The result has a
    /// block for each list, with a further first axis of extent 1. [`contract_each`](crate::contract_each) uses it.
    ///
    /// # Errors
    /// As for [`Einsum::plan_blocks`]. An axis of extent 1 is not broadcast.
    pub fn plan_each(&self, lists: &[Vec<impl AsRef<[usize]>>], dtype: DType, device: &Device) -> Result<BlockPlan> {
        let lists: Vec<Vec<&[usize]>> = lists.iter().map(|list| list.iter().map(AsRef::as_ref).collect()).collect();
        let spec = BlockContraction::diagonal(&self.expression, &lists)?;
        let descs: Result<Vec<_>> =
            spec.inputs.iter().map(|own| TensorDesc::new(&own.storage.shape(), dtype)).collect();
        self.plan_bound(spec, &descs?, device)
    }

    fn plan_bound(&self, spec: BlockContraction, inputs: &[TensorDesc], device: &Device) -> Result<BlockPlan> {
        if self.semiring != Semiring::default() || self.options.rescale || !self.constants.is_empty() {
            return Err(Error::descriptor("a semiring, rescaling and constants need dense operands"));
        }
        if self.dtype.is_some() {
            return Err(Error::descriptor("a result's dtype can only be set for dense operands"));
        }
        BlockPlan::new(spec, inputs, &self.options, device)
    }
}

impl BlockPlan {
    fn new(spec: BlockContraction, inputs: &[TensorDesc], options: &Options, device: &Device) -> Result<BlockPlan> {
        let (backend, dtype) = (device.backend().as_ref(), DType::promote(inputs.iter().map(TensorDesc::dtype)));
        if !dtype.real().is_float() {
            return Err(Error::UnsupportedDType { dtype, reason: "blocks hold floats or complex numbers".into() });
        }
        check_dtypes(backend, inputs.iter().map(TensorDesc::dtype).chain([dtype]))?;
        let given = options.given.as_ref().map(|given| given.tree(&network(&spec, |own| own.iter().sum()), None));
        let request = Request {
            dtype: dtype.accumulator(),
            limit: options.limit(backend),
            reserved: inputs.iter().fold(0, |sum, desc| copied(desc, dtype.accumulator()).saturating_add(sum)),
            narrows: dtype != dtype.accumulator(),
            given: given.transpose()?.map(|tree| tree.pairs),
            search: options.search,
            spec,
        };
        BlockPlan::cached(&request, dtype, device)
    }

    fn cached(request: &Request, dtype: DType, device: &Device) -> Result<BlockPlan> {
        let cached = device.plans().get(request, || {
            let plan = BlockSparsePlan::new(request, device.backend().as_ref())?;
            let structures = request.spec.inputs.iter().filter_map(|input| input.storage.structure());
            let bytes = plan.footprint() + structures.map(BlockStructure::footprint).sum::<usize>();
            Ok((plan, bytes))
        })?;
        Ok(BlockPlan { output: TensorDesc::new(&cached.plan.result.shape(), dtype)?, cached, device: device.clone() })
    }

    /// Plans a copy between two forms of a tensor with the same sections: to or from a dense one, or to other blocks. What
    /// `from` lacks becomes zero, and what `to` lacks is dropped. The result is row-major, and has the dtype of `from`.
    ///
    /// # Errors
    /// [`Error::Descriptor`] unless both have a structure, [`Error::Sections`] if their sections differ, and those of
    /// [`Einsum::plan_blocks`].
    pub fn copy(from: &BlockDesc, to: &BlockDesc, device: &Device) -> Result<BlockPlan> {
        let spec = BlockContraction::copy(from.storage.clone(), to.storage.clone())?;
        BlockPlan::new(spec, std::slice::from_ref(&from.desc), &Options::default(), device)
    }

    /// The plan for the gradient of an operand. It takes the cotangent of the result in that operand's place, and the
    /// conjugates of the other operands. Its result is laid out as that operand is, so it has only that operand's blocks.
    ///
    /// ```
    /// # use einfold::{BlockDesc, BlockStructure, Device, Einsum, Tensor};
    /// let structure = BlockStructure::new(&[[1, 1]; 2], [[0, 0], [0, 1]])?;
    /// let (x, y) = (Tensor::from_vec(vec![1.0, 2.0], &[2])?, Tensor::from_vec(vec![3.0, 4.0], &[2])?);
    /// let descs = [BlockDesc::new(&structure, x.desc())?, y.desc().into()];
    /// let plan = Einsum::parse("ij,j->")?.plan_blocks(&descs, &Device::cpu())?;
    /// let cotangent = Tensor::from_vec(vec![10.0], &[1])?;
    /// assert_eq!(plan.gradient(0)?.run(&[&cotangent, &y.conj()])?.to_vec::<f64>()?, [30.0, 40.0]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Descriptor`] if there is no such operand, and those of [`Einsum::plan_blocks`].
    pub fn gradient(&self, operand: usize) -> Result<BlockPlan> {
        let (own, dtype) = (&self.cached.key, self.output.dtype());
        if operand >= own.spec.inputs.len() {
            return Err(Error::descriptor(format!("there is no operand {operand} among {}", own.spec.inputs.len())));
        }
        let spec = own.spec.transposed(operand, &self.cached.plan.result);
        // A cotangent is often broadcast, and conjugates are copied too.
        let needs_copy = |at: usize| at == operand || dtype.is_complex() || own.reserved > 0;
        let copies = spec.inputs.iter().enumerate().filter(|&(at, _)| needs_copy(at));
        let reserved =
            copies.map(|(_, input)| input.storage.shape().iter().product::<usize>().max(1) * own.dtype.size()).sum();
        let request = Request { spec, reserved, given: None, ..*own };
        // Without room for those copies, a plan still serves operands that need none.
        BlockPlan::cached(&request, dtype, &self.device).or_else(|error| match error {
            Error::MemoryLimit { .. } => BlockPlan::cached(&Request { reserved: 0, ..request }, dtype, &self.device),
            error => Err(error),
        })
    }

    /// The blocks of the result. `None` for the gradient of a dense operand.
    pub fn structure(&self) -> Option<&BlockStructure> {
        self.cached.plan.result.structure()
    }

    /// The tensor that a run makes: the values of the result's blocks, or else a dense tensor.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.output
    }

    /// Where the plan runs.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The order of the steps, in the form that [`Einsum::path`] takes.
    pub fn path(&self) -> Vec<Vec<usize>> {
        path::to_positions(&self.cached.plan.pairs)
    }

    /// The multiply-adds of a run.
    pub fn multiply_adds(&self) -> f64 {
        self.cached.plan.multiply_adds
    }

    /// The tables of problems that a run works through. A GPU launches a kernel for each.
    pub fn launches(&self) -> usize {
        self.cached.plan.launches
    }

    /// The bytes that a run needs beside its operands and its result.
    pub fn peak_memory(&self) -> usize {
        self.cached.plan.peak + self.cached.key.reserved
    }

    /// Runs on the values of each block-sparse operand, and on each dense one, into a new tensor.
    ///
    /// # Errors
    /// [`Error::InputCount`], [`Error::DeviceMismatch`], and [`Error::OperandMismatch`] for another shape or a wider dtype.
    /// [`Error::MemoryLimit`] if operands need copies that the plan left no room for. Also a failure of the device.
    pub fn run(&self, inputs: &[&dyn Operand]) -> Result<Tensor> {
        let mut output = Tensor::uninitialised(&self.output, &self.device)?;
        self.run_into(inputs, &mut output).map(|()| output)
    }

    /// As [`BlockPlan::run`], into a tensor that [`BlockPlan::output_desc`] describes.
    ///
    /// # Errors
    /// As for [`BlockPlan::run`], and [`Error::OutputMismatch`] and [`Error::OutputShared`].
    pub fn run_into(&self, inputs: &[&dyn Operand], output: &mut dyn Output) -> Result<()> {
        let (Request { spec, dtype, limit, .. }, plan) = (&self.cached.key, &self.cached.plan);
        if inputs.len() != spec.inputs.len() {
            return Err(Error::InputCount { expected: spec.inputs.len(), actual: inputs.len() });
        }
        let (loans, mut needed) = (inputs.iter().map(|input| input.lend()).collect::<Result<Vec<_>>>()?, plan.peak);
        for (operand, (loan, input)) in loans.iter().zip(&spec.inputs).enumerate() {
            self.device.check_reaches(loan.device)?;
            let (desc, shape, own) = (loan.desc(), input.storage.shape(), self.output.dtype());
            if desc.shape() != shape || DType::promote([desc.dtype(), own]) != own {
                return Err(Error::OperandMismatch {
                    operand,
                    expected: format!("{own}{shape:?}"),
                    actual: desc.to_string(),
                });
            }
            needed = needed.saturating_add(copied(desc, *dtype));
        }
        if needed > *limit {
            return Err(Error::MemoryLimit { limit: *limit, needed });
        }
        let mut bindings: Bindings<'_> = loans.iter().map(|loan| loan.binding).collect();
        let (sink, shared) = output.lend_mut()?;
        bind_output(&self.output, &self.device, &sink, shared, &mut bindings)?;
        if self.output.is_empty() {
            return Ok(());
        }
        let copy = |(&input, desc): (&&dyn Operand, &TensorDesc)| {
            (copied(desc, *dtype) > 0)
                .then(|| conversion(desc, *dtype, &self.device)?.run(&[input], &[1.into()]))
                .transpose()
        };
        let mut copies =
            inputs.iter().zip(loans.iter().map(|loan| loan.desc())).map(copy).collect::<Result<Vec<_>>>()?;
        let wide = TensorDesc::new(self.output.shape(), *dtype)?;
        copies.push((wide != self.output).then(|| Tensor::uninitialised(&wide, &self.device)).transpose()?);
        let bindings = bindings.into_iter().zip(&copies).map(|(own, copy)| {
            copy.as_ref().map_or(own, |copy| Binding { memory: copy.storage.buffer.memory(), offset: 0 })
        });
        // SAFETY: each argument was checked or made to have the planned shape, layout and dtype, and the output is exclusive.
        unsafe { plan.run(&bindings.collect::<Bindings<'_>>(), self.device.backend().as_ref()) }?;
        match copies.pop().flatten() {
            Some(wide) => {
                conversion(&wide.desc(), self.output.dtype(), &self.device)?.run_into(&[&wide], &[1.into()], output)
            }
            None => Ok(()),
        }
    }
}

impl fmt::Display for BlockPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cached.plan.fmt(f)
    }
}

impl fmt::Debug for BlockPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BlockPlan({} launches on {})", self.launches(), self.device)
    }
}

/// The cached plan that converts a tensor to a row-major one of `dtype`.
fn conversion(from: &TensorDesc, dtype: DType, device: &Device) -> Result<OperationPlan> {
    let modes: Vec<i64> = (0..from.shape().len() as i64).collect();
    let (input, output) =
        (OperandDesc::new(from.clone(), &modes)?, OperandDesc::new(TensorDesc::new(from.shape(), dtype)?, &modes)?);
    OperationPlan::cached(Description::new(Kind::Elementwise(Default::default()), &[input], None, &output), device)
}
