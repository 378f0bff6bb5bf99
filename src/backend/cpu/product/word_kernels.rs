//! The micro-kernels of [`super::words`], by AVX-512's `vpdpbusd` and `vdpbf16ps`.

use std::arch::x86_64::*;

use super::catalogue::KernelSet;
use super::microkernel::{Index, Operands, Region, Tables, VectorAxis, ask_ahead, can_lead};
use super::vector::Vector;
use crate::types::DType;

const ALONG_COLUMNS: u8 = VectorAxis::Columns as u8;
const ALONG_TERMS: u8 = VectorAxis::Terms as u8;

/// One instruction that adds the products of words to sums. Vectors of integers are held as those of f32, bit for bit.
///
/// # Safety
/// The methods need the instruction.
trait Dot {
    /// Whether the sign bits of `A`'s bytes are flipped, since the instruction takes one signed and one unsigned factor.
    /// That adds one number to each byte, so a tile's sums start without that number's products with `B`.
    const FLIPS: bool = false;

    unsafe fn add_products(sums: __m512, a: __m512, b: __m512) -> __m512;
    unsafe fn add(x: __m512, y: __m512) -> __m512;
    /// The bits of the sum of all lanes.
    unsafe fn total(sums: __m512) -> u32;
}

/// Bytes, by whether those of `A` and those of `B` are signed.
struct Bytes<const A: bool, const B: bool>;

impl<const A: bool, const B: bool> Dot for Bytes<A, B> {
    const FLIPS: bool = A == B;

    #[inline(always)]
    unsafe fn add_products(sums: __m512, a: __m512, b: __m512) -> __m512 {
        // SAFETY: the caller has the instruction.
        unsafe {
            let (sums, a, b) = (_mm512_castps_si512(sums), _mm512_castps_si512(a), _mm512_castps_si512(b));
            _mm512_castsi512_ps(if B { _mm512_dpbusd_epi32(sums, a, b) } else { _mm512_dpbusd_epi32(sums, b, a) })
        }
    }

    #[inline(always)]
    unsafe fn add(x: __m512, y: __m512) -> __m512 {
        // SAFETY: the caller has AVX-512.
        unsafe { _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(x), _mm512_castps_si512(y))) }
    }

    #[inline(always)]
    unsafe fn total(sums: __m512) -> u32 {
        // SAFETY: the caller has AVX-512.
        unsafe { _mm512_reduce_add_epi32(_mm512_castps_si512(sums)) as u32 }
    }
}

struct Bf16;

impl Dot for Bf16 {
    #[inline(always)]
    unsafe fn add_products(sums: __m512, a: __m512, b: __m512) -> __m512 {
        // SAFETY: the caller has the instruction, and any 64 bytes are a vector of either type.
        unsafe {
            let [a, b]: [__m512bh; 2] = std::mem::transmute([a, b]);
            _mm512_dpbf16_ps(sums, a, b)
        }
    }

    #[inline(always)]
    unsafe fn add(x: __m512, y: __m512) -> __m512 {
        // SAFETY: the caller has AVX-512.
        unsafe { _mm512_add_ps(x, y) }
    }

    #[inline(always)]
    unsafe fn total(sums: __m512) -> u32 {
        // SAFETY: the caller has AVX-512.
        unsafe { _mm512_reduce_add_ps(sums).to_bits() }
    }
}

/// Adds all terms to `sums`. `left` gives the vector of `A` for a row and a term's offset, and `ask` prefetches for a term.
#[inline(always)]
unsafe fn add_terms<D: Dot, const R: usize, const C: usize>(
    mut sums: [[__m512; C]; R],
    tables: &Tables,
    right: &[*const u8; C],
    left: impl Fn(usize, isize) -> __m512,
    ask: impl Fn([isize; 2]),
) -> [[__m512; C]; R] {
    // SAFETY: the tables address the operands, and the caller has the instruction.
    unsafe {
        for (terms, repeated) in [(&tables.terms[..], None), (&tables.tails[..], Some(tables.repeated))] {
            for &[a, b] in terms {
                ask([a, b]);
                let mut columns = [__m512::zero(); C];
                for j in 0..C {
                    let whole = __m512::load(right[j].wrapping_offset(b));
                    columns[j] = if let Some(bytes) = repeated { whole.without_first(bytes) } else { whole };
                }
                for (i, sums) in sums.iter_mut().enumerate() {
                    let row = if let Some(bytes) = repeated { left(i, a).without_first(bytes) } else { left(i, a) };
                    for j in 0..C {
                        sums[j] = D::add_products(sums[j], row, columns[j]);
                    }
                }
            }
        }
    }
    sums
}

/// Covers a region with tiles of `R` rows and `C` columns. The lanes run along the terms if `TERMS`, and else along the
/// columns. Words may lie at any address.
///
/// # Safety
/// As for [`super::microkernel::multiply`].
#[inline(always)]
unsafe fn multiply<D: Dot, const TERMS: bool, const R: usize, const C: usize>(
    tables: &Tables,
    region: &Region,
    &Operands { a, b, c, accumulates, prefetcher }: &Operands<'_, '_>,
) {
    let all_rows: &[[Index; R]] = tables.rows[region.rows.clone()].as_chunks().0;
    let all_columns: &[[Index; C]] = tables.columns[region.columns.clone()].as_chunks().0;
    let (leads, is_led) = (tables.leads, tables.leads != [0; 2]);
    // SAFETY: as the caller vouches.
    unsafe {
        let (signs, quota) = (_mm512_castsi512_ps(_mm512_set1_epi8(i8::MIN)), prefetcher.quota(region.cycles));
        for (entry, columns) in tables.batch.iter().flat_map(|entry| all_columns.iter().map(move |own| (entry, own))) {
            let right = columns.map(|column| b.wrapping_offset(entry.b + column.b));
            let mut first = [__m512::zero(); C];
            if D::FLIPS {
                let ask = |term| {
                    if is_led {
                        ask_ahead::<ALONG_COLUMNS, 1, C>((&[a], &right), term, leads)
                    }
                };
                let [excesses] = add_terms::<D, 1, C>([first], tables, &right, |_, _| signs, ask);
                for (sum, excess) in first.iter_mut().zip(excesses) {
                    *sum = _mm512_castsi512_ps(_mm512_sub_epi32(_mm512_setzero_si512(), _mm512_castps_si512(excess)));
                }
            }
            for rows in all_rows {
                prefetcher.issue(quota);
                let left = rows.map(|row| a.wrapping_offset(entry.a + row.a));
                let sums = add_terms::<D, R, C>(
                    [first; R],
                    tables,
                    &right,
                    #[inline(always)]
                    |i, term| {
                        let from = left[i].wrapping_offset(term);
                        let words = if TERMS {
                            __m512::load(from)
                        } else {
                            _mm512_set1_ps(from.cast::<f32>().read_unaligned())
                        };
                        if D::FLIPS { _mm512_xor_ps(words, signs) } else { words }
                    },
                    #[inline(always)]
                    |term| match const { can_lead(R * C, size_of::<__m512>()) } && is_led {
                        true if TERMS => ask_ahead::<ALONG_TERMS, R, C>((&left, &right), term, leads),
                        true => ask_ahead::<ALONG_COLUMNS, R, C>((&left, &right), term, leads),
                        false => {}
                    },
                );
                for i in 0..R {
                    for j in 0..C {
                        let (sum, to) = (sums[i][j], c.wrapping_offset(entry.c + rows[i].c + columns[j].c));
                        if TERMS {
                            let old = if accumulates { _mm512_maskz_loadu_ps(1, to.cast()) } else { __m512::zero() };
                            to.cast::<u32>().write(D::total(D::add(sum, old)));
                        } else if accumulates {
                            D::add(sum.without_first(columns[j].repeated), __m512::load(to)).store(to);
                        } else {
                            sum.store(to);
                        }
                    }
                }
            }
        }
    }
}

macro_rules! entry {
    ($name:ident, $features:literal) => {
        #[target_feature(enable = $features)]
        unsafe fn $name<D: Dot, const TERMS: bool, const R: usize, const C: usize>(
            tables: &Tables,
            region: &Region,
            operands: &Operands<'_, '_>,
        ) {
            // SAFETY: the caller keeps the kernel's contract.
            unsafe { multiply::<D, TERMS, R, C>(tables, region, operands) }
        }
    };
}
entry!(vnni, "avx512f,avx512dq,avx512vnni");
entry!(bf16, "avx512f,avx512dq,avx512bf16");

/// The kernels for one instruction. None has its lanes along the batch.
macro_rules! set {
    ($entry:ident, $dot:ty, $cycles:expr) => {
        KernelSet {
            bytes: size_of::<__m512>(),
            cycles: $cycles,
            stacks: [
                set!(@ $entry, $dot, false, [1: 6 1, 2: 6 1, 3: 6 1, 4: 6 2 1]),
                &[],
                set!(@ $entry, $dot, true, [1: 4 1, 2: 4 1]),
            ],
            even: &[],
        }
    };
    (@ $entry:ident, $dot:ty, $terms:literal, [$($columns:literal: $($rows:literal)*),*]) => {
        &[$(&[$(($rows, $entry::<$dot, $terms, $rows, $columns>)),*]),*]
    };
}

/// By whether `A` and `B` are signed. Flipping signs takes one more instruction for every four.
static BYTES: [[KernelSet; 2]; 2] = [
    [set!(vnni, Bytes<false, false>, 0.625), set!(vnni, Bytes<false, true>, 0.5)],
    [set!(vnni, Bytes<true, false>, 0.5), set!(vnni, Bytes<true, true>, 0.625)],
];
/// AMD's processors run `vdpbf16ps` as often as a multiply-add of f32, and Intel's much less often.
static AMD_BF16: KernelSet = set!(bf16, Bf16, 0.5);
static INTEL_BF16: KernelSet = set!(bf16, Bf16, 2.0);

/// The kernels for `A` and `B` of these dtypes, if this processor, which has AVX-512, has their instruction too.
pub(super) fn find(dtypes: [DType; 2]) -> Option<&'static KernelSet> {
    match dtypes {
        [a @ (DType::I8 | DType::U8), b @ (DType::I8 | DType::U8)] if is_x86_feature_detected!("avx512vnni") => {
            Some(&BYTES[usize::from(a == DType::I8)][usize::from(b == DType::I8)])
        }
        // Only AMD's processors have SSE4a.
        [DType::BF16, DType::BF16] if is_x86_feature_detected!("avx512bf16") => {
            Some(if is_x86_feature_detected!("sse4a") { &AMD_BF16 } else { &INTEL_BF16 })
        }
        _ => None,
    }
}
