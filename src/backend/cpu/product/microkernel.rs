//! The micro-kernel: `c[row, column] = Σ a[row, term] · b[term, column]`, for each entry of a batch.
//!
//! Every index goes through a table of offsets, so one kernel serves tensors where they lie and packed copies alike.

use std::num::NonZeroUsize;

use super::vector::Vector;
use crate::backend::cpu::cache::LINE;
use crate::backend::cpu::number::{Number, Stored, Wide};
use crate::backend::cpu::prefetch::{Prefetcher, prefetch};
use crate::backend::cpu::table::Table;

/// What the lanes of a vector run along.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum VectorAxis {
    /// The columns. Elements of `a` are broadcast.
    Columns,
    /// The batch.
    Batch,
    /// The terms. The lanes are added up at the end.
    Terms,
}

/// Byte offsets of one row, column or entry of the batch, or of a vector of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Index {
    pub a: isize,
    pub b: isize,
    pub c: isize,
    /// The last vector of a run ends where the run does. So many of its first bytes repeat the vector before it.
    pub repeated: usize,
}

/// The tables of one block.
#[derive(Default)]
pub(super) struct Tables {
    pub batch: Table<Index>,
    pub rows: Table<Index>,
    pub columns: Table<Index>,
    /// Offsets into `a` and `b`. There is at least one.
    pub terms: Table<[isize; 2]>,
    /// Vectors of terms whose first `repeated` bytes are in `terms` already.
    pub tails: Table<[isize; 2]>,
    pub repeated: usize,
    /// For complex numbers, two vectors of ±1: the factors of the products with the real parts of `a`, and of the
    /// swapped products with its imaginary parts. They also conjugate either operand. Along the terms, `a` and `b`
    /// change places.
    pub signs: Vec<u64>,
    /// For even kernels: the bytes from one term of `b` to the next.
    pub pitch: isize,
    /// For even kernels: how far the request for the next block of `b` moves every [`UNROLLED`] terms. Unless it is 0,
    /// each tile also asks for its own lines of `c`.
    pub stream_step: usize,
    /// For even kernels: the terms in a segment, unless all are one. The terms of each are evenly spaced.
    pub segment: Option<NonZeroUsize>,
    /// For the other kernels: how many bytes past each load of `a` and of `b` they ask for a line, unless both are 0.
    pub leads: [isize; 2],
    /// The bytes from one term to the next in `a` and in `b`, if tiles of at most [`CHAINED_SUMS`] should interleave
    /// their terms.
    pub chained: Option<[isize; 2]>,
}

/// The origins of a block.
#[derive(Clone, Copy)]
pub(super) struct Operands<'a, 'b> {
    pub a: *const u8,
    pub b: *const u8,
    pub c: *mut u8,
    /// Whether `c` is added to, and not overwritten.
    pub accumulates: bool,
    pub prefetcher: &'a Prefetcher<'b>,
}

/// A part of a block that tiles of one size cover.
pub(super) struct Region {
    pub kernel: MicroKernel,
    /// For one tile, or in an even kernel for one segment of its terms.
    pub cycles: usize,
    /// The first byte of `b`'s next block that this region asks for.
    pub stream: usize,
    pub rows: std::ops::Range<usize>,
    pub columns: std::ops::Range<usize>,
}

pub(super) type MicroKernel = unsafe fn(&Tables, &Region, &Operands<'_, '_>);

/// The terms in one turn of an even kernel's loop.
pub(super) const UNROLLED: usize = 4;

/// A tile with no more sums than this would wait for the latency of each multiply-add. If it is the whole product, it
/// keeps [`UNROLLED`] chains of sums, which take turns at the terms.
pub(super) const CHAINED_SUMS: usize = 2;

/// Whether a tile of so many sums, in vectors of so many bytes, follows [`Tables::leads`]. With a second loop, a tile that
/// takes more than half of the registers would spill sums from both.
pub(super) const fn can_lead(sums: usize, bytes: usize) -> bool {
    sums <= if bytes == 64 { 16 } else { 8 }
}

/// The bytes between the two vectors of [`Tables::signs`].
const SIGN_BYTES: usize = 64;

/// The [`Tables::signs`] for numbers of type `T`.
pub(super) fn signs<T: Stored + bytemuck::Pod>([a, b]: [bool; 2]) -> Vec<u64> {
    let sign = |negative: bool| T::narrow(Wide::Signed(if negative { -1 } else { 1 }));
    let vectors = [[sign(false), sign(b)], [sign(a == b), sign(a)]];
    let numbers: Vec<T> = vectors.iter().flat_map(|pair| pair.repeat(SIGN_BYTES / size_of_val(pair))).collect();
    bytemuck::pod_collect_to_vec(&numbers)
}

/// Keeps the compiler from moving a row's loads before the row above it, which would spill a sum from the registers.
#[inline(always)]
fn end_row() {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("", options(nostack, preserves_flags));
    }
}

/// Repeats `$body` for each `$i` below `$count`, with no loop even where the compiler optimises little.
macro_rules! unrolled {
    ($i:ident < $count:expr => $body:block) => {
        unrolled!(@ $i, $count, $body, 0 1 2 3 4 5)
    };
    (@ $i:ident, $count:expr, $body:block, $($at:literal)*) => {$(
        if const { $at < $count } {
            let $i = const { $at % $count };
            $body
        }
    )*};
}

/// Adds one term to a tile. A complex row takes two rows of sums: one for the real and one for the imaginary part of
/// its element of `a`. Along the terms it is `b` that is taken apart, as `a` is the larger and should be loaded once.
#[inline(always)]
unsafe fn add_term<V: Vector, const AXIS: u8, const PARTS: usize, const R: usize, const C: usize, const TAIL: bool>(
    sums: &mut [[[V; C]; PARTS]; R],
    (rows, columns): (&[*const u8; R], &[*const u8; C]),
    [a, b]: [isize; 2],
    repeated: usize,
) {
    // SAFETY: the tables address the operands.
    unsafe {
        let mut right = [[V::zero(); C]; PARTS];
        unrolled!(j < C => {
            let whole = V::load(columns[j].wrapping_offset(b));
            let whole = if TAIL { whole.without_first(repeated) } else { whole };
            unrolled!(part < PARTS => {
                right[part][j] = if PARTS == 2 && AXIS == VectorAxis::Terms as u8 { whole.split_pairs()[part] } else { whole };
            });
        });
        unrolled!(i < R => {
            let from = rows[i].wrapping_offset(a);
            unrolled!(part < PARTS => {
                let left = if AXIS == VectorAxis::Columns as u8 {
                    V::splat(from.cast::<V::Real>().wrapping_add(part).cast())
                } else {
                    let whole = if TAIL { V::load(from).without_first(repeated) } else { V::load(from) };
                    if PARTS == 2 && AXIS == VectorAxis::Batch as u8 { whole.split_pairs()[part] } else { whole }
                };
                unrolled!(j < C => {
                    sums[i][part][j] = left.mul_add(right[part][j], sums[i][part][j]).settled();
                });
                end_row();
            });
        });
    }
}

/// Asks for the lines that lie `leads` past those of a term. An element that is broadcast comes with its neighbours.
#[inline(always)]
pub(super) fn ask_ahead<const AXIS: u8, const R: usize, const C: usize>(
    (rows, columns): (&[*const u8; R], &[*const u8; C]),
    [a, b]: [isize; 2],
    leads: [isize; 2],
) {
    if AXIS != VectorAxis::Columns as u8 {
        unrolled!(i < R => { prefetch::<true>(rows[i].wrapping_offset(a.wrapping_add(leads[0]))); });
    }
    unrolled!(j < C => { prefetch::<true>(columns[j].wrapping_offset(b.wrapping_add(leads[1]))); });
}

/// Adds a segment of terms to a tile, of which only the first is read from the table: they lie side by side in `a` and at
/// one pitch in `b`, where all vectors but the last follow each other.
#[inline(always)]
unsafe fn add_even_terms<V: Vector, const PARTS: usize, const R: usize, const C: usize>(
    sums: &mut [[[V; C]; PARTS]; R],
    (rows, columns): (&[*const u8; R], &[*const u8; C]),
    (tables, segment): (&Tables, &[[isize; 2]]),
    stream: &mut *const u8,
) {
    const AXIS: u8 = VectorAxis::Columns as u8;
    let (size, pitch, step) = ((PARTS * size_of::<V::Real>()) as isize, tables.pitch, tables.stream_step);
    let Some(&[mut a, first]) = segment.first() else { return };
    let end = a + segment.len() as isize * size;
    let (mut b, last) = (columns[0].wrapping_offset(first), columns[C - 1].addr().wrapping_sub(columns[0].addr()));
    macro_rules! add {
        ($a:expr) => {
            let mut columns = [b.wrapping_add(last); C];
            unrolled!(j < C => {
                if j + 1 < C {
                    columns[j] = b.wrapping_add(j * size_of::<V>());
                }
            });
            // SAFETY: these are the offsets that the table of terms holds.
            unsafe { add_term::<V, AXIS, PARTS, R, C, false>(sums, (rows, &columns), [$a, 0], 0) };
            b = opaque(b.wrapping_offset(pitch));
        };
    }
    while a <= end - UNROLLED as isize * size {
        prefetch::<false>(*stream);
        *stream = stream.wrapping_add(step);
        unrolled!(at < UNROLLED => { add!(a + at as isize * size); });
        a += UNROLLED as isize * size;
    }
    while a < end {
        add!(a);
        a += size;
    }
}

/// Adds `count` terms that lie `steps` apart from offset 0 on, in [`UNROLLED`] independent chains.
#[inline(always)]
unsafe fn add_chained_terms<V: Vector, const AXIS: u8, const PARTS: usize, const R: usize, const C: usize>(
    sums: &mut [[[V; C]; PARTS]; R],
    origins: (&[*const u8; R], &[*const u8; C]),
    ([a, b], leads): ([isize; 2], [isize; 2]),
    count: usize,
) {
    let (mut chains, whole) = ([*sums; UNROLLED], count / UNROLLED * UNROLLED);
    let term = |at: usize| [a * at as isize, b * at as isize];
    // SAFETY: these are the offsets that the table of terms holds.
    unsafe {
        for first in (0..whole).step_by(UNROLLED) {
            if AXIS == VectorAxis::Columns as u8 {
                prefetch::<true>(origins.0[0].wrapping_offset(term(first)[0].wrapping_add(leads[0])));
            }
            unrolled!(at < UNROLLED => {
                // Vectors that are narrower than a line take turns at asking.
                if leads != [0; 2] && (at * size_of::<V>()).is_multiple_of(LINE) {
                    ask_ahead::<AXIS, R, C>(origins, term(first + at), leads);
                }
                add_term::<V, AXIS, PARTS, R, C, false>(&mut chains[at], origins, term(first + at), 0);
            });
        }
        for at in whole..count {
            add_term::<V, AXIS, PARTS, R, C, false>(&mut chains[0], origins, term(at), 0);
        }
        for (at, sum) in sums.as_flattened_mut().as_flattened_mut().iter_mut().enumerate() {
            let [w, x, y, z] = chains.each_ref().map(|chain| chain.as_flattened().as_flattened()[at]);
            *sum = w.add(x).add(y.add(z));
        }
    }
}

/// Hides how a pointer was made, or the compiler would keep one for each unrolled term and run out of registers.
#[inline(always)]
fn opaque(pointer: *const u8) -> *const u8 {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    let pointer = {
        let mut pointer = pointer;
        // SAFETY: there is no instruction.
        unsafe { std::arch::asm!("/* {} */", inout(reg) pointer, options(nostack, preserves_flags)) };
        pointer
    };
    pointer
}

/// Covers a region with tiles of `R` rows and `C` columns. `PARTS` is 2 for complex numbers, else 1. An `EVEN` kernel
/// needs the layout of [`add_even_terms`].
///
/// # Safety
/// The processor has `V`'s instruction set, the region lies in the tables and is a whole number of tiles, and the
/// tables address the operands. Nothing else touches that part of `c`.
#[inline(always)]
pub(super) unsafe fn multiply<
    V: Vector,
    const AXIS: u8,
    const PARTS: usize,
    const R: usize,
    const C: usize,
    const EVEN: bool,
>(
    tables: &Tables,
    region: &Region,
    operands: &Operands<'_, '_>,
) {
    // SAFETY: as the caller vouches.
    unsafe {
        let Operands { a, b, c, accumulates, prefetcher } = *operands;
        let all_rows = tables.rows.get_unchecked(region.rows.clone()).as_chunks::<R>().0;
        let all_columns = tables.columns.get_unchecked(region.columns.clone()).as_chunks::<C>().0;
        let (terms, tails, signs) = (&tables.terms[..], &tables.tails[..], tables.signs.as_ptr().cast::<u8>());
        let (repeated, quota, leads) = (tables.repeated, prefetcher.quota(region.cycles), tables.leads);
        let (segment, is_led) = (tables.segment.map_or(usize::MAX, NonZeroUsize::get), leads != [0; 2]);
        std::hint::assert_unchecked(!terms.is_empty() && !all_rows.is_empty() && !all_columns.is_empty());
        let mut stream = b.wrapping_add(region.stream);
        let mut entries = &tables.batch[..];
        if const { AXIS == VectorAxis::Batch as u8 && R * C * PARTS == 1 }
            && let ([rows], [columns]) = (all_rows, all_columns)
        {
            // A tile of one sum would spend more on its loops than on its terms, so several entries share those.
            let groups;
            (groups, entries) = entries.as_chunks::<UNROLLED>();
            for group in groups {
                prefetcher.issue(UNROLLED * quota);
                let (mut sums, mut origins) = ([[[[V::zero(); C]; PARTS]; R]; UNROLLED], [([a; R], [b; C]); UNROLLED]);
                unrolled!(at < UNROLLED => {
                    origins[at].0[0] = a.wrapping_offset(group[at].a + rows[0].a);
                    origins[at].1[0] = b.wrapping_offset(group[at].b + columns[0].b);
                });
                for &term in terms {
                    unrolled!(at < UNROLLED => {
                        let (left, right) = &origins[at];
                        if is_led {
                            ask_ahead::<AXIS, R, C>((left, right), term, leads);
                        }
                        add_term::<V, AXIS, PARTS, R, C, false>(&mut sums[at], (left, right), term, 0);
                    });
                }
                unrolled!(at < UNROLLED => {
                    let (tile, c) = ([sums[at][0][0]; R], c.wrapping_offset(group[at].c));
                    store::<V, AXIS, PARTS, R, C>(&tile, c, (&group[at], rows, columns), accumulates);
                });
            }
        }
        for entry in entries {
            let (a, b, c) = (a.wrapping_offset(entry.a), b.wrapping_offset(entry.b), c.wrapping_offset(entry.c));
            for rows in all_rows {
                let mut left = [a; R];
                unrolled!(i < R => { left[i] = a.wrapping_offset(rows[i].a); });
                for columns in all_columns {
                    let mut right = [b; C];
                    unrolled!(j < C => { right[j] = b.wrapping_offset(columns[j].b); });
                    if !EVEN {
                        prefetcher.issue(quota);
                    }
                    let mut sums = [[[V::zero(); C]; PARTS]; R];
                    if EVEN {
                        if tables.stream_step > 0 {
                            unrolled!(i < R => {
                                let row = c.wrapping_offset(rows[i].c);
                                unrolled!(j < C => {
                                    if (j * size_of::<V>()).is_multiple_of(LINE) {
                                        prefetch::<true>(row.wrapping_offset(columns[j].c));
                                    }
                                });
                                prefetch::<true>(row.wrapping_offset(columns[C - 1].c).wrapping_add(size_of::<V>() - 1));
                            });
                        }
                        for segment in terms.chunks(segment) {
                            prefetcher.issue_inline(quota);
                            add_even_terms(&mut sums, (&left, &right), (tables, segment), &mut stream);
                        }
                    } else if const { R * C * PARTS <= CHAINED_SUMS && AXIS != VectorAxis::Batch as u8 }
                        && let Some(steps) = tables.chained
                    {
                        add_chained_terms::<V, AXIS, PARTS, R, C>(
                            &mut sums,
                            (&left, &right),
                            (steps, leads),
                            terms.len(),
                        );
                    } else if const { can_lead(R * C * PARTS, size_of::<V>()) } && is_led {
                        for &term in terms {
                            ask_ahead::<AXIS, R, C>((&left, &right), term, leads);
                            add_term::<V, AXIS, PARTS, R, C, false>(&mut sums, (&left, &right), term, 0);
                        }
                    } else {
                        for &term in terms {
                            add_term::<V, AXIS, PARTS, R, C, false>(&mut sums, (&left, &right), term, 0);
                        }
                    }
                    if AXIS == VectorAxis::Terms as u8 {
                        for &term in tails {
                            if const { can_lead(R * C * PARTS, size_of::<V>()) } && is_led {
                                ask_ahead::<AXIS, R, C>((&left, &right), term, leads);
                            }
                            add_term::<V, AXIS, PARTS, R, C, true>(&mut sums, (&left, &right), term, repeated);
                        }
                    }
                    let mut tile = [[V::zero(); C]; R];
                    unrolled!(i < R => {
                        unrolled!(j < C => {
                            tile[i][j] = sums[i][0][j];
                            if PARTS == 2 {
                                let real = tile[i][j].mul_add(V::load(signs), V::zero());
                                let swapped = sums[i][PARTS - 1][j].swap_pairs();
                                tile[i][j] = swapped.mul_add(V::load(signs.wrapping_add(SIGN_BYTES)), real);
                            }
                        });
                    });
                    store::<V, AXIS, PARTS, R, C>(&tile, c, (entry, rows, columns), accumulates);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn store<V: Vector, const AXIS: u8, const PARTS: usize, const R: usize, const C: usize>(
    tile: &[[V; C]; R],
    c: *mut u8,
    (entry, rows, columns): (&Index, &[Index; R], &[Index; C]),
    accumulates: bool,
) {
    // SAFETY: the tables address `c`.
    unsafe {
        let columns = *columns;
        if AXIS == VectorAxis::Terms as u8 {
            let mut totals = [[V::zero().sum_pairs(); C]; R];
            let (vectors, flat) = (tile.as_flattened(), totals.as_flattened_mut());
            unrolled!(group < (R * C).div_ceil(4) => {
                let first = 4 * group;
                if first + 2 < R * C {
                    let four = [vectors[first], vectors[first + 1], vectors[first + 2], vectors[(first + 3).min(R * C - 1)]];
                    let sums = if PARTS == 2 { V::sum_four::<true>(four) } else { V::sum_four::<false>(four) };
                    unrolled!(at < 4 => { flat[(first + at).min(R * C - 1)] = sums[at]; });
                } else {
                    unrolled!(at < 2 => {
                        let own = (first + at).min(R * C - 1);
                        flat[own] = if PARTS == 2 { vectors[own].sum::<true>() } else { vectors[own].sum::<false>() };
                    });
                }
            });
            unrolled!(i < R => {
                unrolled!(j < C => {
                    let to = c.wrapping_offset(rows[i].c.wrapping_add(columns[j].c)).cast::<V::Real>();
                    unrolled!(part < PARTS => {
                        let (sum, to) = (totals[i][j][part], to.wrapping_add(part));
                        *to = if accumulates { sum.add(*to) } else { sum };
                    });
                });
            });
        } else if accumulates {
            unrolled!(i < R => {
                let row = c.wrapping_offset(rows[i].c);
                unrolled!(j < C => {
                    let repeated = if AXIS == VectorAxis::Columns as u8 { columns[j].repeated } else { entry.repeated };
                    let to = row.wrapping_offset(columns[j].c);
                    tile[i][j].without_first(repeated).add(V::load(to)).store(to);
                });
            });
        } else {
            unrolled!(i < R => {
                let row = c.wrapping_offset(rows[i].c);
                unrolled!(j < C => { tile[i][j].store(row.wrapping_offset(columns[j].c)); });
            });
        }
    }
}
