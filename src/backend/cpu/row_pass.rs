//! Reduces dense rows, each to one element, with vectors along the rows.

use std::marker::PhantomData;

use super::cache::LINE;
use super::isa::{Isa, Routine};
use super::number::Number;
use super::prefetch::{LEAD_BYTES, prefetch};
use crate::types::{DType, Reducer};

/// `pass(to, from, rows, len)` reduces `rows` rows of `len` elements. `to` may be `from`, but overlaps it no other way.
pub(super) type RowPass = unsafe fn(*mut u8, *const u8, usize, usize);

/// The bytes of the partial results: four vectors, which hide the latency of a merge.
const LANE_BYTES: usize = 128;

trait Merge {
    type Element: Copy;
    const IDENTITY: Self::Element;
    fn merge(first: Self::Element, second: Self::Element) -> Self::Element;
}

struct Reduce<M, const LANES: usize>(PhantomData<M>);

impl<M: Merge, const LANES: usize> Routine<*mut u8, *const u8, usize, usize> for Reduce<M, LANES> {
    #[inline(always)]
    unsafe fn run(to: *mut u8, from: *const u8, rows: usize, len: usize) {
        let mut from = from.cast::<M::Element>();
        for row in 0..rows {
            let mut lanes = [M::IDENTITY; LANES];
            macro_rules! take {
                ($width:expr) => {
                    for (at, lane) in lanes[..$width].iter_mut().enumerate() {
                        // SAFETY: the widths that are taken add up to the row's length.
                        *lane = M::merge(*lane, unsafe { from.add(at).read() });
                    }
                    from = from.wrapping_add($width);
                };
            }
            // Each time that the lanes are folded in half, they take as much of the rest of the row as they cover.
            macro_rules! fold {
                ($($width:literal)*) => {$(
                    if $width < LANES {
                        for at in 0..$width {
                            lanes[at] = M::merge(lanes[at], lanes[at + $width]);
                        }
                        if len & $width != 0 {
                            take!($width);
                        }
                    }
                )*};
            }
            let ask = |from: *const M::Element| {
                (0..LANE_BYTES)
                    .step_by(LINE)
                    .for_each(|line| prefetch::<true>(from.cast::<u8>().wrapping_add(LEAD_BYTES + line)));
            };
            ask(from);
            for _ in 0..len / LANES {
                ask(from.wrapping_add(LANES));
                take!(LANES);
            }
            fold!(64 32 16 8 4 2 1);
            // SAFETY: there is room for each row's result, which overwrites nothing that is still to be read.
            unsafe { to.cast::<M::Element>().add(row).write(lanes[0]) };
        }
    }
}

/// Bools merge in any order, so the compiler vectorises a plain loop.
struct Any;

impl Routine<*mut u8, *const u8, usize, usize> for Any {
    #[inline(always)]
    unsafe fn run(to: *mut u8, from: *const u8, rows: usize, len: usize) {
        for row in 0..rows {
            // SAFETY: the row has `len` elements, and its result overwrites nothing that is still to be read.
            unsafe { to.add(row).write((0..len).fold(0, |any, at| any | from.add(row * len + at).read()).min(1)) }
        }
    }
}

/// The pass for this dtype and reducer, if there is one.
pub(super) fn reduce(isa: Isa, dtype: DType, reducer: Reducer) -> Option<RowPass> {
    macro_rules! pass {
        ($T:ty, $identity:expr, $merge:ident) => {{
            struct Local;
            impl Merge for Local {
                type Element = $T;
                const IDENTITY: $T = $identity;
                #[inline(always)]
                fn merge(first: $T, second: $T) -> $T {
                    Number::$merge(first, second)
                }
            }
            isa.compiled::<Reduce<Local, { LANE_BYTES / size_of::<$T>() }>, _, _, _, _>()
        }};
    }
    // Adding minus zero changes nothing, not even a zero's sign.
    Some(match (reducer, dtype) {
        (Reducer::Sum, DType::F32) => pass!(f32, -0.0, add),
        (Reducer::Sum, DType::F64) => pass!(f64, -0.0, add),
        (Reducer::Min, DType::F32) => pass!(f32, f32::INFINITY, least),
        (Reducer::Min, DType::F64) => pass!(f64, f64::INFINITY, least),
        (Reducer::Max, DType::F32) => pass!(f32, f32::NEG_INFINITY, greatest),
        (Reducer::Max, DType::F64) => pass!(f64, f64::NEG_INFINITY, greatest),
        (Reducer::Sum | Reducer::Max, DType::Bool) => isa.compiled::<Any, _, _, _, _>(),
        _ => return None,
    })
}
