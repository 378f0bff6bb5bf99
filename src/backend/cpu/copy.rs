//! Copies a block between two layouts, by runs or by transposes in registers.

use std::marker::PhantomData;
use std::ptr;

use smallvec::SmallVec;

use super::isa::{Isa, Routine};
use super::prefetch::Prefetcher;
use super::table::{Pool, Table};
use super::transpose;
use crate::program::pace;

/// A transpose gathers axes on each side until it has this many elements there.
const TRANSPOSE_SIDE: usize = 64;
/// The inner table of a copy takes axes until it has this many entries, which hide the outer loop.
const INNER_ENTRIES: usize = 32;

/// The elements that a copy at even distances moves between its prefetches. A vectorised loop must leave its last element
/// to a scalar one, so as not to read past it, and this is one more than a round number.
const STRIDED_PIECE: usize = 129;
/// The cycles to start a copy, to move a lone element, and to start a run, a fill and a transpose.
const START_CYCLES: f64 = 15.0;
const ELEMENT_CYCLES: f64 = 1.3;
const RUN_CYCLES: f64 = 2.0;
const FILL_CYCLES: f64 = 3.0;
const TRANSPOSE_CYCLES: f64 = 4.0;
/// The cycles to load, shuffle and store one row of a square, or each vector of a longer row.
const SQUARE_ROW_CYCLES: f64 = 3.0;
/// The bytes of a vector, of which one is stored in each cycle.
const VECTOR_BYTES: usize = 32;

/// The fewest cycles for a byte of a copy that cannot move runs.
pub(super) const TRANSPOSED_BYTE_CYCLES: f64 = SQUARE_ROW_CYCLES / VECTOR_BYTES as f64;

/// An axis of a block, with its strides in elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct CopyAxis {
    pub extent: usize,
    pub from: isize,
    pub to: isize,
}

pub(super) type CopyAxes = SmallVec<[CopyAxis; 5]>;

/// Byte offsets of the source and of the target.
type Pair = (isize, isize);

type CopyFn = unsafe fn(*const BlockCopy, *mut u8, *const u8, *const ());

/// What is done at each offset of a copy's tables.
#[expect(clippy::large_enum_variant, reason = "the cost model should not allocate")]
enum Leaf {
    Element,
    /// This many bytes lie side by side in both layouts.
    Contiguous(usize),
    /// One element is repeated this often.
    Fill(usize),
    /// The first axes are dense in the source and the second in the target. Squares of this side are transposed.
    Transpose(CopyAxes, CopyAxes, usize),
}

/// How a block is moved, before any table is built.
pub(super) struct CopyPlan {
    size: usize,
    leaf: Leaf,
    rest: CopyAxes,
}

impl CopyPlan {
    pub fn new(isa: Isa, mut size: usize, axes: impl IntoIterator<Item = CopyAxis>) -> CopyPlan {
        let mut rest: CopyAxes = axes.into_iter().filter(|axis| axis.extent > 1).collect();
        let mut take_run = |from: isize| {
            let mut run = 1;
            while let Some(at) = rest.iter().position(|r| (r.from, r.to) == (from * run as isize, run as isize)) {
                run *= rest.remove(at).extent;
            }
            run
        };
        let run = take_run(1);
        let repeats = if run == 1 { take_run(0) } else { 1 };
        if repeats > 1 {
            return CopyPlan { size, leaf: Leaf::Fill(repeats), rest };
        }
        if run > 1 {
            // A short run may be moved as one wider element.
            let whole = |stride: isize| stride % run as isize == 0;
            if !matches!(run * size, 2 | 4 | 8 | 16) || !rest.iter().all(|r| whole(r.from) && whole(r.to)) {
                return CopyPlan { size, leaf: Leaf::Contiguous(run * size), rest };
            }
            size *= run;
            rest.iter_mut().for_each(|r| (r.from, r.to) = (r.from / run as isize, r.to / run as isize));
        }
        // The shorter side takes the next axis that continues it.
        let (mut others, mut sides, mut lengths) =
            (CopyAxes::from_slice(&rest), [CopyAxes::new(), CopyAxes::new()], [1, 1]);
        loop {
            let next = |side: usize| others.iter().position(|r| [r.from, r.to][side] == lengths[side] as isize);
            let order = if lengths[0] <= lengths[1] { [0, 1] } else { [1, 0] };
            let Some((side, at)) =
                order.into_iter().filter(|&s| lengths[s] < TRANSPOSE_SIDE).find_map(|s| Some((s, next(s)?)))
            else {
                break;
            };
            lengths[side] *= others[at].extent;
            sides[side].push(others.remove(at));
        }
        let [source, target] = sides;
        match transpose::side(isa, size, lengths[0].min(lengths[1])) {
            Some(side) => CopyPlan { size, leaf: Leaf::Transpose(source, target, side), rest: others },
            None => CopyPlan { size, leaf: Leaf::Element, rest },
        }
    }

    /// The cycles that the move takes within the cache.
    pub fn cycles(&self) -> f64 {
        let count = |axes: &CopyAxes| axes.iter().map(|axis| axis.extent).product::<usize>();
        let leaf = match &self.leaf {
            Leaf::Element => ELEMENT_CYCLES,
            Leaf::Contiguous(bytes) => RUN_CYCLES + bytes.div_ceil(VECTOR_BYTES) as f64,
            Leaf::Fill(repeats) => FILL_CYCLES + (repeats * self.size).div_ceil(VECTOR_BYTES) as f64,
            Leaf::Transpose(source, target, side) => {
                let rows = count(source).div_ceil(*side) * count(target).div_ceil(*side) * side;
                TRANSPOSE_CYCLES + (rows * (side * self.size).div_ceil(VECTOR_BYTES)) as f64 * SQUARE_ROW_CYCLES
            }
        };
        START_CYCLES + leaf * count(&self.rest) as f64
    }
}

/// A prepared copy of one block.
#[derive(Clone)]
pub(super) struct BlockCopy {
    function: CopyFn,
    outer: Table<Pair>,
    inner: Table<Pair>,
    /// The bytes of a run, the repeats of a fill, or the elements that lie `step` apart.
    length: usize,
    step: Pair,
    /// The cycles for each entry of `outer`, or for each piece of a leaf that prefetches: a row of squares, or some elements.
    cycles: usize,
    /// For a transpose: where each dense row of the source starts, and each of the target.
    sources: Table<isize>,
    targets: Table<isize>,
}

/// The tables that the copies of one tensor share.
#[derive(Default)]
pub(super) struct CopyTables {
    pairs: Pool<Pair>,
    offsets: Pool<isize>,
}

/// The offsets of every point of the axes, with the first fastest.
pub(super) fn table(axes: &[CopyAxis], size: usize) -> Vec<Pair> {
    let mut pairs = Vec::with_capacity(axes.iter().map(|axis| axis.extent).product());
    pairs.push((0, 0));
    for axis in axes {
        let inner = pairs.len();
        for at in 0..inner * (axis.extent - 1) {
            let (from, to) = pairs[at];
            pairs.push((from + axis.from * size as isize, to + axis.to * size as isize));
        }
    }
    pairs
}

impl BlockCopy {
    /// The block is walked in the order of the source if `gathers`, else in that of the target.
    pub fn new(isa: Isa, plan: CopyPlan, gathers: bool, tables: &mut CopyTables) -> BlockCopy {
        let whole = plan.cycles() as usize;
        let CopyPlan { size, leaf, mut rest } = plan;
        rest.sort_by_key(|axis| pace(if gathers { axis.from } else { axis.to }));
        // A table for a long axis of lone elements would take more of the cache than they do.
        let is_long = |axis: &CopyAxis| matches!(leaf, Leaf::Element) && axis.extent >= INNER_ENTRIES;
        let stepped = rest.first().is_some_and(is_long).then(|| rest.remove(0));
        let step = stepped.map_or((0, 0), |axis| (axis.from * size as isize, axis.to * size as isize));
        let (mut split, mut entries) = (0, stepped.map_or(1, |axis| axis.extent));
        while split < rest.len() && entries < INNER_ENTRIES {
            entries *= rest[split].extent;
            split += 1;
        }
        macro_rules! by_size {
            ($size:expr, $leaf:ident, $($bytes:literal)*) => {
                match $size {
                    $(..=$bytes => isa.compiled::<CopyLoop<$leaf<$bytes>>, _, _, _, _>(),)*
                    _ => isa.compiled::<CopyLoop<$leaf<16>>, _, _, _, _>(),
                }
            };
        }
        let (mut length, mut sources, mut targets, mut pieces) = (0, Vec::new(), Vec::new(), None);
        let function: CopyFn = match leaf {
            Leaf::Element if stepped.is_some() => {
                (length, pieces) = (entries, Some(entries.div_ceil(STRIDED_PIECE)));
                macro_rules! by_step {
                    ($($step:literal)*) => {
                        match (size, stepped.map(|axis| (axis.from, axis.to))) {
                            $((4, Some(($step, 1))) => isa.compiled::<CopyLoop<Strided<4, $step>>, _, _, _, _>(),
                            (8, Some(($step, 1))) => isa.compiled::<CopyLoop<Strided<8, $step>>, _, _, _, _>(),)*
                            _ => by_size!(size, Strided, 1 2 4 8),
                        }
                    };
                }
                by_step!(2 3 4)
            }
            Leaf::Element => by_size!(size, OneElement, 1 2 4 8),
            Leaf::Fill(repeats) => {
                length = repeats;
                by_size!(size, Fill, 1 2 4 8)
            }
            Leaf::Contiguous(bytes) => {
                length = bytes;
                match bytes {
                    32.. => isa.compiled::<CopyLoop<Contiguous<32>>, _, _, _, _>(),
                    _ => by_size!(1 << bytes.ilog2(), Contiguous, 2 4 8),
                }
            }
            Leaf::Transpose(source, target, side) => {
                sources = table(&target, size).into_iter().map(|(from, _)| from).collect();
                targets = table(&source, size).into_iter().map(|(_, to)| to).collect();
                pieces = Some(if gathers { sources.len() } else { targets.len() }.div_ceil(side));
                transpose::select(isa, size, side, Transposes { isa, gathers })
            }
        };
        let (outer, inner) = (table(&rest[split..], size), table(&rest[..split], size));
        let cycles = whole / outer.len() / pieces.map_or(1, |pieces| pieces * inner.len());
        let [outer, inner] = [outer, inner].map(|pairs| tables.pairs.table(&pairs));
        let [sources, targets] = [sources, targets].map(|offsets| tables.offsets.table(&offsets));
        BlockCopy { function, outer, inner, length, step, cycles, sources, targets }
    }

    /// The bytes of its tables.
    pub fn footprint(&self) -> usize {
        self.outer.footprint() + self.inner.footprint() + self.sources.footprint() + self.targets.footprint()
    }

    /// # Safety
    /// Both pointers hold the block in their layouts, and the two do not overlap.
    #[inline]
    pub unsafe fn run(&self, to: *mut u8, from: *const u8, prefetcher: &Prefetcher<'_>) {
        // SAFETY: the function visits the block and nothing else.
        unsafe { (self.function)(self, to, from, ptr::from_ref(prefetcher).cast()) }
    }
}

/// What a leaf needs besides its offsets.
#[derive(Clone, Copy)]
struct Context<'a> {
    copy: &'a BlockCopy,
    length: usize,
    prefetcher: &'a Prefetcher<'a>,
    quota: usize,
}

trait CopyLeaf {
    /// Whether the leaf issues the prefetches itself.
    const PREFETCHES: bool = false;
    unsafe fn visit(context: Context<'_>, to: *mut u8, from: *const u8);
}

struct CopyLoop<V>(PhantomData<V>);

impl<V: CopyLeaf> Routine<*const BlockCopy, *mut u8, *const u8, *const ()> for CopyLoop<V> {
    #[inline(always)]
    unsafe fn run(copy: *const BlockCopy, to: *mut u8, from: *const u8, prefetcher: *const ()) {
        // SAFETY: `BlockCopy::run` passes itself and an `Prefetcher`, and the tables hold offsets within the block.
        unsafe {
            let (copy, prefetcher) = (&*copy, &*prefetcher.cast::<Prefetcher<'_>>());
            let (inner, context) = (
                &copy.inner[..],
                Context { copy, length: copy.length, prefetcher, quota: prefetcher.quota(copy.cycles) },
            );
            for &(source, target) in &*copy.outer {
                if !V::PREFETCHES {
                    prefetcher.issue(context.quota);
                }
                let (from, to) = (from.offset(source), to.offset(target));
                for &(source, target) in inner {
                    V::visit(context, to.offset(target), from.offset(source));
                }
            }
        }
    }
}

struct OneElement<const BYTES: usize>;

impl<const BYTES: usize> CopyLeaf for OneElement<BYTES> {
    #[inline(always)]
    unsafe fn visit(_: Context<'_>, to: *mut u8, from: *const u8) {
        // SAFETY: both point to an element.
        unsafe { ptr::copy_nonoverlapping(from, to, BYTES) }
    }
}

/// Elements at even distances in both layouts. Unless `STEP` is 0, they are so many apart in the source and dense in the
/// target, which lets the compiler pick them out of whole vectors.
struct Strided<const BYTES: usize, const STEP: isize = 0>;

impl<const BYTES: usize, const STEP: isize> CopyLeaf for Strided<BYTES, STEP> {
    const PREFETCHES: bool = true;

    #[inline(always)]
    unsafe fn visit(Context { copy, length, prefetcher, quota }: Context<'_>, to: *mut u8, from: *const u8) {
        let (source, target) = if STEP == 0 { copy.step } else { (STEP * BYTES as isize, BYTES as isize) };
        for first in (0..length).step_by(STRIDED_PIECE) {
            prefetcher.issue(quota);
            for at in first as isize..length.min(first + STRIDED_PIECE) as isize {
                // SAFETY: both hold `length` elements at these distances.
                unsafe { ptr::copy_nonoverlapping(from.offset(at * source), to.offset(at * target), BYTES) }
            }
        }
    }
}

/// A run of at least `CHUNK` bytes. Its last chunk overlaps the one before, so there is no loop for a remainder.
struct Contiguous<const CHUNK: usize>;

impl<const CHUNK: usize> CopyLeaf for Contiguous<CHUNK> {
    #[inline(always)]
    unsafe fn visit(Context { length: bytes, .. }: Context<'_>, to: *mut u8, from: *const u8) {
        let (mut at, last) = (0, bytes - CHUNK);
        // SAFETY: every chunk ends within the run.
        unsafe {
            while at < last {
                ptr::copy_nonoverlapping(from.add(at), to.add(at), CHUNK);
                at += CHUNK;
                // Keeps the compiler from turning the loop into a call of `memcpy`, which is slow on short runs.
                std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
            }
            ptr::copy_nonoverlapping(from.add(last), to.add(last), CHUNK);
        }
    }
}

struct Fill<const BYTES: usize>;

impl<const BYTES: usize> CopyLeaf for Fill<BYTES> {
    #[inline(always)]
    unsafe fn visit(Context { length: repeats, .. }: Context<'_>, to: *mut u8, from: *const u8) {
        /// Needs at least `N` repeats.
        #[inline(always)]
        unsafe fn chunks<T: Copy, const N: usize>(to: *mut T, value: T, repeats: usize) {
            let mut at = 0;
            // SAFETY: every chunk ends within the run.
            unsafe {
                while at < repeats - N {
                    to.add(at).cast::<[T; N]>().write_unaligned([value; N]);
                    at += N;
                    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
                }
                to.add(repeats - N).cast::<[T; N]>().write_unaligned([value; N]);
            }
        }
        #[inline(always)]
        unsafe fn fill<T: Copy>(to: *mut u8, from: *const u8, repeats: usize) {
            // SAFETY: `from` holds one element, and `to` holds `repeats`, which is at least two.
            unsafe {
                let value = from.cast::<T>().read_unaligned();
                match repeats {
                    8.. => chunks::<T, 8>(to.cast(), value, repeats),
                    4.. => chunks::<T, 4>(to.cast(), value, repeats),
                    _ => chunks::<T, 2>(to.cast(), value, repeats),
                }
            }
        }
        // SAFETY: the type has the element's size.
        unsafe {
            match BYTES {
                1 => fill::<u8>(to, from, repeats),
                2 => fill::<u16>(to, from, repeats),
                4 => fill::<u32>(to, from, repeats),
                8 => fill::<u64>(to, from, repeats),
                _ => fill::<[u64; 2]>(to, from, repeats),
            }
        }
    }
}

/// Finishes a few rows of the source before it starts the next if `GATHERS`, else a few rows of the target.
struct Transpose<S, const GATHERS: bool>(PhantomData<S>);

impl<S: transpose::Square, const GATHERS: bool> CopyLeaf for Transpose<S, GATHERS> {
    const PREFETCHES: bool = true;

    #[inline(always)]
    unsafe fn visit(Context { copy, prefetcher, quota, .. }: Context<'_>, to: *mut u8, from: *const u8) {
        let (sources, targets) = (&copy.sources[..], &copy.targets[..]);
        let (slow, fast) = if GATHERS { (sources.len(), targets.len()) } else { (targets.len(), sources.len()) };
        // The last square on each side overlaps the one before.
        for i in (0..slow.div_ceil(S::SIDE)).map(|i| (i * S::SIDE).min(slow - S::SIDE)) {
            prefetcher.issue(quota);
            for j in (0..fast.div_ceil(S::SIDE)).map(|j| (j * S::SIDE).min(fast - S::SIDE)) {
                let (row, column) = if GATHERS { (i, j) } else { (j, i) };
                // SAFETY: both tables have at least `SIDE` entries, and the square lies within them.
                unsafe {
                    let (sources, targets) = (sources.as_ptr().add(row), targets.as_ptr().add(column));
                    S::transpose(to.add(row * S::SIZE), targets, from.add(column * S::SIZE), sources);
                }
            }
        }
    }
}

struct Transposes {
    isa: Isa,
    gathers: bool,
}

impl transpose::User for Transposes {
    type Output = CopyFn;

    fn with<S: transpose::Square>(self) -> CopyFn {
        if self.gathers {
            self.isa.compiled::<CopyLoop<Transpose<S, true>>, _, _, _, _>()
        } else {
            self.isa.compiled::<CopyLoop<Transpose<S, false>>, _, _, _, _>()
        }
    }
}
