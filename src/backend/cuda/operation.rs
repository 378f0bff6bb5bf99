//! What a route through a group queues, before anything is compiled.

use super::gemm::Gemm;
use super::tensor_map::TensorMap;
use super::{sweep, tile};
use crate::backend::gpu::generic::Signature;
use crate::backend::gpu::kernel::Kernel;
use crate::backend::gpu::{Launch, Parameter, print};
use crate::program::Place;

/// A kernel, as the key of the cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Code {
    Portable(Box<Kernel>),
    Tile(Box<tile::Spec>),
    Patch(Box<tile::patch::Signature>),
    Bf16x3,
    Sweep(Box<sweep::Source>),
    Generic(Box<Signature>),
    GenericMma(tile::generic::Signature),
    BlockSparse(tile::block_sparse::Signature),
}

impl Code {
    pub fn name(&self) -> &'static str {
        match self {
            Code::Portable(kernel) => kernel.name,
            Code::Tile(_) => tile::ENTRY,
            Code::Patch(_) => tile::patch::ENTRY,
            Code::Bf16x3 => tile::bf16x3::ENTRY,
            Code::Sweep(_) => sweep::ENTRY,
            Code::Generic(signature) => signature.template().kernel.name,
            Code::GenericMma(_) => tile::generic::ENTRY,
            Code::BlockSparse(_) => tile::block_sparse::ENTRY,
        }
    }

    pub fn source(&self) -> String {
        match self {
            Code::Portable(kernel) => print::cuda::source(kernel),
            Code::Tile(spec) => tile::source(spec),
            Code::Patch(signature) => signature.source(),
            Code::Bf16x3 => tile::bf16x3::source(),
            Code::Sweep(source) => source.text(),
            Code::Generic(signature) => print::cuda::source(&signature.template().kernel),
            Code::GenericMma(signature) => signature.source(),
            Code::BlockSparse(signature) => signature.source(),
        }
    }

    pub fn threads(&self) -> usize {
        match self {
            Code::Portable(kernel) => kernel.threads,
            Code::Tile(spec) => spec.threads(),
            Code::Patch(signature) => signature.threads,
            Code::Bf16x3 => tile::bf16x3::THREADS,
            Code::Sweep(source) => source.threads,
            Code::Generic(signature) => signature.template().kernel.threads,
            Code::GenericMma(_) => tile::generic::THREADS,
            Code::BlockSparse(_) => tile::block_sparse::THREADS,
        }
    }

    pub fn shared_bytes(&self) -> usize {
        match self {
            Code::Portable(kernel) => print::cuda::shared_bytes(kernel),
            Code::Tile(spec) => spec.shared_bytes(),
            Code::Patch(signature) => signature.shared_bytes,
            Code::Bf16x3 => 0,
            Code::Sweep(source) => source.shared_bytes,
            Code::Generic(signature) => print::cuda::shared_bytes(&signature.template().kernel),
            Code::GenericMma(signature) => signature.shared_bytes(),
            Code::BlockSparse(signature) => signature.shared_bytes(),
        }
    }

    /// Whether it was printed from a kernel tree. Such a kernel takes its arguments one by one, and the others as one
    /// structure.
    pub fn is_tree(&self) -> bool {
        matches!(self, Code::Portable(_) | Code::Generic(_))
    }

    /// Whether it uses instructions that only the exact architecture has.
    pub fn is_specific(&self) -> bool {
        matches!(self, Code::Tile(spec) if spec.is_specific()) || matches!(self, Code::Sweep(_))
    }
}

/// One word of a kernel's arguments.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Argument {
    Pointer(Place),
    Value(Parameter),
}

/// When a launch starts only the blocks that the card holds at once, each of which then takes several work items.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Persistence {
    Never,
    /// If each block has a multiprocessor to itself.
    IfAlone,
    Always,
}

#[derive(Clone, Debug)]
pub(crate) struct KernelLaunch {
    pub code: Code,
    pub blocks: usize,
    pub persistence: Persistence,
    pub arguments: Vec<Argument>,
    /// More arguments, if the kernel uses the tensor memory accelerator. It ignores one that is missing.
    pub maps: Option<Box<[Option<TensorMap>]>>,
    /// One more argument of a generic kernel: its table as words, without the zeros at its end.
    pub table: Box<[u64]>,
}

impl KernelLaunch {
    pub fn new(code: Code, blocks: usize, arguments: Vec<Argument>) -> KernelLaunch {
        KernelLaunch { code, blocks, persistence: Persistence::Never, arguments, maps: None, table: Box::default() }
    }

    /// The launch of a kernel tree, where `place` tells what each of its buffers stands for.
    pub fn of_tree(launch: Launch, place: impl Fn(Place) -> Place) -> KernelLaunch {
        let pointers = launch.buffers.into_iter().map(|buffer| Argument::Pointer(place(buffer)));
        let arguments = pointers.chain(launch.parameters.into_iter().map(Argument::Value)).collect();
        let is_wide = launch.kernel.index.size() == 8;
        let own = KernelLaunch::new(Code::Portable(Box::new(launch.kernel)), launch.blocks, arguments);
        if launch.table.is_empty() { own } else { own.with_table(&launch.table, is_wide) }
    }

    /// The launch with a table whose entries have 64 bits if `is_wide`, else 32.
    pub fn with_table(self, entries: &[i64], is_wide: bool) -> KernelLaunch {
        let used = entries.iter().rposition(|&entry| entry != 0).map_or(1, |last| last + 1).next_multiple_of(2);
        let word = |entries: &[i64]| match *entries {
            [low, high] => u64::from(low as u32) | (high as u64) << 32,
            _ => entries[0] as u64,
        };
        KernelLaunch { table: entries[..used].chunks(if is_wide { 1 } else { 2 }).map(word).collect(), ..self }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Operation {
    Kernel(KernelLaunch),
    Library(Box<Gemm>),
}
