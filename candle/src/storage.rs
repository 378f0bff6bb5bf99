//! Lends the storage of candle's tensors to einfold, and has it write new storage that candle owns.

use std::collections::BTreeMap;

use candle_core::{Device, Error, Result, Storage, Tensor, bail};
use einfold::{Operand, Output, TensorDesc, View, ViewMut};

use crate::error::wrapped;
use crate::{cpu, dtype};

/// What einfold does with the operands and the outputs. It must write every element of the outputs, or fail.
pub(crate) type Work<'a> = &'a dyn Fn(&[&dyn Operand], &mut [&mut dyn Output]) -> einfold::Result<()>;

/// An operand whose storage is locked for reading.
pub(crate) struct Lent<'a> {
    pub storage: &'a Storage,
    pub desc: TensorDesc,
    start: usize,
}

impl Lent<'_> {
    /// The bytes before the operand's first element, if all its elements lie in a buffer of `capacity`.
    /// `Tensor::from_storage` does not check that.
    pub fn offset_in(&self, capacity: usize) -> Result<usize> {
        let axes = self.desc.shape().iter().zip(self.desc.strides());
        let reach = axes.map(|(&extent, &stride)| extent.saturating_sub(1).saturating_mul(stride.unsigned_abs()));
        if self.desc.is_empty() {
            Ok(0)
        } else if reach.fold(self.start, usize::saturating_add) < capacity {
            Ok(self.start * self.desc.dtype().size())
        } else {
            bail!("an operand of einsum is {} from element {}, but its storage holds {capacity}", self.desc, self.start)
        }
    }
}

pub(crate) fn desc(tensor: &Tensor) -> Result<TensorDesc> {
    let strides: Vec<isize> =
        tensor.stride().iter().map(|&stride| isize::try_from(stride).unwrap_or(isize::MAX)).collect();
    TensorDesc::strided(tensor.dims(), &strides, dtype::to_einfold(tensor.dtype())?).map_err(wrapped)
}

/// The device of einfold's that works on the memory of all of `operands`.
pub(crate) fn device(operands: &[&Tensor]) -> Result<einfold::Device> {
    let Some(first) = operands.first().map(|operand| operand.device()) else { return Ok(einfold::Device::cpu()) };
    if let Some(other) = operands.iter().map(|operand| operand.device()).find(|other| !other.same_device(first)) {
        return Err(Error::DeviceMismatchBinaryOp { lhs: first.location(), rhs: other.location(), op: "einsum" }.bt());
    }
    match first {
        Device::Cpu => Ok(einfold::Device::cpu()),
        #[cfg(feature = "cuda")]
        Device::Cuda(card) => crate::cuda::device(card),
        #[cfg(not(feature = "cuda"))]
        Device::Cuda(_) => bail!("einsum on CUDA needs the feature `cuda` of einfold-candle"),
        _ => bail!("einsum runs on the CPU and on CUDA, not on {:?}", first.location()),
    }
}

/// Does `work` on `device`, which [`device`] gave for `operands`. Gives new storage for each of `outputs`, which are
/// row-major.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables, reason = "there is only one CPU"))]
pub(crate) fn run(
    device: &einfold::Device,
    operands: &[&Tensor],
    outputs: &[TensorDesc],
    work: Work<'_>,
) -> Result<Vec<Storage>> {
    // A lock may wait behind a writer that waits for another of these. So each storage is locked once, and in the order of
    // their addresses, as in every other thread.
    let key = |tensor: &&Tensor| std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr();
    let keys: Vec<usize> = operands.iter().map(key).collect();
    let owners: BTreeMap<_, _> = keys.iter().zip(operands).collect();
    let locks: BTreeMap<_, _> = owners.into_iter().map(|(key, tensor)| (key, tensor.storage_and_layout().0)).collect();
    let lend = |(key, tensor): (&usize, &&Tensor)| {
        Ok(Lent { storage: &locks[key], desc: desc(tensor)?, start: tensor.layout().start_offset() })
    };
    let lent = keys.iter().zip(operands).map(lend).collect::<Result<Vec<_>>>()?;
    match operands.first().map(|operand| operand.device()) {
        #[cfg(feature = "cuda")]
        Some(Device::Cuda(card)) => crate::cuda::run(card, device, &lent, outputs, work),
        _ => cpu::run(&lent, outputs, work),
    }
}

/// Does `work` on these views.
pub(crate) fn call(inputs: &[View<'_>], outputs: &mut [ViewMut<'_>], work: Work<'_>) -> Result<()> {
    let inputs: Vec<&dyn Operand> = inputs.iter().map(|view| view as _).collect();
    work(&inputs, &mut outputs.iter_mut().map(|view| view as _).collect::<Vec<_>>()).map_err(wrapped)
}
