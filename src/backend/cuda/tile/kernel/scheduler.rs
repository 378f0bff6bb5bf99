//! The tile scheduler: which tile, and which part of its sum, each work item is.

use super::writer::{Writer, emit};
use super::{Instance, Stride};
use crate::backend::cuda::tile::arguments::{Arguments, Divisor};
use crate::backend::cuda::tile::bf16x3::FLAGS;
use crate::backend::cuda::tile::problem::{C, Order};
use crate::backend::cuda::tile::raster::{Plane, loop_order};
use crate::program::Role;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scheduler {
    /// The axes along which tiles and steps are counted, fastest first.
    pub loops: Order,
    /// Whether the first of them form a [`Plane`] that is visited in groups of columns.
    pub rasterized: bool,
    split_k: bool,
    /// If the kernel has a gate, whether it is the fallback, which runs only when a flag is set.
    gate: Option<bool>,
}

impl Scheduler {
    pub(super) fn new(instance: &Instance<'_>, arguments: &mut Arguments) -> Scheduler {
        let &Instance { step, problem, tiling, split_k, gate, .. } = instance;
        let (tiles, steps) = (tiling.count(problem, false), tiling.count(problem, true));
        arguments.begin("Scheduler", "scheduler");
        arguments.array("extents", problem.axes.iter().map(|axis| axis.extent as i32));
        arguments.array("counts", (0..problem.axes.len()).map(|axis| Divisor(tiling.count_along(problem, axis))));
        arguments.number("items", (tiles * split_k) as u32);
        arguments.number("steps", steps as u32);
        let block: usize = problem.schedule.spans.iter().map(|span| tiling.tile[span.axis]).product();
        let steps_each =
            if split_k > 1 { problem.schedule.chunk / block.next_multiple_of(problem.schedule.atom) } else { steps };
        arguments.number("steps_each", steps_each as u32);
        if split_k > 1 {
            arguments.number("part_stride", step.outputs() as i64);
        }
        let loops = loop_order(problem, tiling);
        let raster = instance.raster_width.and_then(|width| Some((Plane::new(problem, tiling, &loops)?, width)));
        if let Some((Plane { columns, rows, .. }, width)) = raster {
            arguments.number("plane", Divisor(columns * rows));
            arguments.number("group", Divisor(width * rows));
            arguments.number("width", Divisor(width));
            arguments.number("last_width", Divisor((columns - 1) % width + 1));
            arguments.number("columns", columns as u32);
        }
        if let Some(gate) = gate {
            arguments.pointer("const unsigned", "flags", gate.flags);
        }
        Scheduler { loops, rasterized: raster.is_some(), split_k: split_k > 1, gate: gate.map(|gate| gate.fallback) }
    }
}

impl Writer<'_> {
    pub(super) fn scheduler(&mut self) {
        let (spec, scheduler) = (self.spec, &self.spec.scheduler);
        if scheduler.rasterized {
            self.text += include_str!("scheduler_raster.cuh");
        }
        let has_work = scheduler.gate.map_or("true".into(), |fallback| {
            self.text += include_str!("scheduler_gate.cuh");
            format!("any_set<{FLAGS}>(p.flags) == {fallback}")
        });
        emit!(self, "namespace scheduler {{");
        let is_summed = |&axis: &u8| spec.axes[usize::from(axis)].role == Role::Summed;
        self.flags([("ONE_STEP", !scheduler.loops.iter().any(is_summed))]);
        emit!(self, "DEVICE bool has_work(const SchedulerArguments& p) {{ return {has_work}; }}");

        self.picks();
        emit!(self, "DEVICE unsigned locate_tile(const Arguments& p, unsigned number, Corner& at) {{");
        emit!(self, "    FOR(tensor, TENSORS) at.offset[tensor] = 0;");
        emit!(self, "    FOR(axis, AXES) at.start[axis] = 0, at.left[axis] = p.scheduler.extents[axis];");
        if scheduler.rasterized {
            emit!(self, "    number = rasterize(p.scheduler, number);");
        }
        self.move_corner(scheduler.loops.iter().copied().filter(|axis| !is_summed(axis)).collect(), scheduler.split_k);
        self.jump_corner();
        if scheduler.split_k {
            emit!(self, "    at.offset[RESULT] += number * (Index)p.scheduler.part_stride;");
        }
        emit!(self, "    return {};\n}}", if scheduler.split_k { "number" } else { "0" });

        emit!(self, "DEVICE void locate_step(const Arguments& p, unsigned number, Corner& at) {{");
        self.move_corner(scheduler.loops.iter().copied().filter(is_summed).collect(), false);
        emit!(self, "}}\n}}");
        self.text += include_str!("scheduler.cuh");
    }

    /// Takes a digit of `number` for each of `axes`, and moves the corner that many boxes along the axis. With
    /// `keeps_rest`, `number` ends as what lies above those digits.
    fn move_corner(&mut self, axes: Order, keeps_rest: bool) {
        let spec = self.spec;
        for (position, axis) in axes.iter().map(|&axis| usize::from(axis)).enumerate() {
            let digit = match !keeps_rest && position + 1 == axes.len() {
                true => "number".into(),
                false => format!("take_digit(number, p.scheduler.counts[{axis}])"),
            };
            emit!(self, "    int x{axis} = at.start[{axis}] = {digit} * {};", spec.tiling.tile[axis]);
            emit!(self, "    at.left[{axis}] -= x{axis};");
            for tensor in (0..spec.tensors.len()).filter(|&tensor| spec.tensors[tensor].strides[axis] != Stride::Zero) {
                let owner = ["p.a", "p.b", "p.epilogue"][tensor.min(C)];
                emit!(self, "    at.offset[{tensor}] += x{axis} * {};", self.stride_in(owner, tensor, axis));
            }
        }
    }
}
