//! Buffers and workgroup arrays: moving elements as vectors, and packing the narrow ones.

use smallvec::SmallVec;

use super::{Array, Buffer, Builder, Expr, IntoExpr, Node, Op, Space, Statement, Transfer, Ty, Value};
use crate::program::{Access, Place};
use crate::types::{DType, Fp8};

/// A buffer or a workgroup array. Indices count elements from the origin, and may be negative in a buffer.
///
/// One access moves a power of two of consecutive elements, at an address that is a multiple of their bytes or of 16,
/// whichever is less. More than 16 bytes take several instructions.
#[derive(Clone, Copy)]
pub(crate) struct Memory<'b> {
    pub(super) builder: &'b Builder,
    pub(super) space: Space,
    pub dtype: DType,
}

/// Elements as they lie in memory. Nothing waits for a load until its packet is unpacked.
#[derive(Clone)]
pub(crate) struct Packet<'b> {
    dtype: DType,
    count: usize,
    lanes: SmallVec<[Expr<'b>; 4]>,
}

impl Builder {
    /// The tensor that `access` walks, which must not be a local.
    pub fn tensor(&self, access: &Access) -> Memory<'_> {
        self.buffer(access.place, access.dtype)
    }

    /// A buffer in device memory; asking again gives the same one. It is read-only unless the kernel stores to it.
    pub fn buffer(&self, place: Place, dtype: DType) -> Memory<'_> {
        let launch = &mut self.state.borrow_mut().launch;
        let mut known = launch.buffers.iter().zip(&launch.kernel.buffers);
        let number = known.position(|(&other, buffer)| other == place && buffer.dtype == dtype).unwrap_or_else(|| {
            launch.buffers.push(place);
            launch.kernel.buffers.push(Buffer { dtype, written: false });
            launch.buffers.len() - 1
        });
        Memory { builder: self, space: Space::Global(number), dtype }
    }

    /// A new array in workgroup memory. It takes `Limits::workgroup_size` bytes an element, rounded up to 16 in all.
    pub fn workgroup(&self, dtype: DType, elements: usize) -> Memory<'_> {
        let arrays = &mut self.state.borrow_mut().launch.kernel.arrays;
        arrays.push(Array { dtype, elements });
        Memory { builder: self, space: Space::Workgroup(arrays.len() - 1), dtype }
    }
}

impl<'b> Memory<'b> {
    /// One element. Floats narrower than f32 arrive as f32.
    pub fn get(self, index: impl IntoExpr<'b>) -> Value<'b> {
        self.load(index, 1)[0]
    }

    /// Stores one element, converted to the memory's dtype.
    pub fn set(self, index: impl IntoExpr<'b>, value: Value<'b>) {
        self.store(index, &[value]);
    }

    pub fn load(self, index: impl IntoExpr<'b>, count: usize) -> Vec<Value<'b>> {
        self.load_if(self.builder.boolean(true), index, count)
    }

    /// Zeros where `guard` is false, and then the index may be out of bounds.
    pub fn load_if(self, guard: Expr<'b>, index: impl IntoExpr<'b>, count: usize) -> Vec<Value<'b>> {
        self.fetch(guard, index, count).unpack()
    }

    /// Stores consecutive elements, converted to the memory's dtype.
    pub fn store(self, index: impl IntoExpr<'b>, values: &[Value<'b>]) {
        self.put(index, &Packet::pack(self.dtype, values));
    }

    /// [`Memory::load_if`] without the conversion.
    pub fn fetch(self, guard: Expr<'b>, index: impl IntoExpr<'b>, count: usize) -> Packet<'b> {
        let (b, ty) = (self.builder, Ty::lane(self.dtype));
        let guard = (guard.constant() != Some(1)).then_some(guard.id);
        let mut lanes = SmallVec::new();
        for transfer in self.transfers(b.index(index), count) {
            let load = b.pinned(ty, Node::Load(transfer, guard));
            lanes.extend((0..transfer.bytes.div_ceil(ty.size())).map(|lane| b.pure(ty, Node::Lane(load.id, lane))));
        }
        Packet { dtype: self.dtype, count, lanes }
    }

    /// Stores a packet of the memory's own dtype, bit for bit.
    pub fn put(self, index: impl IntoExpr<'b>, packet: &Packet<'b>) {
        debug_assert_eq!(self.dtype, packet.dtype);
        if let Space::Global(buffer) = self.space {
            self.builder.state.borrow_mut().launch.kernel.buffers[buffer].written = true;
        }
        let vectors = packet.lanes.chunks(16 / Ty::lane(self.dtype).size());
        for (transfer, lanes) in self.transfers(self.builder.index(index), packet.count).zip(vectors) {
            self.builder.push(Statement::Store(transfer, lanes.iter().map(|lane| lane.id).collect()));
        }
    }

    /// Adds 1 to an element of a workgroup array of 32-bit integers, which other threads may do at the same time.
    pub fn count(self, index: Expr<'b>) {
        self.transfers(index, 1).for_each(|transfer| self.builder.push(Statement::Count(transfer)));
    }

    /// An element of integers, as an index.
    pub fn get_index(self, index: impl IntoExpr<'b>) -> Expr<'b> {
        self.get_index_if(self.builder.boolean(true), index)
    }

    /// The same where `guard` holds, else 0.
    pub fn get_index_if(self, guard: Expr<'b>, index: impl IntoExpr<'b>) -> Expr<'b> {
        self.load_if(guard, index, 1)[0].index().cast(self.builder.index_ty())
    }

    pub fn set_index(self, index: impl IntoExpr<'b>, value: Expr<'b>) {
        self.set(index, Value::of_index(value));
    }

    fn transfers(self, index: Expr<'b>, count: usize) -> impl Iterator<Item = Transfer> + 'b {
        debug_assert!(count.is_power_of_two());
        let each = count.min(16 / self.dtype.size());
        let bytes = each * self.dtype.size();
        let split = index.offset().and_then(|(base, constant)| Some((base, constant.constant()?)));
        let (base, offset) = split.filter(|(_, offset)| offset % each as i64 == 0).unwrap_or((index, 0));
        let offsets = (offset..offset + count as i64).step_by(each);
        offsets.map(move |offset| Transfer { space: self.space, index: base.id, offset, bytes })
    }
}

impl<'b> Packet<'b> {
    /// One of its 16-bit elements, bit for bit.
    pub fn half(&self, at: usize) -> Packet<'b> {
        debug_assert_eq!(self.dtype.size(), 2);
        let word = self.lanes[at / 2];
        let lane = if at % 2 == 1 { word >> 16 } else { word & 0xffff };
        Packet { dtype: self.dtype, count: 1, lanes: smallvec::smallvec![lane] }
    }

    /// The elements, each in the dtype in which arithmetic on it is done.
    pub fn unpack(&self) -> Vec<Value<'b>> {
        let (dtype, size) = (self.dtype, self.dtype.size());
        let element = |at: usize| {
            if dtype.is_complex() {
                return Value::complex(self.lanes[2 * at], self.lanes[2 * at + 1]);
            }
            if size >= 4 {
                return Value::real(dtype, self.lanes[at]);
            }
            let (word, shift) = (self.lanes[at * size / 4], at * size % 4 * 8);
            let number = match dtype {
                DType::BF16 if shift == 0 => (word << 16).call(Op::Bitcast, Ty::F32, &[]),
                DType::BF16 => (word & 0xffff_0000usize).call(Op::Bitcast, Ty::F32, &[]),
                DType::F16 => (word >> shift).call(Op::UnpackF16, Ty::F32, &[]),
                DType::F8E4M3 => word.call(Op::UnpackE4m3, Ty::F32, &[word.like(shift / 8)]),
                // An e5m2 is the high byte of an f16.
                DType::F8E5M2 if shift == 0 => (word << 8).call(Op::UnpackF16, Ty::F32, &[]),
                DType::F8E5M2 => ((word >> (shift - 8)) & 0xff00).call(Op::UnpackF16, Ty::F32, &[]),
                DType::Bool => (word & (0xffusize << shift)).cast(Ty::Bool),
                _ => word >> shift,
            };
            Value::real(dtype.accumulator(), number)
        };
        (0..self.count).map(element).collect()
    }

    fn pack(dtype: DType, values: &[Value<'b>]) -> Packet<'b> {
        let parts = values.iter().flat_map(|value| value.convert(dtype).parts());
        let parts: Vec<_> = parts.map(|part| Fp8::of(dtype).map_or(part, |format| fp8_code(format, part))).collect();
        let bits = 8 * dtype.size();
        let word = |parts: &[Expr<'b>]| {
            if dtype.is_float() && bits == 16 {
                let op = if dtype == DType::F16 { Op::PackF16 } else { Op::PackBf16 };
                return parts[0].call(op, Ty::U32, &[parts.get(1).copied().unwrap_or(parts[0].like(0))]);
            }
            let fields = parts.iter().map(|part| part.cast(Ty::U32) & ((1usize << bits) - 1)).enumerate();
            fields.fold(parts[0].builder.integer(Ty::U32, 0), |word, (at, field)| word | (field << (at * bits)))
        };
        let lanes = if bits >= 32 { parts.into() } else { parts.chunks(32 / bits).map(word).collect() };
        Packet { dtype, count: values.len(), lanes }
    }
}

/// [`Fp8::encode`] of an f32.
fn fp8_code(format: Fp8, value: Expr<'_>) -> Expr<'_> {
    let [fraction, bias, overflow, nan] =
        [format.fraction_bits, format.bias, format.overflow, Fp8::NAN].map(|n| n as usize);
    let (bits, dropped) = (value.call(Op::Bitcast, Ty::U32, &[]), 23 - fraction);
    let (size, anchor) = (bits & 0x7fff_ffffusize, format.least() * (1 << 23) as f32);
    let anchored = size.call(Op::Bitcast, Ty::F32, &[]) + value.builder.float(Ty::F32, anchor.into());
    let subnormal = anchored.call(Op::Bitcast, Ty::U32, &[]) - anchor.to_bits() as usize;
    let rounded = (size + ((1usize << (dropped - 1)) - 1) + ((size >> dropped) & 1)) >> dropped;
    let normal = (rounded - ((127 - bias) << fraction)).min(overflow);
    let code = size.lt((128 - bias) << 23).select(subnormal, normal);
    size.le(0x7f80_0000usize).select(code, nan) | ((bits >> 24) & 0x80)
}
