//! The elements that follow a header, in either byte order.

use std::io::{self, Read, Write};

use bytemuck::Pod;
use einfold::{DType, Element, Tensor, TensorDesc};
use half::{bf16, f16};
use num_complex::{Complex32, Complex64};

use super::unreadable;
use crate::failure::{Failure, Outcome};

/// Memory is touched, and a device is read, this many bytes at a time.
const CHUNK: usize = 4 << 20;

/// Reads a row-major tensor from `source`, which has at most `available` bytes left.
pub fn read(source: &mut dyn Read, available: u64, desc: &TensorDesc, big_endian: bool) -> Outcome<Tensor> {
    let needed = desc.len() * desc.dtype().size();
    if needed as u64 > available {
        return Err(Failure::bad_input(format!(
            "it is truncated: {desc} takes {needed} bytes, and {available} follow"
        )));
    }
    let read = match desc.dtype() {
        DType::Bool | DType::U8 => read_as::<u8>,
        DType::U16 => read_as::<u16>,
        DType::U32 => read_as::<u32>,
        DType::U64 => read_as::<u64>,
        DType::I8 => read_as::<i8>,
        DType::I16 => read_as::<i16>,
        DType::I32 => read_as::<i32>,
        DType::I64 => read_as::<i64>,
        DType::F16 => read_as::<f16>,
        DType::BF16 => read_as::<bf16>,
        DType::F32 => read_as::<f32>,
        DType::F64 => read_as::<f64>,
        DType::C64 => read_as::<Complex32>,
        _ => read_as::<Complex64>,
    };
    let tensor = read(source, desc, big_endian)?;
    if desc.dtype() == DType::Bool {
        return Ok(Tensor::from_bytes(tensor.as_slice()?, desc.shape(), DType::Bool)?);
    }
    Ok(tensor)
}

fn read_as<T: Element + Pod>(source: &mut dyn Read, desc: &TensorDesc, big_endian: bool) -> Outcome<Tensor> {
    let mut data = Vec::<T>::new();
    data.try_reserve_exact(desc.len()).map_err(|_| Failure::Other(format!("there is no memory for {desc}")))?;
    while data.len() < desc.len() {
        let start = data.len();
        data.resize(desc.len().min(start + CHUNK / size_of::<T>()), T::default());
        let bytes = bytemuck::cast_slice_mut(&mut data[start..]);
        source.read_exact(bytes).map_err(unreadable)?;
        swap_unless_native(bytes, T::DTYPE, big_endian);
    }
    Ok(Tensor::from_vec(data, desc.shape())?)
}

/// Writes the elements in row-major order, little-endian.
pub fn write(sink: &mut dyn Write, tensor: &Tensor) -> io::Result<()> {
    let (len, step) = (tensor.desc().len(), CHUNK / tensor.dtype().size());
    let flat = tensor.contiguous().and_then(|dense| dense.reshape(&[len])).map_err(io::Error::other)?;
    for start in (0..len).step_by(step) {
        let chunk = flat.slice(0, start..len.min(start + step));
        let mut bytes = chunk.and_then(|chunk| chunk.to_bytes()).map_err(io::Error::other)?;
        swap_unless_native(&mut bytes, tensor.dtype(), false);
        sink.write_all(&bytes)?;
    }
    Ok(())
}

fn swap_unless_native(bytes: &mut [u8], dtype: DType, big_endian: bool) {
    if big_endian != cfg!(target_endian = "big") {
        let part = if dtype.is_complex() { dtype.size() / 2 } else { dtype.size() };
        bytes.chunks_exact_mut(part).for_each(<[u8]>::reverse);
    }
}
