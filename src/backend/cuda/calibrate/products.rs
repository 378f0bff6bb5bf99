//! Random products of two tensors, with any order of axes.

use fastrand::Rng;

use crate::backend::gpu::tune::dense_step;
use crate::program::Step;
use crate::types::DType::{self, *};
use crate::types::Precision;

/// 16-bit products have the most ways to be tiled, and are drawn most often.
const DTYPES: [DType; 10] = [BF16, BF16, BF16, F16, F32, F32, F32, F64, C64, C128];

/// The smallest product has this share of the most bytes.
const LEAST_SHARE: f64 = 1.0 / 32.0;

/// An extent that is as likely to be in one octave as in another. A round one has at most two set bits.
fn extent(rng: &mut Rng, octaves: f64, is_round: bool) -> usize {
    let any = (1.0 + rng.f64() * octaves).exp2() as usize;
    if is_round { any & (3 << (any.ilog2() - 1)) } else { any }
}

/// A product's description and its step, unless the draw has too few bytes or more than `most_bytes`.
pub(super) fn random(rng: &mut Rng, most_bytes: usize) -> Option<(String, Step)> {
    let dtype = *rng.choice(&DTYPES)?;
    // Of the axes in each role: the batch, the rows, the columns and the sum.
    let counts = [rng.usize(0..5) / 2, rng.usize(1..4), rng.usize(0..4), rng.usize(1..4)];
    let roles: Vec<usize> = (0..4).flat_map(|role| std::iter::repeat_n(role, counts[role])).collect();
    let (octaves, all_round) = (if roles.len() <= 4 { 13.0 } else { 9.0 }, rng.u8(..3) == 0);
    let mut draw = |_| {
        let is_round = all_round || rng.u8(..3) == 0;
        extent(rng, octaves, is_round)
    };
    let extents: Vec<usize> = roles.iter().map(&mut draw).collect();
    // Each tensor has the axes of every role but one.
    let terms = [2, 1, 3].map(|lacked| {
        let mut axes: Vec<usize> = (0..roles.len()).filter(|&axis| roles[axis] != lacked).collect();
        rng.shuffle(&mut axes);
        axes
    });
    let elements: f64 = terms.iter().map(|axes| axes.iter().map(|&axis| extents[axis] as f64).product::<f64>()).sum();
    if !(LEAST_SHARE..=1.0).contains(&(elements * dtype.size() as f64 / most_bytes as f64)) {
        return None;
    }
    let precision = if dtype == F32 && rng.u8(..6) == 0 { Precision::Tf32 } else { Precision::Full };
    let label = |&axis: &usize| char::from(b'a' + axis as u8);
    let [a, b, result] = terms.each_ref().map(|axes| axes.iter().map(label).collect::<String>());
    let sizes: String =
        extents.iter().enumerate().map(|(axis, extent)| format!(" {}={extent}", label(&axis))).collect();
    let name = format!("{a},{b}->{result}{sizes} {dtype}{}", if precision == Precision::Tf32 { " tf32" } else { "" });
    Some((name, Step { precision, ..dense_step(&terms, &extents, dtype) }))
}
