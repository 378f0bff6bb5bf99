//! A strided array in plain bytes, which both the oracle and the engine can be given.

use std::fmt;

use einfold::{DType, Device, Tensor};
use half::{bf16, f16};
use num_complex::Complex64;

use super::Dice;

/// An element of any dtype, exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    Integer(i128),
    Complex(Complex64),
}

impl Value {
    pub fn complex(self) -> Complex64 {
        match self {
            // Converting 128 bits takes a call, which the compiler would make for every value.
            Value::Integer(value) => Complex64::from(i64::try_from(value).map_or(value as u64 as f64, |x| x as f64)),
            Value::Complex(value) => value,
        }
    }

    pub fn integer(self) -> i128 {
        match self {
            Value::Integer(value) => value,
            Value::Complex(value) => value.re as i128,
        }
    }

    /// The nearest element of `dtype`, into its bytes. Integers wrap.
    pub fn encode(self, dtype: DType, bytes: &mut [u8]) {
        let Complex64 { re, im } = self.complex();
        match dtype {
            DType::Bool => bytes[0] = u8::from(self.integer() != 0),
            DType::F8E4M3 | DType::F8E5M2 => bytes[0] = nearest_fp8(dtype, re),
            DType::F16 => bytes.copy_from_slice(&f16::from_f64(re).to_le_bytes()),
            DType::BF16 => bytes.copy_from_slice(&bf16::from_f64(re).to_le_bytes()),
            DType::F32 => bytes.copy_from_slice(&(re as f32).to_le_bytes()),
            DType::F64 => bytes.copy_from_slice(&re.to_le_bytes()),
            DType::C64 => bytes.copy_from_slice([re as f32, im as f32].map(f32::to_le_bytes).as_flattened()),
            DType::C128 => bytes.copy_from_slice([re, im].map(f64::to_le_bytes).as_flattened()),
            _ => bytes.copy_from_slice(&self.integer().to_le_bytes()[..dtype.size()]),
        }
    }

    pub fn decode(dtype: DType, bytes: &[u8]) -> Value {
        let bits = bytes.iter().rev().fold(0u128, |bits, &byte| bits << 8 | u128::from(byte));
        let (single, double) = (|bits| f64::from(f32::from_bits(bits as u32)), |bits| f64::from_bits(bits as u64));
        let unused = 128 - 8 * dtype.size();
        Value::Complex(match dtype {
            DType::F8E4M3 | DType::F8E5M2 => fp8(dtype, bits as u8).into(),
            DType::F16 => f16::from_bits(bits as u16).to_f64().into(),
            DType::BF16 => bf16::from_bits(bits as u16).to_f64().into(),
            DType::F32 => single(bits).into(),
            DType::F64 => double(bits).into(),
            DType::C64 => Complex64::new(single(bits), single(bits >> 32)),
            DType::C128 => Complex64::new(double(bits), double(bits >> 64)),
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
                return Value::Integer((bits << unused) as i128 >> unused);
            }
            _ => return Value::Integer(bits as i128),
        })
    }
}

/// The number that the code of an 8-bit float stands for.
fn fp8(dtype: DType, code: u8) -> f64 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0);
    let size = match code & 0x7f {
        _ if dtype == DType::F8E5M2 => f16::from_bits(u16::from(code & 0x7f) << 8).to_f64(),
        0x7f => f64::NAN,
        ..8 => fraction / 64.0,
        _ => (1.0 + fraction) * 2f64.powi(exponent - 7),
    };
    if code >= 0x80 { -size } else { size }
}

/// The code of the 8-bit float nearest to `value`, or of the even one of two; past the last, of infinity or NaN.
fn nearest_fp8(dtype: DType, value: f64) -> u8 {
    let (end, beyond) = if dtype == DType::F8E4M3 { (0x7f, 480.0) } else { (0x7c, 65536.0) };
    let is_past = |code: u8| {
        let tie = fp8(dtype, code).midpoint(if code + 1 == end { beyond } else { fp8(dtype, code + 1) });
        value.abs() > tie || (value.abs() == tie && code % 2 == 1)
    };
    let count = (0..7).rev().fold(0, |count, bit| {
        let more = count + (1 << bit);
        if more <= end && is_past(more - 1) { more } else { count }
    });
    (if value.is_nan() { 0x7f } else { count }) | u8::from(value.is_sign_negative()) << 7
}

/// How elements are drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    /// -1 to 1; integers over their whole range.
    Random,
    /// 1/4 to 3/4, so that nothing cancels; integers 1 to 3.
    Positive,
    /// One 1 in ten, so that a sum of bools is not always true.
    Sparse,
    /// NaN, or for integers a pattern: for elements that must not be read.
    Poison,
}

impl Fill {
    fn draw(self, dtype: DType, rng: &mut fastrand::Rng) -> Value {
        let inexact = dtype.is_float() || dtype.is_complex();
        let mut uniform = |low: f64, width: f64| Complex64::new(low + width * rng.f64(), low + width * rng.f64());
        match (self, inexact) {
            (Fill::Random, true) => Value::Complex(uniform(-1.0, 2.0)),
            (Fill::Random, false) if dtype == DType::Bool => Value::Integer(rng.bool().into()),
            (Fill::Random, false) => Value::Integer(rng.i64(..).into()),
            (Fill::Positive, true) => Value::Complex(uniform(0.25, 0.5)),
            (Fill::Positive, false) => Value::Integer(rng.i128(1..4)),
            (Fill::Sparse, _) => Value::Integer((rng.u8(..10) == 0).into()),
            (Fill::Poison, true) => Value::Complex(Complex64::new(f64::NAN, f64::NAN)),
            (Fill::Poison, false) => Value::Integer(0x5555_5555_5555_5555),
        }
    }
}

/// A window on a buffer. The bytes outside the window hold poison.
#[derive(Clone)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    pub offset: usize,
    pub conjugated: bool,
    pub bytes: Vec<u8>,
}

fn row_major(shape: &[usize]) -> Vec<isize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect()
}

impl Array {
    /// A dense row-major array.
    pub fn dense(shape: &[usize], dtype: DType, fill: Fill, rng: &mut fastrand::Rng) -> Array {
        Array::filled(shape, row_major(shape), [0, 0], dtype, fill, rng)
    }

    /// An array whose axes lie in any order, with gaps, backwards and at an offset. Unless it is `writable`, it may be
    /// broadcast or overlap itself too.
    pub fn scattered(shape: &[usize], dtype: DType, fill: Fill, writable: bool, dice: &mut Dice) -> Array {
        let mut order: Vec<usize> = (0..shape.len()).rev().collect();
        if dice.one_in(2) {
            dice.shuffle(&mut order);
        }
        let (mut strides, mut next) = (vec![0; shape.len()], 1);
        let rarity = 2 * shape.len() + 1;
        for axis in order {
            let step = if dice.one_in(2 * rarity) { dice.between(2, 3) } else { 1 };
            strides[axis] = (next * step) as isize * if dice.one_in(rarity) { -1 } else { 1 };
            if !writable && dice.one_in(rarity) {
                strides[axis] = dice.pick(&[0, 0, 0, 1, -2]);
                continue;
            }
            next *= step * shape[axis].max(1) + if dice.one_in(rarity) { dice.pick(&[1, 3, 4, 8]) } else { 0 };
        }
        let margins = [dice.pick(&[0, 0, 1, 2, 3, 8, 16]), dice.pick(&[0, 0, 1, 5])];
        Array::filled(shape, strides, margins, dtype, fill, &mut dice.rng)
    }

    /// `margins` counts the spare elements before the lowest and after the highest.
    fn filled(
        shape: &[usize],
        strides: Vec<isize>,
        margins: [usize; 2],
        dtype: DType,
        fill: Fill,
        rng: &mut fastrand::Rng,
    ) -> Array {
        let reaches = || shape.iter().zip(&strides).map(|(&extent, stride)| extent.saturating_sub(1) as isize * stride);
        let offset = margins[0] + reaches().map(|reach| reach.min(0).unsigned_abs()).sum::<usize>();
        let capacity = offset + reaches().map(|reach| reach.max(0) as usize).sum::<usize>() + 1 + margins[1];
        let mut poison = vec![0; dtype.size()];
        Fill::Poison.draw(dtype, rng).encode(dtype, &mut poison);
        let bytes = poison.repeat(capacity);
        let mut array = Array { dtype, shape: shape.to_vec(), strides, offset, conjugated: false, bytes };
        for position in array.positions() {
            array.set(position, fill.draw(dtype, rng));
        }
        array
    }

    /// A tensor's elements, fetched from its device.
    pub fn of(tensor: &Tensor) -> einfold::Result<Array> {
        let (dtype, shape, bytes) = (tensor.dtype(), tensor.shape().to_vec(), tensor.to_bytes()?);
        Ok(Array { dtype, strides: row_major(&shape), shape, offset: 0, conjugated: false, bytes })
    }

    /// The same window on a copy of the whole buffer. The tensor shares its storage with no other.
    pub fn to(&self, device: &Device) -> einfold::Result<Tensor> {
        let buffer = Tensor::from_bytes(&self.bytes, &[self.capacity()], self.dtype)?.to(device)?;
        let window = buffer.as_strided(&self.shape, &self.strides, self.offset)?;
        Ok(if self.conjugated { window.conj() } else { window })
    }

    /// The number of elements in the buffer.
    pub fn capacity(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Where each element lies in the buffer, in row-major order.
    pub fn positions(&self) -> Vec<usize> {
        self.shape.iter().zip(&self.strides).fold(vec![self.offset], |outer, (&extent, &stride)| {
            let line = |&start: &usize| (0..extent as isize).map(move |at| start.wrapping_add_signed(at * stride));
            outer.iter().flat_map(line).collect()
        })
    }

    /// The element at `position` in the buffer.
    pub fn get(&self, position: usize) -> Value {
        let size = self.dtype.size();
        match Value::decode(self.dtype, &self.bytes[position * size..][..size]) {
            Value::Complex(value) if self.conjugated => Value::Complex(value.conj()),
            value => value,
        }
    }

    pub fn set(&mut self, position: usize, value: Value) {
        let size = self.dtype.size();
        value.encode(self.dtype, &mut self.bytes[position * size..][..size]);
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Array { dtype, shape, strides, offset, conjugated, .. } = self;
        write!(f, "{}{dtype}{shape:?}:{strides:?}+{offset}", if *conjugated { "conj " } else { "" })
    }
}
