//! Which thread moves which element of an input's tile from device memory.
//!
//! An element's coordinates in the tile are a few bits on each side. Sorted by how far each moves in memory, the
//! lowest bits lie within a vector, the next are the thread's number, and the rest count the thread's loads.

use smallvec::SmallVec;

use super::problem::Problem;
use super::shape::Stage;
use super::{BATCH, COLUMNS, ROWS, SUM, TileShape};
use crate::backend::gpu::Matrices;
use crate::backend::gpu::timing::{LINE, WARP};
use crate::program::{Access, unsigned_pace};

/// One bit of a tile's coordinates.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bit {
    pub side: usize,
    pub place: usize,
    /// In bytes.
    pub stride: usize,
}

impl Bit {
    pub fn of(problem: &Problem<'_>, access: &Access, side: usize, place: usize) -> Bit {
        Bit { side, place, stride: problem.sides[side].stride(access, place).saturating_mul(access.dtype.size()) }
    }
}

pub(super) struct ThreadMap {
    bits: SmallVec<[Bit; 16]>,
    /// The elements in one load.
    pub vector: usize,
    /// The threads that load; fewer than the block's if the tile is small.
    pub threads: usize,
    /// Whether a vector is also consecutive in workgroup memory.
    pub stays_whole: bool,
}

impl ThreadMap {
    pub fn new(problem: &Problem<'_>, shape: &TileShape, input: usize) -> ThreadMap {
        let (access, room) = (&problem.input(input).access, shape.room());
        let side =
            |side: usize| (0..room[side].ilog2() as usize).map(move |place| Bit::of(problem, access, side, place));
        let mut bits: SmallVec<[Bit; 16]> = [ROWS + input, SUM, BATCH].into_iter().flat_map(side).collect();
        bits.sort_by_key(|bit| unsigned_pace(bit.stride));
        let (first, elements) = (bits[0], 1usize << bits.len());
        let run =
            bits.iter().zip(first.place..).take_while(|(bit, place)| (bit.side, bit.place) == (first.side, *place));
        // No vector straddles two tiles.
        let even = (shape.tile()[first.side].trailing_zeros() as usize).saturating_sub(first.place);
        let vector = problem.vector(access, first.side, first.place).min(1 << run.count().min(even));
        let stage = shape.stage(input, problem);
        let is_neighbour = |place: usize| stage.distance(first.side, first.place + place) == 1 << place;
        let stays_whole = (0..vector.ilog2().max(1) as usize).all(is_neighbour);
        let threads = shape.block().min(elements / vector);
        // Past a warp the order is free. A thread whose loads share their terms finds those terms' digits only once.
        if problem.sides[SUM].digits.len() > 1 {
            bits[(vector * threads.min(WARP)).ilog2() as usize..].sort_by_key(|bit| bit.side != SUM);
        }
        ThreadMap { bits, vector, threads, stays_whole }
    }

    /// All the bits.
    pub fn bits(&self) -> &[Bit] {
        &self.bits
    }

    /// The bits within a vector, those of the thread's number, and those of the load's.
    pub fn split(&self) -> [&[Bit]; 3] {
        let (within, rest) = self.bits.split_at(self.vector.ilog2() as usize);
        let (threads, loads) = rest.split_at(self.threads.ilog2() as usize);
        [within, threads, loads]
    }

    /// The numbers of a thread's loads, less those that lie wholly in the room past the end of the tile.
    pub fn loads(&self, shape: &TileShape) -> impl Iterator<Item = usize> + '_ {
        let (bits, tile) = (self.split()[2], shape.tile());
        (0..1 << bits.len()).filter(move |&load| spread(bits, load).iter().zip(tile).all(|(&at, end)| at < end))
    }
}

/// The coordinates on each side that `number` sets, when it is spread over `bits`.
pub(super) fn spread(bits: &[Bit], number: usize) -> [usize; 4] {
    let mut coordinates = [0; 4];
    for (at, bit) in bits.iter().enumerate() {
        coordinates[bit.side] |= (number >> at & 1) << bit.place;
    }
    coordinates
}

/// How far in a stage `number` moves, when it is spread over `bits`.
pub(super) fn distance(stage: &Stage, bits: &[Bit], number: usize) -> usize {
    bits.iter().enumerate().map(|(at, bit)| (number >> at & 1) * stage.distance(bit.side, bit.place)).sum()
}

/// The bits of a thread's number as the sides that they walk, lowest first. A warp covers a patch, so that its reads
/// of workgroup memory are mostly broadcasts, and its stores follow the output's fastest side. With matrices, only
/// the bits within a subgroup count, for its stores.
pub(super) fn seating(problem: &Problem<'_>, shape: &TileShape) -> SmallVec<[(usize, usize); 10]> {
    let batch_first = problem.sides[BATCH].digits.iter().any(|digit| digit.axis + 1 == problem.step.kept);
    let all = shape.threads.map(|threads| threads.ilog2() as usize);
    let (mut next, mut seats) = ([0; 3], SmallVec::new());
    if let Some(Matrices { side, threads }) = shape.matrices {
        let bits = |side: usize, count: usize| (0..count.ilog2() as usize).map(move |place| (side, place));
        return bits(COLUMNS, threads / side).chain(bits(ROWS, side)).collect();
    }
    // So many bits of the columns make one store of a warp fill a line.
    let line = (LINE / (problem.store_width(shape.grains[1]) * problem.staged().size())).max(8).ilog2() as usize;
    let near = if batch_first {
        [(BATCH, 5), (COLUMNS, line - 1), (ROWS, 1)]
    } else {
        [(COLUMNS, line), (ROWS, 2), (COLUMNS, 5)]
    };
    for (side, most) in near.into_iter().chain([(COLUMNS, 10), (ROWS, 10), (BATCH, 10)]) {
        while next[side] < all[side].min(most) {
            seats.push((side, next[side]));
            next[side] += 1;
        }
    }
    seats
}
