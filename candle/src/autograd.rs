//! A contraction of any number of operands as nodes of candle's graph, whose custom operations take at most three.
//!
//! The operands that want gradients are joined by a chain of binary *links*: `((a, b), c), d`. The last link's value is
//! the result, and the others' are placeholders of one element. Going backwards, the last link makes all the gradients
//! in one run, since they share intermediates, and each link hands over those of its own operands.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cpu_backend::CpuDevice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaStorage, CustomOp2, DType, Layout, Result, Shape, Storage, Tensor, bail};
use einfold::TensorDesc;

use crate::dtype::to_einfold;
use crate::plans::{Planned, lock};
use crate::storage::{self, wrapped};

/// One call, as its links share it.
struct Call {
    planned: Arc<Planned>,
    operands: Vec<Tensor>,
    /// The operands that want gradients.
    tracked: Vec<usize>,
    /// The gradients that their links have yet to hand over. Several threads may walk one graph backwards at once.
    waiting: Mutex<HashMap<ThreadId, Vec<Tensor>>>,
}

impl Call {
    fn gradients(&self, cotangent: &Tensor) -> Result<Vec<Tensor>> {
        let (plan, device) = (self.planned.gradient(&self.tracked)?, self.planned.plan.device());
        let like = |&at: &usize| {
            let operand = &self.operands[at];
            TensorDesc::new(operand.dims(), to_einfold(operand.dtype())?).map_err(wrapped)
        };
        let descs = self.tracked.iter().map(like).collect::<Result<Vec<_>>>()?;
        let (inputs, count): (Vec<&Tensor>, _) =
            (self.operands.iter().chain([cotangent]).collect(), self.operands.len());
        let storages = storage::run(device, &inputs, &descs, &|inputs, outputs| {
            plan.run_into(&inputs[..count], inputs[count], outputs)
        })?;
        Ok(storages.into_iter().zip(&descs).map(|(storage, desc)| untracked(storage, desc)).collect())
    }
}

/// Joins the tracked operand number `rank` to those before it.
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

fn untracked(storage: Storage, desc: &TensorDesc) -> Tensor {
    Tensor::from_storage(storage, desc.shape(), BackpropOp::none(), false)
}

/// Runs the plan, which was made for `operands`, and records the call if any of them wants a gradient.
pub(crate) fn apply(planned: Arc<Planned>, operands: &[&Tensor]) -> Result<Tensor> {
    let (plan, desc) = (&planned.plan, planned.plan.output_desc());
    let work: storage::Work<'_> = &|inputs, outputs| plan.run_into(inputs, outputs[0]);
    let result = storage::run(plan.device(), operands, std::slice::from_ref(&desc), work)?.remove(0);
    let wants_gradient = |&at: &usize| operands[at].track_op() && operands[at].dtype().is_float();
    let tracked: Vec<usize> = (0..operands.len()).filter(wants_gradient).collect();
    let Some(&first) = tracked.first() else { return Ok(untracked(result, &desc)) };
    let (last, mut result) = (tracked.len() - 1, Some((result, Shape::from(desc.shape()))));
    let kept = operands.iter().map(|operand| operand.detach()).collect();
    let call = Arc::new(Call { planned, operands: kept, tracked, waiting: Mutex::default() });
    (last.min(1)..=last).try_fold(operands[first].clone(), |before, rank| {
        let link = Link { call: Arc::clone(&call), rank, result: Mutex::new(result.take_if(|_| rank == last)) };
        before.apply_op2(operands[call.tracked[rank]], link)
    })
}
