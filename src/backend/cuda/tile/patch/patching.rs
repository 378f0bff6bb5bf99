//! A box over the axes, and what follows from it: the images, the warps' jobs, and the resources of a block.

use super::image::Image;
use super::job::{Job, Vector};
use super::problem::{OFFSET_LIMIT, PARTIAL, PerAxis, Problem, RESULT, Tensor};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::tile::atom::Math;
use crate::backend::cuda::tile::problem::{A, B, C, COUNT_LIMIT};
use crate::backend::cuda::tile::tiling::{G, K, M, N};
use crate::backend::gpu::timing::{LINE, REGISTERS, WARP};
use crate::backend::gpu::{LONGEST_SINGLE_SUM, RESERVED_BYTES};
use crate::program::ALIGNMENT;

/// The corners of the turns to come that a block keeps, and the bytes of one of those or of an entry for a piece.
pub(super) const CORNERS: usize = 32;
pub(super) const ENTRY_BYTES: usize = 16;

/// The kernel waits for at most so many stages.
const MOST_STAGES: usize = 4;
/// Offsets in an image have 16 bits.
const IMAGE_ELEMENTS: usize = 1 << 16;
/// The most terms in a step, and the most axes along which a step may be ragged, as generic kernels have it.
const DEEPEST_STEP: usize = 1024;
const MOST_RAGGED_SUMS: usize = 2;
/// An operand stays in shared memory if that idles at most one block in so many.
const RESIDENT_LOSS: usize = 16;

/// How a multiprocessor is filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Form {
    pub warps: usize,
    pub blocks: usize,
}

impl Form {
    /// The threads on a multiprocessor. They share its registers, of which one may have no more than a 256th.
    fn threads(self) -> usize {
        (WARP * self.warps * self.blocks).max(256)
    }

    fn registers(self) -> usize {
        REGISTERS / self.threads() / 8 * 8
    }

    pub fn shared_bytes(self, hardware: &Hardware) -> usize {
        ((hardware.shared_bytes + RESERVED_BYTES) / self.blocks - RESERVED_BYTES) / 1024 * 1024
    }
}

/// How a sum is cut into parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Split {
    /// Into as many as give each block up to so many items.
    Waves(usize),
    /// Into parts of so many steps.
    Steps(usize),
    /// Into parts of so many terms, which are whole steps.
    Terms(usize),
}

/// The free choices. A patching follows from them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Knobs {
    /// The box.
    pub tile: PerAxis,
    pub form: Form,
    /// Whether the second input gives the rows.
    pub swapped: bool,
    /// Whether results go from registers to device memory, and not through an image.
    pub direct: bool,
    pub split: Split,
    /// How often a job is halved beyond what the registers demand.
    pub halvings: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Patching {
    pub knobs: Knobs,
    /// Which of the problem's tensors A, B and the result are, and which of its sides each role is.
    tensors: [usize; 3],
    sides: [usize; 4],
    /// For each role, the elements in the box.
    pub sizes: [usize; 4],
    /// For each axis, the boxes along it.
    pub counts: PerAxis,
    pub patches: usize,
    pub steps: usize,
    pub parts: usize,
    pub steps_each: usize,
    pub job: Job,
    /// The jobs along the batch, the rows and the columns.
    pub jobs: [usize; 3],
    /// For each role, how many consecutive indices a lane has.
    pub spans: [usize; 4],
    pub images: [Image; 3],
    /// For A and B, whether all of a block's patches have the same box, which is then loaded once.
    pub resident: [bool; 2],
    pub stages: usize,
    /// The blocks of the grid.
    pub grid: usize,
}

/// The bits of the field for a ragged axis that a box has so much of, without its guard.
pub(super) fn field_bits(tile: usize) -> u32 {
    tile.next_power_of_two().ilog2()
}

impl Patching {
    /// `None` if the choices need more registers or shared memory than there are.
    pub fn new(problem: &Problem, knobs: &Knobs, hardware: &Hardware) -> Option<Patching> {
        let (tile, form) = (&knobs.tile, knobs.form);
        let sides = if knobs.swapped { [G, N, M, K] } else { [G, M, N, K] };
        let (mut counts, mut sizes, mut boxes, mut bits, mut ragged_sums) = (*tile, [1usize; 4], [1usize; 2], 1, 0);
        for (axis, (&extent, &role)) in problem.extents.iter().zip(&problem.roles).enumerate() {
            let role = sides[role as usize];
            counts[axis] = (extent as u32).div_ceil(tile[axis] as u32) as usize;
            sizes[role] = sizes[role].saturating_mul(tile[axis]);
            boxes[usize::from(role == K)] = boxes[usize::from(role == K)].saturating_mul(counts[axis]);
            if counts[axis] * tile[axis] > extent {
                (bits, ragged_sums) = (bits + field_bits(tile[axis]) + 1, ragged_sums + usize::from(role == K));
            }
        }
        let ([patches, steps], knobs) = (boxes, *knobs);
        let steps_each = match knobs.split {
            Split::Steps(each) => each.min(steps),
            Split::Terms(terms) => terms / sizes[K],
            Split::Waves(waves) => {
                let longest = if problem.math == Math::Half { (LONGEST_SINGLE_SUM / sizes[K]).max(1) } else { steps };
                let parts = (waves * form.blocks * hardware.multiprocessors / patches).max(steps.div_ceil(longest));
                steps.div_ceil(parts)
            }
        };
        let parts = steps.div_ceil(steps_each);
        let outputs = problem.tensors[PARTIAL].bytes / problem.compute.size() as f64;
        let is_addressable = parts == 1 || outputs * (parts as f64) < OFFSET_LIMIT as f64;
        let is_plain = !(problem.is_copy() && (knobs.swapped || knobs.direct));
        let fits = is_plain && sizes[K] <= DEEPEST_STEP && sizes.iter().all(|&size| size < IMAGE_ELEMENTS);
        if !(is_addressable && fits && bits <= u32::BITS && ragged_sums <= MOST_RAGGED_SUMS) {
            return None;
        }
        let tensors =
            [usize::from(knobs.swapped), usize::from(!knobs.swapped), if parts > 1 { PARTIAL } else { RESULT }];
        let images = tensors.map(|tensor| Image::plain(problem, &problem.tensors[tensor], tile));
        let grid = (form.blocks * hardware.multiprocessors).min(patches * parts);
        let (job, jobs) = (Job { each: [1; 3], vectors: [Vector::NONE; 3], columns: [1; 3] }, [1; 3]);
        let (resident, stages) = ([false; 2], 0);
        let mut patching = Patching {
            knobs,
            tensors,
            sides,
            sizes,
            counts,
            patches,
            steps,
            parts,
            steps_each,
            job,
            jobs,
            spans: [1; 4],
            images,
            resident,
            stages,
            grid,
        };
        patching.keep_resident(problem);
        patching.share(problem)?;
        patching.fit(problem, hardware).then_some(patching)
    }

    pub fn tensor<'a>(&self, problem: &'a Problem, tensor: usize) -> &'a Tensor {
        &problem.tensors[self.tensors[tensor]]
    }

    /// The axes of a role along which the box has more than one element, fastest first.
    pub fn axes<'a>(&'a self, problem: &'a Problem, role: usize) -> impl Iterator<Item = usize> + 'a {
        problem.sides[self.sides[role]].iter().copied().filter(|&axis| self.knobs.tile[axis] > 1)
    }

    /// Blocks take items a grid apart. If the grid is a multiple of the period of an operand's box, each keeps its own.
    fn keep_resident(&mut self, problem: &Problem) {
        let smaller = usize::from(self.tensor(problem, B).bytes < self.tensor(problem, A).bytes);
        let (strides, mut period, mut patches) = (&self.tensor(problem, smaller).strides, 1, 1);
        for &axis in problem.loops.iter().filter(|&&axis| self.counts[axis] > 1) {
            patches *= self.counts[axis];
            period = if strides[axis] > 0 { patches } else { period };
        }
        if self.steps == 1 && self.grid % period <= self.grid / RESIDENT_LOSS {
            (self.resident[smaller], self.grid) = (true, self.grid - self.grid % period);
        }
    }

    /// The widest vector of a tensor that the box and the order of the role's axes allow.
    fn widest(&self, problem: &Problem, tensor: usize) -> Vector {
        let Some((axis, width)) = self.tensor(problem, tensor).unit else { return Vector::NONE };
        let (role, is_half) = (self.sides[problem.roles[axis] as usize], problem.math == Math::Half);
        let most = match role {
            G => ALIGNMENT,
            K => 1 + usize::from(is_half),
            _ => (2 << usize::from(is_half)) << usize::from(problem.is_held_as_sums(tensor) && role == N),
        };
        // A vector that goes straight to device memory must not straddle the end of its axis, nor that of a part.
        let extent = if tensor == C && self.knobs.direct { problem.extents[axis] } else { 0 };
        let width = 1 << (width | most | extent | self.knobs.tile[axis]).trailing_zeros();
        if self.axes(problem, role).next() == Some(axis) { Vector { role, width } } else { Vector::NONE }
    }

    /// Halves the box into jobs, each time as adds the fewest loads, until the warps are busy and their registers
    /// suffice.
    fn share(&mut self, problem: &Problem) -> Option<()> {
        let (widest, form) = ([A, B, C].map(|tensor| self.widest(problem, tensor)), self.knobs.form);
        let needed = [self.sizes[G], self.sizes[M].div_ceil(16), self.sizes[N].div_ceil(8)];
        let whole = Job {
            each: needed,
            vectors: widest,
            columns: [A, B, C].map(|t| 1 + usize::from(problem.is_held_as_sums(t))),
        };
        let granules = [whole.span(G), whole.span(M).div_ceil(2), whole.span(N)];
        let cut = |role: usize, count: usize| {
            let each = needed[role].div_ceil(count);
            let each = each.next_multiple_of(granules[role].min(1 << each.ilog2()));
            (each, needed[role].div_ceil(each))
        };
        let (mut cuts, mut halvings) = ([1; 3], self.knobs.halvings);
        let mut shares = [G, M, N].map(|role| cut(role, 1));
        loop {
            (self.job, self.jobs) = (whole.narrowed(shares.map(|share| share.0)), shares.map(|share| share.1));
            let (count, fits) = (self.jobs.iter().product::<usize>(), self.job.registers(problem) <= form.registers());
            if fits && 2 * count > form.warps && halvings == 0 {
                break;
            }
            halvings -= usize::from(fits && 2 * count > form.warps);
            let loads = |&role: &usize| {
                let mut shares = shares;
                shares[role] = cut(role, 2 * cuts[role]);
                let (job @ Job { each: [g, m, n], .. }, count) = (
                    whole.narrowed(shares.map(|share| share.0)),
                    shares.iter().map(|share| share.1).product::<usize>(),
                );
                let [a, b, c] = [A, B, C].map(|tensor| widest[tensor].width / job.vectors[tensor].width);
                count * g * (2 * m * a + n * b + m * n * c.min(2))
            };
            let Some(role) = [G, M, N].into_iter().filter(|&role| shares[role].0 > 1).min_by_key(loads) else { break };
            cuts[role] *= 2;
            shares[role] = cut(role, cuts[role]);
        }
        self.spans = [1, self.job.span(M), self.job.span(N), 1 + usize::from(problem.math == Math::Half)];
        (self.steps_each == 1 || self.jobs.iter().product::<usize>() <= form.warps).then_some(())
    }

    /// Whether the turns of all blocks are few enough for the kernel's 32-bit division. A search starts from boxes with
    /// more.
    pub fn is_countable(&self) -> bool {
        self.patches.saturating_mul(self.parts * self.steps_each) < COUNT_LIMIT
    }

    /// The elements of a tensor that a thread moves for a job, over all the steps of an item.
    pub fn elements(&self, problem: &Problem, tensor: usize) -> usize {
        let ([g, m, n], depth) = (self.job.each, problem.math.depth());
        let terms =
            self.steps_each * self.sizes[K].div_ceil(depth) * depth / if self.is_shallow(problem) { 8 } else { 4 };
        g * match tensor {
            _ if problem.is_held_as_sums(tensor) => 4 * m * n,
            A => 2 * m * terms,
            _ => n * terms * usize::from(!problem.is_copy()),
        }
    }

    /// The entries in a role's tables.
    pub fn slots(&self, problem: &Problem, role: usize) -> usize {
        match role {
            K => self.sizes[K].next_multiple_of(problem.math.depth()),
            _ => self.jobs[role] * self.job.each[role] * [1, 16, 8][role],
        }
    }

    /// Whether 16-bit factors fill no more than half an instruction.
    pub fn is_shallow(&self, problem: &Problem) -> bool {
        problem.math == Math::Half && 2 * self.sizes[K] <= problem.math.depth()
    }

    /// The bytes in a tensor's image from each index of a role to the next, unless they vary and take a table.
    pub fn stride(&self, problem: &Problem, tensor: usize, role: usize) -> Option<usize> {
        if role == if problem.is_held_as_sums(tensor) { K } else { [N, M][tensor] }
            || (tensor == C && self.knobs.direct)
        {
            return Some(0);
        }
        let (strides, mut axes) = (&self.images[tensor].strides, self.axes(problem, role).peekable());
        let first = axes.peek().map_or(0, |&axis| strides[axis]);
        let end = axes.try_fold(first, |next, axis| (strides[axis] == next).then(|| next * self.knobs.tile[axis]));
        end.map(|_| first * self.tensor(problem, tensor).dtype.size())
    }

    /// Whether some steps lack terms before their last, as the box is ragged along a reduced axis that is not its
    /// slowest.
    pub fn has_holes(&self, problem: &Problem) -> bool {
        let is_ragged = |&axis: &usize| self.counts[axis] * self.knobs.tile[axis] > problem.extents[axis];
        self.axes(problem, K).skip_while(|axis| !is_ragged(axis)).count() > 1
    }

    /// The threads that copy each piece of a tensor together, and the most vectors that one of them has.
    pub fn team(&self, tensor: usize) -> (usize, usize) {
        /// A smaller team would touch more lines with each instruction: the first if its piece starts on one.
        const LEAST_THREADS: [usize; 2] = [8, 16];
        const MOST_VECTORS: usize = 6;
        let Image { piece, pieces, .. } = self.images[tensor];
        let (least, (boundary, vectors)) = (LEAST_THREADS[usize::from(piece.alignment < LINE)], piece.vectors());
        let each = (vectors / least).min(pieces * vectors / (WARP * self.knobs.form.warps)).clamp(1, MOST_VECTORS);
        let granule = if each > 1 { LEAST_THREADS[0] } else { boundary / ALIGNMENT };
        let threads = vectors.div_ceil(each).next_multiple_of(granule);
        (threads, vectors.div_ceil(threads))
    }

    /// The places for single elements at the ends of the result's pieces; none if every piece is whole vectors.
    pub fn ends(&self, problem: &Problem) -> usize {
        let (tensor, Image { piece, pieces, .. }) = (self.tensor(problem, C), self.images[C]);
        let is_whole = piece.is_whole_vectors(problem, tensor);
        if is_whole || self.knobs.direct { 0 } else { pieces * ALIGNMENT / tensor.dtype.size() }
    }

    /// The bytes of the corners, the three tables of pieces, the four near and the four far tables, and the result's
    /// image.
    pub fn fixed_bytes(&self, problem: &Problem) -> [usize; 13] {
        let (direct, staged) = (usize::from(self.knobs.direct), usize::from(!self.knobs.direct));
        let [a, b, c] = self.images.map(|image| image.pieces * ENTRY_BYTES);
        let [g, m, n, k] = [G, M, N, K].map(|role| (4 * self.slots(problem, role)).next_multiple_of(ALIGNMENT));
        let image = staged * self.images[C].bytes;
        [CORNERS * ENTRY_BYTES, a, b, staged * c, g, m, n, k, 2 * g, 2 * direct * m, 2 * direct * n, 2 * k, image]
    }

    /// Takes as many stages as shared memory holds beside the tables, and says whether that is enough.
    pub fn fit(&mut self, problem: &Problem, hardware: &Hardware) -> bool {
        let bytes = |resident: bool| -> usize {
            [A, B].into_iter().filter(|&t| self.resident[t] == resident).map(|t| self.images[t].bytes).sum()
        };
        let fixed = self.fixed_bytes(problem).iter().sum::<usize>() + bytes(true);
        self.stages = (self.knobs.form.shared_bytes(hardware).saturating_sub(fixed) / bytes(false)).min(MOST_STAGES);
        let is_addressable = |t: usize| self.images[t].bytes <= IMAGE_ELEMENTS * self.tensor(problem, t).dtype.size();
        self.stages >= 2 && is_addressable(A) && is_addressable(B) && (self.knobs.direct || is_addressable(C))
    }
}
