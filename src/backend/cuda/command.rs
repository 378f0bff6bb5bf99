//! Launches and library calls that are ready to be queued.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUstream};
use smallvec::SmallVec;

use super::card::Card;
use super::cublas::Matmul;
use super::kernels::Function;
use super::operation::{Argument, Operation, Persistence};
use super::tensor_map::TensorMap;
use crate::backend::gpu::generic::table::TABLE_BYTES;
use crate::error::Result;
use crate::program::Place;
use crate::types::Scalar;

/// The words of the longest argument list that needs no allocation.
const WORDS: usize = 256;

/// One launch or call, ready to queue.
pub(crate) enum Command {
    Kernel {
        function: Arc<Function>,
        blocks: u32,
        arguments: Vec<Argument>,
        as_structure: bool,
        maps: Option<Box<[Option<TensorMap>]>>,
        table: Box<[u64]>,
    },
    Library(Box<Matmul>),
}

/// Compiles several lists of operations together. A list is `None` if the library refuses its product.
pub(crate) fn prepare(card: &'static Card, operations: Vec<Vec<Operation>>) -> Vec<Result<Option<Vec<Command>>>> {
    let codes = operations.iter().flatten().filter_map(|operation| match operation {
        Operation::Kernel(launch) => Some(&launch.code),
        Operation::Library(_) => None,
    });
    let mut functions = card.kernels.get(&card.context, &codes.collect::<Vec<_>>()).into_iter();
    let _entered = card.context.enter();
    let mut command = |operation: Operation| match operation {
        Operation::Library(gemm) => {
            let matmul = card.library().and_then(|library| Matmul::new(library, *gemm));
            Ok(matmul.map(|matmul| Command::Library(Box::new(matmul))))
        }
        Operation::Kernel(launch) => Ok(functions.next().transpose()?.map(|function| {
            let (as_structure, resident) = (!launch.code.is_tree(), function.resident_blocks);
            let is_persistent = match launch.persistence {
                Persistence::Never => false,
                Persistence::IfAlone => resident <= card.context.hardware.multiprocessors,
                Persistence::Always => true,
            };
            let blocks = if is_persistent { resident.min(launch.blocks) } else { launch.blocks };
            Command::Kernel {
                function,
                blocks: blocks as u32,
                arguments: launch.arguments,
                as_structure,
                maps: launch.maps,
                table: launch.table,
            }
        })),
    };
    let list = |operations: Vec<Operation>| {
        // Every operation takes its function, also after a failure, so that later lists get their own.
        let commands: Vec<Result<Option<Command>>> = operations.into_iter().map(&mut command).collect();
        commands.into_iter().collect()
    };
    operations.into_iter().map(list).collect()
}

impl Command {
    /// # Safety
    /// The context is current, and `address` gives memory that holds every element that the command touches.
    pub unsafe fn queue(
        &self,
        card: &Card,
        address: impl Fn(Place) -> u64,
        scalars: &[Scalar],
        stream: CUstream,
    ) -> Result<()> {
        match self {
            Command::Kernel { function, blocks, arguments, as_structure, maps, table } => {
                let mut words = SmallVec::<[u64; WORDS]>::new();
                words.extend(arguments.iter().map(|argument| match *argument {
                    Argument::Pointer(place) => address(place),
                    Argument::Value(parameter) => parameter.bits(scalars),
                }));
                let (count, first) = (if *as_structure { 1 } else { words.len() }, words.as_mut_ptr());
                let mut pointers = SmallVec::<[*mut c_void; WORDS]>::new();
                pointers.extend((0..count).map(|word| first.wrapping_add(word).cast()));
                let mut descriptors = SmallVec::<[sys::CUtensorMap; 2]>::new();
                descriptors.resize(maps.as_ref().map_or(0, |maps| maps.len()), sys::CUtensorMap { opaque: [0; 16] });
                for (map, descriptor) in maps.iter().flat_map(|maps| maps.iter()).zip(&mut descriptors) {
                    if let Some(map) = map {
                        card.context.check("a tensor map", map.encode(address(map.place), descriptor))?;
                    }
                    pointers.push(ptr::from_mut(descriptor).cast());
                }
                // The driver copies as many bytes as the kernel's table has.
                let mut whole_table;
                if !table.is_empty() {
                    whole_table = [0u64; TABLE_BYTES[1] / 8];
                    whole_table[..table.len()].copy_from_slice(table);
                    pointers.push(whole_table.as_mut_ptr().cast());
                }
                let Function { handle, threads, shared_bytes, .. } = &**function;
                // SAFETY: zero is a valid value of every field.
                let mut early: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
                early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
                early.value.programmaticStreamSerializationAllowed = 1;
                let launch = sys::CUlaunchConfig {
                    gridDimX: *blocks,
                    gridDimY: 1,
                    gridDimZ: 1,
                    blockDimX: *threads,
                    blockDimY: 1,
                    blockDimZ: 1,
                    sharedMemBytes: *shared_bytes,
                    hStream: stream,
                    attrs: &mut early,
                    numAttrs: function.starts_early.into(),
                };
                // SAFETY: the words are the kernel's arguments, and the driver copies them before it returns.
                let status =
                    unsafe { sys::cuLaunchKernelEx(&launch, handle.0, pointers.as_mut_ptr(), ptr::null_mut()) };
                card.context.check(function.name, status)
            }
            Command::Library(matmul) => {
                let gemm = &matmul.gemm;
                let addend = gemm.addend.unwrap_or(gemm.d.place);
                let places =
                    [gemm.a.place, gemm.b.place, addend, gemm.d.place, Place::Workspace(gemm.workspace_offset)];
                // SAFETY: the caller vouches for the context and the memory.
                let queued = unsafe { matmul.queue(places.map(address), scalars, stream) };
                queued.map_err(|log| card.context.failure("cuBLASLt", &log))
            }
        }
    }
}
