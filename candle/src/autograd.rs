//! A contraction of any number of operands as nodes of candle's graph, whose custom operations take at most three.
//!
//! The operands that want gradients are joined by a chain of binary *links*: `((a, b), c), d`. The last link's value is
//! the result, and the others' are placeholders of one element. Going backwards, the last link makes all the gradients
//! in one run, since they share intermediates, and each link hands over those of its own operands.
//!
//! A gradient is such a node too. Think of the operands and the result's cotangent as the *slots* of one product whose
//! labels are all summed. The result is that product with the last slot left open, and each gradient has its operand's open.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cpu_backend::CpuDevice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaStorage, CustomOp2, DType, Layout, Result, Shape, Storage, Tensor, bail};
use einfold::TensorDesc;

use crate::dtype::to_einfold;
use crate::error::wrapped;
use crate::plans::{Planned, lock};
use crate::storage;

/// One call, as its links share it.
struct Call {
    planned: Arc<Planned>,
    /// The tensors in all slots but the open one.
    filled: Vec<Tensor>,
    open: usize,
    /// The slots that want gradients, in rising order.
    tracked: Vec<usize>,
    /// The gradients that their links have yet to hand over. Several threads may walk one graph backwards at once.
    waiting: Mutex<HashMap<ThreadId, Vec<Tensor>>>,
}

impl Call {
    fn gradients(&self, cotangent: &Tensor) -> Result<Vec<Tensor>> {
        let mut slots: Vec<&Tensor> = self.filled.iter().collect();
        slots.insert(self.open, cotangent);
        let (count, operands) = (self.filled.len(), &slots[..self.filled.len()]);
        let planned = if self.open == count { Arc::clone(&self.planned) } else { self.planned.for_others(operands)? };
        let wanted = self.tracked.strip_suffix(&[count]).unwrap_or(&self.tracked);
        let mut gradients = Vec::new();
        if !wanted.is_empty() {
            let like = |&at: &usize| TensorDesc::new(slots[at].dims(), to_einfold(slots[at].dtype())?).map_err(wrapped);
            let (plan, descs) = (planned.gradient(wanted)?, wanted.iter().map(like).collect::<Result<Vec<_>>>()?);
            let storages = storage::run(planned.plan.device(), &slots, &descs, &|inputs, outputs| {
                plan.run_into(&inputs[..count], inputs[count], outputs)
            })?;
            for ((&open, storage), desc) in wanted.iter().zip(storages).zip(&descs) {
                let others = [&slots[..open], &slots[open + 1..]].concat();
                gradients.push(record(Arc::clone(&planned), &others, open, storage, desc)?);
            }
        }
        if wanted.len() < self.tracked.len() {
            gradients.push(apply(planned, operands)?);
        }
        Ok(gradients)
    }
}

/// Joins the tracked slot number `rank` to those before it.
struct Link {
    call: Arc<Call>,
    rank: usize,
    /// The result, until candle has asked the last link for it.
    result: Mutex<Option<(Storage, Shape)>>,
}

impl CustomOp2 for Link {
    fn name(&self) -> &'static str {
        "einsum"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        match lock(&self.result).take() {
            Some((Storage::Cpu(storage), shape)) => Ok((storage, shape)),
            _ => Ok((CpuDevice.zeros_impl(&Shape::from(()), DType::F32)?, Shape::from(()))),
        }
    }

    fn cuda_fwd(&self, first: &CudaStorage, _: &Layout, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        match lock(&self.result).take() {
            Some((Storage::Cuda(storage), shape)) => Ok((storage, shape)),
            _ => Ok((first.device().zeros_impl(&Shape::from(()), DType::F32)?, Shape::from(()))),
        }
    }

    fn bwd(
        &self,
        before: &Tensor,
        _: &Tensor,
        _: &Tensor,
        cotangent: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let (Call { tracked, waiting, .. }, thread) = (&*self.call, thread::current().id());
        let is_last = self.rank + 1 == tracked.len();
        let gradients = if is_last { Some(self.call.gradients(cotangent)?) } else { lock(waiting).remove(&thread) };
        let Some(mut gradients) = gradients else { bail!("a link of einsum was reached before its result") };
        let own = gradients.pop();
        if self.rank <= 1 {
            // `before` is the first tracked operand. If that is the only one it stands twice, and has one gradient.
            return Ok((gradients.pop(), own));
        }
        lock(waiting).insert(thread, gradients);
        // candle expects a gradient for every node that it walks, so the placeholder stands for its own.
        Ok((Some(before.detach()), own))
    }
}

/// `value` as the product of `filled` with the slot `open`, which candle tracks if it tracks any of those.
fn record(planned: Arc<Planned>, filled: &[&Tensor], open: usize, value: Storage, desc: &TensorDesc) -> Result<Tensor> {
    let wants_gradient = |(_, tensor): &(usize, &Tensor)| tensor.track_op() && tensor.dtype().is_float();
    let slots = (0..).filter(|&slot| slot != open).zip(filled.iter().copied());
    let (tracked, tensors): (Vec<usize>, Vec<&Tensor>) = slots.filter(wants_gradient).unzip();
    let Some(&first) = tensors.first() else {
        return Ok(Tensor::from_storage(value, desc.shape(), BackpropOp::none(), false));
    };
    let (last, mut result) = (tracked.len() - 1, Some((value, Shape::from(desc.shape()))));
    let filled = filled.iter().copied().cloned().collect();
    let call = Arc::new(Call { planned, filled, open, tracked, waiting: Mutex::default() });
    (last.min(1)..=last).try_fold(first.clone(), |before, rank| {
        let link = Link { call: Arc::clone(&call), rank, result: Mutex::new(result.take_if(|_| rank == last)) };
        before.apply_op2(tensors[rank], link)
    })
}

/// Runs the plan, which was made for `operands`, and records the call if any of them wants a gradient.
pub(crate) fn apply(planned: Arc<Planned>, operands: &[&Tensor]) -> Result<Tensor> {
    let (plan, desc) = (&planned.plan, planned.plan.output_desc());
    let work: storage::Work<'_> = &|inputs, outputs| plan.run_into(inputs, outputs[0]);
    let result = storage::run(plan.device(), operands, std::slice::from_ref(&desc), work)?.remove(0);
    record(planned, operands, operands.len(), result, &desc)
}
