//! Seeded normal operands. An element is a function of its position, so threads fill a tensor in any order, and the
//! check reads no memory.

use einfold::{DType, Element, Tensor};
use half::{bf16, f16};
use num_complex::{Complex32, Complex64};
use rayon::prelude::*;

use crate::failure::{Failure, Outcome};

/// Drawing from this many values costs a hash and a cached load, a small share of what a logarithm costs.
const TABLE: usize = 1 << 14;

/// Values of mean 0 and variance 1 that one dtype holds exactly.
pub struct Normals {
    dtype: DType,
    table: Vec<Complex64>,
    /// The table's bytes, if the dtype is an 8-bit float, which Rust has no type for.
    codes: Vec<u8>,
}

impl Normals {
    pub fn new(dtype: DType) -> Outcome<Normals> {
        let round: fn(f64) -> f64 = match dtype {
            DType::F16 => |x| f16::from_f64(x).into(),
            DType::BF16 => |x| bf16::from_f64(x).into(),
            DType::F32 | DType::C64 | DType::F8E4M3 | DType::F8E5M2 => |x| (x as f32).into(),
            DType::F64 | DType::C128 => |x| x,
            _ => return Err(Failure::bad_input(format!("operands are normal, so {dtype} cannot hold them"))),
        };
        let mut rng = fastrand::Rng::with_seed(0);
        let mut table = Vec::with_capacity(TABLE);
        while table.len() < TABLE {
            // Box and Muller's transform gives a complex normal; each of its parts has half the variance.
            let z = Complex64::from_polar((-(1.0 - rng.f64()).ln()).sqrt(), std::f64::consts::TAU * rng.f64());
            let z = if dtype.is_complex() { z } else { Complex64::from(z.re * std::f64::consts::SQRT_2) };
            let z = Complex64::new(round(z.re), round(z.im));
            // With each value's negative, the mean is exactly 0, and long sums do not drift.
            table.extend([z, -z]);
        }
        let mut codes = Vec::new();
        if dtype.size() == 1 {
            let rounded = Tensor::from_vec(table.iter().map(|z| z.re).collect(), &[TABLE])?.cast(dtype)?;
            table = rounded.cast(DType::F64)?.to_vec::<f64>()?.into_iter().map(Complex64::from).collect();
            codes = rounded.to_bytes()?;
        }
        Ok(Normals { dtype, table, codes })
    }

    /// The element at row-major `position` of operand number `operand`.
    #[inline]
    pub fn at(&self, operand: usize, position: usize) -> Complex64 {
        self.table[slot(operand, position)]
    }

    /// Operand number `operand`, on the CPU.
    pub fn tensor(&self, operand: usize, shape: &[usize]) -> Outcome<Tensor> {
        match self.dtype {
            DType::F8E4M3 | DType::F8E5M2 => {
                Ok(Tensor::from_bytes(draw(operand, shape, &self.codes)?.as_slice::<u8>()?, shape, self.dtype)?)
            }
            DType::F16 => self.fill(operand, shape, |z| f16::from_f64(z.re)),
            DType::BF16 => self.fill(operand, shape, |z| bf16::from_f64(z.re)),
            DType::F32 => self.fill(operand, shape, |z| z.re as f32),
            DType::F64 => self.fill(operand, shape, |z| z.re),
            DType::C64 => self.fill(operand, shape, |z| Complex32::new(z.re as f32, z.im as f32)),
            _ => self.fill(operand, shape, |z| z),
        }
    }

    fn fill<T: Element>(&self, operand: usize, shape: &[usize], narrow: fn(Complex64) -> T) -> Outcome<Tensor> {
        draw(operand, shape, &self.table.iter().copied().map(narrow).collect::<Vec<T>>())
    }
}

fn draw<T: Element>(operand: usize, shape: &[usize], table: &[T]) -> Outcome<Tensor> {
    let (mut data, len) = (Vec::new(), shape.iter().product());
    data.try_reserve_exact(len).map_err(|_| Failure::Other(format!("there is no memory for operand {operand}")))?;
    let positions = (0..len).into_par_iter().with_min_len(1 << 16);
    positions.map(|position| table[slot(operand, position)]).collect_into_vec(&mut data);
    Ok(Tensor::from_vec(data, shape)?)
}

/// The top bits of SplitMix64's output function.
#[inline]
fn slot(operand: usize, position: usize) -> usize {
    let x = (position as u64 + ((operand as u64 + 1) << 44)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    ((x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB) >> (64 - TABLE.ilog2())) as usize
}
