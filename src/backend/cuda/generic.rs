//! From a quote to generic kernels, which give the same bits as its routes and need no compilation for the shape.

use super::gemm::Gemm;
use super::operation::{Argument, Code, KernelLaunch, Operation};
use super::quote::{Engine, Quote};
use super::route::Model;
use super::tile::bf16x3::{Bf16x3, Gate};
use super::tile::{self, Math};
use super::{pack, realign};
use crate::backend::gpu::generic::{Call, Calls};
use crate::backend::gpu::{Schedule, parts};
use crate::program::{Group, Input, Step};

/// The operations that run one group.
pub(crate) struct Generic {
    pub operations: Vec<Operation>,
    /// It may be more than the quote's: the locals of a fused group lie there, and so do sums that await their epilogue.
    pub workspace: usize,
    pub seconds: f64,
}

fn launch(call: Call) -> KernelLaunch {
    let template = call.signature.template();
    let pointers = template.buffers.iter().map(|&buffer| Argument::Pointer(call.place(buffer)));
    let arguments = pointers.chain(template.parameters.iter().copied().map(Argument::Value)).collect();
    let is_wide = template.kernel.index.size() == 8;
    KernelLaunch::new(Code::Generic(Box::new(call.signature)), call.blocks, arguments).with_table(&call.table, is_wide)
}

/// Collects a group's operations.
struct Recorder<'a> {
    model: &'a Model,
    calls: Calls,
    operations: Vec<Operation>,
    seconds: f64,
}

impl Recorder<'_> {
    /// Appends `operation`, after the calls that have been made so far.
    fn push(&mut self, operation: Option<Operation>, seconds: f64) {
        self.seconds += seconds + self.calls.calls.iter().map(|call| call.seconds).sum::<f64>();
        self.operations.extend(self.calls.calls.drain(..).map(|call| Operation::Kernel(launch(call))).chain(operation));
    }

    fn copy(&mut self, step: &Step) -> Option<()> {
        self.calls.step(step, &Schedule::sequential(step), &self.model.limits)
    }

    /// `input` widened and with its prologue applied, in the workspace. 16-bit tensor cores only get prologues that round nothing.
    fn applied(&mut self, step: &Step, input: &Input, math: Math) -> Option<Input> {
        let mut copy = Step { kept: step.extents.len(), ..step.clone() };
        copy.extents.iter_mut().zip(&input.access.strides).filter(|axis| *axis.1 == 0).for_each(|axis| *axis.0 = 1);
        let mut output = parts::one(&copy, self.calls.new_region(0)).output;
        output.dtype = tile::bytes::half_dtype(step).filter(|_| math == Math::Half).unwrap_or(step.compute);
        output.strides.iter_mut().zip(&copy.extents).filter(|axis| *axis.1 == 1).for_each(|axis| *axis.0 = 0);
        *self.calls.regions.last_mut()? = copy.outputs().checked_mul(output.dtype.size())?;
        let copy =
            Step { compute: step.compute, ..Step::new(copy.extents, copy.kept, [input.clone()], output.clone()) };
        self.copy(&copy.canonical(0)).map(|()| Input::plain(output))
    }

    fn tensor(&mut self, product: &Step, math: Math, schedule: &Schedule) -> Option<()> {
        let (hardware, count, mut bare) = (&self.model.hardware, schedule.parts(), product.clone());
        let is_copied = |input: &Input| !input.is_plain() || input.access.dtype.is_byte();
        for (at, input) in product.inputs.iter().enumerate().filter(|(_, input)| is_copied(input)) {
            bare.inputs[at] = self.applied(product, input, math)?;
        }
        let mut gates = vec![(math, None)];
        if math == Math::Bf16x3 {
            // The conversion is run for its flags alone.
            let planes = Bf16x3::new(product, self.calls.end(), hardware)?;
            self.calls.new_region(planes.end - self.calls.end());
            planes
                .launches
                .into_iter()
                .for_each(|launch| self.push(Some(Operation::Kernel(launch)), planes.seconds / 2.0));
            gates = [(math, false), (Math::Double, true)]
                .map(|(math, fallback)| (math, Some(Gate { flags: planes.flags, fallback })))
                .into();
        }
        let mut finish = None;
        if count > 1 || !product.epilogue.is_identity() {
            let place = self.calls.new_region(product.outputs().checked_mul(count * product.compute.size())?);
            bare = parts::one(&bare, place);
            finish = Some(parts::merge(product, place, count, product.outputs()).canonical(0));
        }
        for (math, gate) in gates {
            let (launch, seconds) = tile::generic::launch(&bare, (math, schedule), gate, hardware)?;
            self.push(
                Some(Operation::Kernel(launch)),
                if gate.is_some_and(|gate| gate.fallback) { 0.0 } else { seconds },
            );
        }
        finish.map_or(Some(()), |merge| self.calls.merge(&merge, &self.model.limits))
    }
}

impl Model {
    /// `None` for the row and sweep families, for tensor cores with lookups, scales or fp8 instructions, and for a step
    /// that is beyond the generic kernels' tables.
    pub fn generic(&self, group: &Group, quote: &Quote) -> Option<Generic> {
        let mut recorder = Recorder { model: self, calls: Calls::default(), operations: Vec::new(), seconds: 0.0 };
        match &quote.engine {
            Engine::Sweep(_) => return None,
            Engine::Portable(schedule) => recorder.calls.group(group, schedule, &self.limits)?,
            Engine::Tensor { .. } if group.steps[0].as_product().is_none() => return None,
            // Integers give the same sum in any order.
            Engine::Tensor { .. } if group.steps[0].compute.is_integer() => recorder.copy(&group.steps[0])?,
            Engine::Tensor { math: Math::Bytes, .. } => return None,
            Engine::Tensor { copies, .. } | Engine::Patch { copies, .. } | Engine::Library { copies, .. } => {
                let moved = realign::stand_ins(&group.steps[0], quote, &self.hardware);
                let packed = pack::pack(moved.as_ref().map_or(&group.steps[0], |moved| &moved.product), *copies)?;
                recorder.calls.start = packed.bytes;
                moved.iter().chain([&packed]).flat_map(|it| &it.before).try_for_each(|copy| recorder.copy(copy))?;
                if let Engine::Tensor { math, schedule, .. } | Engine::Patch { math, schedule, .. } = &quote.engine {
                    recorder.tensor(&packed.product, *math, schedule)?;
                } else if let Engine::Library { workspace, .. } = quote.engine {
                    let gemm = Gemm {
                        workspace,
                        workspace_offset: packed.bytes,
                        ..Gemm::new(&packed.product, &self.hardware)?
                    };
                    let seconds = gemm.seconds(&packed.product, &self.hardware);
                    recorder.calls.start = quote.estimate.workspace;
                    recorder.push(Some(Operation::Library(Box::new(gemm))), seconds);
                }
                [&packed]
                    .into_iter()
                    .chain(&moved)
                    .flat_map(|it| &it.after)
                    .try_for_each(|copy| recorder.copy(copy))?;
            }
        }
        recorder.push(None, 0.0);
        Some(Generic { workspace: recorder.calls.end(), operations: recorder.operations, seconds: recorder.seconds })
    }
}
