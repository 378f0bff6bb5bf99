//! Sums of slices on the host. They are merged in place by plain loops, which need no memory of their own.

use std::ptr::NonNull;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::api::transfer::host_exhausted;
use crate::api::{Device, Tensor};
use crate::backend::{Buffer, HostBuffer, Memory};
use crate::error::Result;
use crate::plan::{Block, Scale};
use crate::spec::{TensorDesc, Window};
use crate::types::{DType, Extents, Reducer};

/// `elements · factor · 2^exponent`, row-major and in a compute dtype. It stands for the result, or for one block of it.
pub(super) struct Sum {
    /// Initialised, and used by nothing else.
    buffer: HostBuffer,
    desc: TensorDesc,
    /// 1 in a sum that others are merged into.
    factor: f64,
    pub exponent: i64,
}

/// The real numbers of a compute dtype.
trait Number: Pod {
    fn identity(reducer: Reducer) -> Self;

    /// `scale` is 1 unless floats are summed.
    fn merged(self, other: Self, reducer: Reducer, scale: f64) -> Self;
}

macro_rules! integers {
    ($($rust:ty),*) => {$(
        impl Number for $rust {
            fn identity(reducer: Reducer) -> Self {
                match reducer {
                    Reducer::Min => Self::MAX,
                    Reducer::Max => Self::MIN,
                    _ => 0,
                }
            }

            fn merged(self, other: Self, reducer: Reducer, _: f64) -> Self {
                match reducer {
                    Reducer::Min => self.min(other),
                    Reducer::Max => self.max(other),
                    _ => self.wrapping_add(other),
                }
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($rust:ty),*) => {$(
        impl Number for $rust {
            fn identity(reducer: Reducer) -> Self {
                match reducer {
                    Reducer::Min => Self::INFINITY,
                    Reducer::Max | Reducer::LogSumExp => Self::NEG_INFINITY,
                    _ => 0.0,
                }
            }

            fn merged(self, other: Self, reducer: Reducer, scale: f64) -> Self {
                match reducer {
                    Reducer::Sum | Reducer::Product => (f64::from(self) + f64::from(other) * scale) as Self,
                    _ if self.is_nan() || other.is_nan() => Self::NAN,
                    Reducer::Min => self.min(other),
                    Reducer::LogSumExp if self.is_finite() => self.max(other) + (-(self - other).abs()).exp().ln_1p(),
                    Reducer::Max | Reducer::LogSumExp => self.max(other),
                }
            }
        }
    )*};
}
floats!(f32, f64);

/// The instance of a generic function for the real numbers of `$dtype`.
macro_rules! for_dtype {
    ($function:ident, $dtype:expr) => {
        match $dtype.real() {
            DType::I8 => $function::<i8>,
            DType::I16 => $function::<i16>,
            DType::I32 => $function::<i32>,
            DType::I64 => $function::<i64>,
            DType::Bool | DType::U8 => $function::<u8>,
            DType::U16 => $function::<u16>,
            DType::U32 => $function::<u32>,
            DType::U64 => $function::<u64>,
            DType::F32 => $function::<f32>,
            _ => $function::<f64>,
        }
    };
}

fn clear<T: Number>(bytes: &mut [u8], reducer: Reducer) {
    cast_slice_mut(bytes).fill(T::identity(reducer));
}

fn merge<T: Number>(total: &mut [u8], part: &[u8], reducer: Reducer, scale: f64) {
    for (total, &part) in cast_slice_mut::<u8, T>(total).iter_mut().zip(cast_slice(part)) {
        *total = total.merged(part, reducer, scale);
    }
}

fn power_of_two(exponent: i64) -> f64 {
    (exponent.clamp(-2000, 2000) as f64).exp2()
}

/// Calls `visit` for each contiguous run of `block`, with its offset in a tensor of `strides` whose origin is the
/// block's corner, its offset in the block's own buffer, and its length.
fn runs(block: &Block, strides: &[isize], mut visit: impl FnMut(usize, usize, usize)) {
    let (mut outer, mut length) = (block.shape.len(), 1);
    while outer > 0 && [strides[outer - 1], block.strides[outer - 1]] == [length as isize; 2] {
        outer -= 1;
        length *= block.shape[outer];
    }
    let mut at = Extents::from_elem(0, outer);
    loop {
        let offset = |strides: &[isize]| at.iter().zip(strides).map(|(&at, &stride)| at * stride as usize).sum();
        visit(offset(strides), offset(&block.strides), length);
        let Some(axis) = (0..outer).rfind(|&axis| at[axis] + 1 < block.shape[axis]) else { return };
        at[axis] += 1;
        at[axis + 1..].fill(0);
    }
}

impl Sum {
    /// The exponent of a rescaled sum that is all zeros, below every other.
    pub const ZERO: i64 = i64::MIN / 2;

    /// A sum with unspecified elements.
    pub fn new(desc: &TensorDesc) -> Result<Sum> {
        let bytes = desc.len() * desc.dtype().size();
        let buffer = HostBuffer::initialised(bytes).ok_or_else(|| host_exhausted(bytes))?;
        Ok(Sum { buffer, desc: desc.clone(), factor: 1.0, exponent: 0 })
    }

    /// A sum in the memory of a run's output.
    ///
    /// # Safety
    /// `origin` is aligned, starts the elements of the row-major `desc`, and nothing else uses them while the sum lives.
    pub unsafe fn over(origin: NonNull<u8>, desc: &TensorDesc) -> Sum {
        // SAFETY: the caller's promises. An output need not be initialised, and a slice must.
        unsafe { origin.write_bytes(0, desc.len() * desc.dtype().size()) };
        Sum { buffer: HostBuffer::owned_by(origin, Box::new(())), desc: desc.clone(), factor: 1.0, exponent: 0 }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the buffer has these bytes, initialised, and only this sum uses them.
        unsafe { std::slice::from_raw_parts(self.buffer.as_ptr(), self.desc.len() * self.desc.dtype().size()) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.buffer.as_ptr(), self.desc.len() * self.desc.dtype().size()) }
    }

    /// For a kernel on the host to write.
    pub fn memory(&mut self) -> Memory<'_> {
        Memory::Host(self.buffer.as_ptr())
    }

    /// Lets `write` set the bytes.
    pub fn fill(&mut self, write: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let outcome = write(self.bytes_mut());
        if self.desc.dtype() == DType::Bool {
            self.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        outcome
    }

    /// Becomes the sum of nothing.
    pub fn clear(&mut self, reducer: Reducer, rescaled: bool) {
        for_dtype!(clear, self.desc.dtype())(self.bytes_mut(), reducer);
        (self.factor, self.exponent) = (1.0, if rescaled { Sum::ZERO } else { 0 });
    }

    /// Merges in `part`, which holds `block`. Its corner lies `origin` elements into this sum.
    pub fn merge(&mut self, origin: usize, part: &Sum, block: &Block, reducer: Reducer) {
        if part.exponent > self.exponent {
            self.shift(part.exponent);
        }
        let (desc, scale) = (self.desc.clone(), part.factor * power_of_two(part.exponent - self.exponent));
        let (size, total) = (desc.dtype().size(), self.bytes_mut());
        let reducer = if desc.dtype() == DType::Bool { Reducer::Max } else { reducer };
        let merge = for_dtype!(merge, desc.dtype());
        runs(block, desc.strides(), |to, from, length| {
            let part = &part.bytes()[from * size..][..length * size];
            merge(&mut total[(origin + to) * size..][..length * size], part, reducer, scale);
        });
    }

    /// Scales the floats so that the same sum has this exponent.
    fn shift(&mut self, exponent: i64) {
        // Zeros need no scaling, and neither do the infinities and NaN beside them.
        if self.exponent != Sum::ZERO {
            let scale = power_of_two(self.exponent - exponent).max(f64::MIN_POSITIVE);
            match self.desc.dtype().real() {
                DType::F32 => {
                    cast_slice_mut(self.bytes_mut())
                        .iter_mut()
                        .for_each(|x: &mut f32| *x = (f64::from(*x) * scale) as f32);
                }
                _ => cast_slice_mut(self.bytes_mut()).iter_mut().for_each(|x: &mut f64| *x *= scale),
            }
        }
        self.exponent = exponent;
    }

    /// The largest finite magnitude of the real and imaginary parts of some elements, which are floats.
    fn largest(&self, start: usize, length: usize) -> f64 {
        let size = self.desc.dtype().size();
        let bytes = &self.bytes()[start * size..][..length * size];
        let larger = |top: f64, number: f64| if number.is_finite() { number.abs().max(top) } else { top };
        match self.desc.dtype().real() {
            DType::F32 => cast_slice::<u8, f32>(bytes).iter().copied().map(f64::from).fold(0.0, larger),
            _ => cast_slice(bytes).iter().copied().fold(0.0, larger),
        }
    }

    /// Stands for the elements of `block`, just written, times `scale`. Its exponent is that of the largest.
    pub fn rescale(&mut self, block: &Block, scale: Scale) {
        let mut largest = 0.0f64;
        runs(block, &block.strides, |start, _, length| largest = largest.max(self.largest(start, length)));
        (self.factor, self.exponent) = match power(largest * scale.fraction) {
            Some(power) => (scale.fraction * power_of_two(-power), scale.exponent + power),
            None => (1.0, Sum::ZERO),
        };
    }

    /// Brings the largest real or imaginary part to between 1 and 2. Zeros get the exponent 0.
    pub fn normalise(&mut self) {
        match power(self.largest(0, self.desc.len())) {
            Some(power) => self.shift(self.exponent + power),
            None => self.exponent = 0,
        }
    }

    pub fn strides(&self) -> &[isize] {
        self.desc.strides()
    }

    /// The elements of a sum from [`Sum::new`], on `device`.
    pub fn into_tensor(self, device: &Device) -> Result<Tensor> {
        let (bytes, window) = (self.bytes().len(), Window { desc: self.desc, offset: 0 });
        let home = if device.is_cpu() { device } else { Device::host() };
        Tensor::over(Buffer::Host(self.buffer), bytes, window, home).to(device)
    }
}

/// The power of two of a magnitude that is not 0, within what a factor in f64 can undo.
fn power(magnitude: f64) -> Option<i64> {
    (magnitude > 0.0).then(|| magnitude.log2().floor().clamp(-1000.0, 1000.0) as i64)
}
