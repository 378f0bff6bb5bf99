//! New tensors: constant, counting, random, or joined from others.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};
use std::ops::Range;

use half::{bf16, f16};

use super::contract::copy_of;
use super::{Device, Tensor, contract_into};
use crate::error::{Error, Result};
use crate::plan::check_dtypes;
use crate::spec::TensorDesc;
use crate::types::{DType, Extents, Fp8, Label, Scalar};

impl Tensor {
    /// A row-major tensor of ones.
    ///
    /// # Errors
    /// As for [`Tensor::zeros`].
    pub fn ones(shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
        Tensor::full(shape, 1, dtype, device)
    }

    /// A row-major tensor with `value` everywhere.
    ///
    /// ```
    /// use einfold::{DType, Device, Tensor};
    /// assert_eq!(Tensor::full(&[2], 7, DType::F32, &Device::cpu())?.to_vec::<f32>()?, [7.0, 7.0]);
    /// assert!(Tensor::full(&[2], 300, DType::U8, &Device::cpu()).is_err());
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Tensor::zeros`], and [`Error::UnsupportedDType`] if the dtype cannot hold the value. Floats round.
    pub fn full(shape: &[usize], value: impl Into<Scalar>, dtype: DType, device: &Device) -> Result<Tensor> {
        copy_of(&Tensor::scalar(value.into(), dtype, device)?.broadcast(shape)?)
    }

    /// The identity matrix with `extent` rows.
    ///
    /// # Errors
    /// As for [`Tensor::zeros`].
    pub fn eye(extent: usize, dtype: DType, device: &Device) -> Result<Tensor> {
        generate(&[extent, extent], dtype, device, |at| at.is_multiple_of(extent + 1).into())
    }

    /// A vector of the integers in `range`.
    ///
    /// ```
    /// use einfold::{DType, Device, Tensor};
    /// assert_eq!(Tensor::arange(-1..2, DType::F64, &Device::cpu())?.to_vec::<f64>()?, [-1.0, 0.0, 1.0]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Tensor::full`].
    pub fn arange(range: Range<i64>, dtype: DType, device: &Device) -> Result<Tensor> {
        if !range.is_empty() {
            [range.start, range.end - 1].into_iter().try_for_each(|end| check_holds(dtype, end.into()))?;
        }
        let len = usize::try_from(range.end.max(range.start).abs_diff(range.start)).unwrap_or(usize::MAX);
        generate(&[len], dtype, device, |at| (range.start + at as i64).into())
    }

    /// A row-major tensor of numbers drawn evenly from 0 up to, and without, 1; so is each part of a complex one. A seed
    /// gives the same numbers on every device and in every version.
    ///
    /// # Errors
    /// As for [`Tensor::zeros`], and [`Error::UnsupportedDType`] for integers and bool.
    pub fn random_uniform(shape: &[usize], seed: u64, dtype: DType, device: &Device) -> Result<Tensor> {
        let (mut stream, bits) = (SplitMix(seed), significand_bits(dtype)?);
        generate(shape, dtype, device, |_| {
            Scalar::complex(stream.uniform(bits), if dtype.is_complex() { stream.uniform(bits) } else { 0.0 })
        })
    }

    /// A row-major tensor of normal numbers with mean 0 and variance 1, which the parts of a complex one share. A seed
    /// gives the same numbers on every device; between operating systems their last bit may differ.
    ///
    /// ```
    /// use einfold::{DType, Device, Tensor};
    /// let x = Tensor::random_normal(&[10_000], 7, DType::F64, &Device::cpu())?;
    /// assert!(x.mean(&[0])?.item::<f64>()?.abs() < 0.05);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Tensor::random_uniform`].
    pub fn random_normal(shape: &[usize], seed: u64, dtype: DType, device: &Device) -> Result<Tensor> {
        significand_bits(dtype)?;
        let (mut stream, scale) = (SplitMix(seed), if dtype.is_complex() { FRAC_1_SQRT_2 } else { 1.0 });
        generate(shape, dtype, device, |_| {
            // The Box-Muller transform makes two normal numbers, of which a real dtype keeps the first.
            let radius = scale * (-2.0 * (1.0 - stream.uniform(f64::MANTISSA_DIGITS)).ln()).sqrt();
            let (sin, cos) = (TAU * stream.uniform(f64::MANTISSA_DIGITS)).sin_cos();
            Scalar::complex(radius * cos, radius * sin)
        })
    }

    /// The tensors one after another along `axis`, in a new row-major tensor. Dtypes promote as in NumPy.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// let wider = einfold::Tensor::concat([&a, &a.slice(1, ..1)?], 1)?;
    /// assert_eq!(wider.to_vec::<i32>()?, [1, 2, 1, 3, 4, 3]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::InputCount`] if there is no tensor; [`Error::Axis`]; [`Error::Rank`] and [`Error::Extent`], whose label
    /// is the axis, if the shapes differ elsewhere; [`Error::DeviceMismatch`]; and those of [`Tensor::zeros`].
    pub fn concat<'a>(tensors: impl IntoIterator<Item = &'a Tensor>, axis: usize) -> Result<Tensor> {
        let tensors: Vec<&Tensor> = tensors.into_iter().collect();
        let first = tensors.first().ok_or(Error::InputCount { expected: 1, actual: 0 })?;
        let (mut shape, device) = (Extents::from_slice(first.shape()), first.device());
        let rank = shape.len();
        *shape.get_mut(axis).ok_or(Error::Axis { axis, rank })? = 0;
        for (operand, tensor) in tensors.iter().enumerate() {
            device.check_reaches(tensor.device())?;
            let own = tensor.shape();
            if own.len() != rank {
                return Err(Error::Rank { operand, rank: own.len(), labels: rank });
            }
            if let Some(at) = (0..rank).find(|&at| at != axis && own[at] != shape[at]) {
                let (label, extents) = (Label::Int(at as i64), [shape[at], own[at]]);
                return Err(Error::Extent { label, operands: [0, operand], extents });
            }
            shape[axis] = shape[axis].saturating_add(own[axis]);
        }
        let mut dtypes = tensors.iter().map(|tensor| tensor.dtype());
        let promoted = DType::promote(dtypes.clone());
        let dtype = dtypes.next().filter(|&first| dtypes.all(|other| other == first)).unwrap_or(promoted);
        check_dtypes(device.backend().as_ref(), [dtype].into_iter())?;
        let (mut whole, mut start) = (Tensor::uninitialised(&TensorDesc::new(&shape, dtype)?, device)?, 0);
        for &tensor in &tensors {
            let part = if tensor.dtype() == dtype { tensor.clone() } else { tensor.cast(dtype)? };
            let end = start + part.shape()[axis];
            contract_into("...", &[&part], 1, 0, &mut whole.view_mut()?.slice(axis, start..end)?)?;
            start = end;
        }
        Ok(whole)
    }

    /// A tensor with no axis.
    pub(super) fn scalar(value: Scalar, dtype: DType, device: &Device) -> Result<Tensor> {
        check_holds(dtype, value)?;
        generate(&[], dtype, device, |_| value)
    }
}

/// A row-major tensor that is made on the host, so that every device gets the same bits.
fn generate(shape: &[usize], dtype: DType, device: &Device, mut value: impl FnMut(usize) -> Scalar) -> Result<Tensor> {
    check_dtypes(device.backend().as_ref(), [dtype].into_iter())?;
    let host = if device.is_cpu() { device } else { Device::host() };
    let fill = |bytes: &mut [u8]| {
        bytes.chunks_exact_mut(dtype.size()).enumerate().for_each(|(at, element)| encode(value(at), dtype, element));
        Ok(())
    };
    Tensor::filled(TensorDesc::new(shape, dtype)?, host, fill)?.to(device)
}

#[inline]
fn encode(value: Scalar, dtype: DType, element: &mut [u8]) {
    let ((re, im), whole) = (value.parts(), value.wrapped());
    match dtype {
        DType::Bool | DType::I8 | DType::U8 => element[0] = whole as u8,
        DType::I16 | DType::U16 => element.copy_from_slice(&(whole as u16).to_ne_bytes()),
        DType::I32 | DType::U32 => element.copy_from_slice(&(whole as u32).to_ne_bytes()),
        DType::I64 | DType::U64 => element.copy_from_slice(&whole.to_ne_bytes()),
        DType::F8E4M3 => element[0] = Fp8::E4M3.encode(re),
        DType::F8E5M2 => element[0] = Fp8::E5M2.encode(re),
        DType::F16 => element.copy_from_slice(&f16::from_f64(re).to_ne_bytes()),
        DType::BF16 => element.copy_from_slice(&bf16::from_f64(re).to_ne_bytes()),
        DType::F32 => element.copy_from_slice(&(re as f32).to_ne_bytes()),
        DType::F64 => element.copy_from_slice(&re.to_ne_bytes()),
        DType::C64 => element.copy_from_slice(bytemuck::bytes_of(&[re as f32, im as f32])),
        DType::C128 => element.copy_from_slice(bytemuck::bytes_of(&[re, im])),
    }
}

/// Checks that `dtype` loses no imaginary part, fraction or high bit of `value`.
fn check_holds(dtype: DType, value: Scalar) -> Result<()> {
    let (re, im) = value.parts();
    let spare_bits = || if dtype == DType::Bool { 63 } else { 64 - 8 * dtype.size() };
    let kept = match dtype {
        _ if dtype.real().is_float() => None,
        _ if dtype.is_signed_integer() => Some((((value.wrapped() << spare_bits()) as i64) >> spare_bits()) as f64),
        _ => Some(((value.wrapped() << spare_bits()) >> spare_bits()) as f64),
    };
    if value.fits(dtype) && kept.is_none_or(|kept| kept == re) {
        return Ok(());
    }
    let shown = if im == 0.0 { format!("{re:?}") } else { format!("{re:?}{im:+?}i") };
    Err(Error::UnsupportedDType { dtype, reason: format!("it cannot hold {}", shown.trim_end_matches(".0")) })
}

fn significand_bits(dtype: DType) -> Result<u32> {
    match dtype.real() {
        DType::F8E4M3 => Ok(Fp8::E4M3.fraction_bits + 1),
        DType::F8E5M2 => Ok(Fp8::E5M2.fraction_bits + 1),
        DType::F16 => Ok(f16::MANTISSA_DIGITS),
        DType::BF16 => Ok(bf16::MANTISSA_DIGITS),
        DType::F32 => Ok(f32::MANTISSA_DIGITS),
        DType::F64 => Ok(f64::MANTISSA_DIGITS),
        _ => Err(Error::UnsupportedDType { dtype, reason: "random tensors hold floats or complex numbers".into() }),
    }
}

/// The generator SplitMix64. It is written out here because a crate may change its stream between versions.
struct SplitMix(u64);

impl SplitMix {
    /// A multiple of 2^-`bits` below 1, which a float with so many bits holds exactly.
    fn uniform(&mut self, bits: u32) -> f64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((mixed ^ (mixed >> 31)) >> (64 - bits)) as f64 / (1u64 << bits) as f64
    }
}
