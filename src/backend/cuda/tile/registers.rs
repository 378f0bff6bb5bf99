//! The registers of a tiling: whether they hold its sums, how many blocks they allow, and what a producer leaves of them.

use super::problem::{A, B, Problem};
use super::tiling::{M, Math, N, Tiling};
use crate::backend::gpu::timing::REGISTERS;

/// CUDA's limit on the registers of a thread, and the multiple in which it gets them.
const THREAD_REGISTERS: usize = 255;
const REGISTER_GRANULE: usize = 8;

/// The threads of a warpgroup.
pub(super) const WARPGROUP: usize = 128;

/// The blocks that get a producer if they have a multiprocessor to themselves: the threads that multiply, and the registers
/// of a thread of the producer and of any other. Together those are all that the block starts with.
const PRODUCERS: [(usize, [usize; 2]); 2] = [(256, [40, 232]), (384, [32, 160])];

/// The registers that the assembler reserves beside the accumulators of a `wgmma`. NVRTC 13.0 asks for 26.
const INSTRUCTION_REGISTERS: usize = 32;

/// The most registers for accumulators that leave enough for fragments and addresses. A tile that promotes its sums
/// has no fragments, and two sets of accumulators.
const MOST_ACCUMULATORS: usize = 160;
const MOST_PROMOTED_ACCUMULATORS: usize = 192;

/// The registers for addresses and loop state, and for the addresses of an operand that passes through registers. They
/// are estimates: a kernel that needs more spills, and is slower but right.
const OTHER_REGISTERS: usize = 40;
const LOADER_REGISTERS: usize = 4;

impl Tiling {
    /// An estimate of the registers that a thread needs.
    pub(super) fn registers(&self, problem: &Problem) -> usize {
        let parts = 1 + usize::from(problem.compute.is_complex());
        let factors = match self.math {
            Math::Warpgroup | Math::Bf16x3 => 0,
            Math::Half | Math::Bytes => 4 * self.each[M] + 2 * self.each[N],
            Math::Tf32 => parts * (8 + 2 * self.each[N]),
            Math::Double => parts * (16 + 4 * self.each[N]),
        };
        let held =
            [A, B].into_iter().filter(|&tensor| self.operands[tensor].via_registers && !self.operands[tensor].resident);
        let words = |tensor: usize| (self.operands[tensor].vector * problem.tensors[tensor].dtype.size()).div_ceil(4);
        let passes = |tensor: usize| self.thread_map(tensor, &problem.tensors[tensor].order).passes();
        let held: usize = held.map(|tensor| passes(tensor) * words(tensor) + LOADER_REGISTERS).sum();
        sum_registers(problem, self.math, self.each) + factors + held + OTHER_REGISTERS
    }

    /// The blocks that fit a multiprocessor, if a thread needs so many `registers`.
    pub(super) fn blocks_by_registers(&self, registers: usize) -> usize {
        let block = self.threads() * registers.next_multiple_of(REGISTER_GRANULE);
        if registers <= THREAD_REGISTERS { REGISTERS / block } else { 0 }
    }

    /// The value of [`Tiling::producer`]. A tile of one step gains nothing from one.
    pub(super) fn producer_registers(&self, problem: &Problem, registers: usize) -> Option<[usize; 2]> {
        let wants_one = self.uses_tma() && self.blocks == 1 && self.count(problem, true) > 1;
        let (_, shares) = PRODUCERS.into_iter().find(|&(threads, _)| wants_one && threads == self.threads())?;
        // The assembler wants each instruction to fit the registers that a thread starts with.
        let at_start = REGISTERS / (self.threads() + WARPGROUP);
        (registers <= shares[1] && 4 * self.each[N] + INSTRUCTION_REGISTERS <= at_start).then_some(shares)
    }
}

fn sum_registers(problem: &Problem, math: Math, each: [usize; 3]) -> usize {
    if problem.promotes() && math == Math::Warpgroup {
        // One set of rows at a time has the sums of a step.
        return 4 * (each[M] + 1) * each[N];
    }
    (4 * each.iter().product::<usize>())
        << (u8::from(math == Math::Double || problem.promotes()) + u8::from(problem.compute.is_complex()))
}

/// Whether a thread has room for the sums of a warp that has `each` of the matrices, the rows and the columns.
pub(super) fn hold_sums(problem: &Problem, math: Math, each: [usize; 3]) -> bool {
    sum_registers(problem, math, each)
        <= if problem.promotes() { MOST_PROMOTED_ACCUMULATORS } else { MOST_ACCUMULATORS }
}
