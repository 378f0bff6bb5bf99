//! Tests of how many generic kernels whole plans need when their extents change from call to call. They need no card.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use rustc_hash::FxHashSet;

use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::lock;
use crate::backend::cuda::operation::{Code, Operation};
use crate::backend::cuda::quote::Quote;
use crate::backend::cuda::route::{Allowance, Model};
use crate::backend::{Backend, Binding, Buffer, Capabilities, CompileOptions, Executable, Memory};
use crate::error::Result;
use crate::program::block_sparse::{Rates, TableProgram};
use crate::program::{CostModel, Estimate, Group, Program};
use crate::types::{DType, Scalar};
use crate::{Device, Einsum, TensorDesc};

const MEMORY: usize = 80 << 30;

/// Plans as an H100 does, and notes the kernels instead of compiling them.
struct Counter {
    model: Model,
    capabilities: Capabilities,
    kernels: Mutex<FxHashSet<Code>>,
}

impl Counter {
    fn quote(&self, group: &Group, workspace: usize) -> Option<Quote> {
        self.model.quote(group, Allowance { workspace, library: true })
    }
}

impl CostModel for Counter {
    fn estimate(&self, group: &Group) -> Option<Estimate> {
        self.model.estimate(group, Allowance { workspace: MEMORY / 8, library: true })
    }

    fn seconds(&self, group: &Group) -> f64 {
        let quote = self.model.rough_quote(group, Allowance { workspace: MEMORY / 8, library: true });
        quote.map_or(f64::INFINITY, |quote| quote.estimate.seconds)
    }
}

impl Backend for Counter {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn compile(&self, program: &Program, _: CompileOptions) -> Result<Box<dyn Executable>> {
        for (group, estimate) in program.groups.iter().zip(&program.estimates) {
            for operation in
                self.model.generic(group, &self.quote(group, estimate.workspace).unwrap()).unwrap().operations
            {
                if let Operation::Kernel(launch) = operation {
                    lock(&self.kernels).insert(launch.code);
                }
            }
        }
        Ok(Box::new(Counted))
    }

    fn table_rates(&self, _: DType) -> Rates {
        unreachable!()
    }

    fn compile_tables(&self, _: TableProgram) -> Result<Box<dyn Executable>> {
        unreachable!()
    }

    fn allocate(&self, _: usize) -> Result<Buffer> {
        unreachable!()
    }

    fn upload(&self, _: &[u8]) -> Result<Buffer> {
        unreachable!()
    }

    unsafe fn download(&self, _: Memory<'_>, _: usize, _: &mut [u8]) -> Result<()> {
        unreachable!()
    }

    fn synchronize(&self) -> Result<()> {
        unreachable!()
    }
}

struct Counted;

impl Executable for Counted {
    unsafe fn run_in(&self, _: &[Binding<'_>], _: &[Scalar], _: Option<Binding<'_>>) -> Result<()> {
        unreachable!()
    }
}

fn counter() -> Arc<Counter> {
    let capabilities = Capabilities {
        name: "counter".into(),
        description: String::new(),
        total_memory: MEMORY,
        is_host: false,
        needs_alignment: true,
        unsupported: Vec::new(),
    };
    Arc::new(Counter { model: Model::new(Hardware::example(90)), capabilities, kernels: Mutex::default() })
}

/// The kernels of a thousand plans, each for the shapes that four random extents give.
fn kernels(expression: &str, dtype: DType, extents: Range<usize>, shapes: fn([usize; 4]) -> Vec<Vec<usize>>) -> usize {
    let counter = counter();
    let (device, einsum, mut rng) =
        (Device::new(counter.clone()), Einsum::parse(expression).unwrap(), Rng::with_seed(1));
    for _ in 0..1000 {
        let shapes = shapes(std::array::from_fn(|_| rng.usize(extents.clone())));
        let inputs: Vec<_> = shapes.iter().map(|shape| TensorDesc::new(shape, dtype).unwrap()).collect();
        einsum.plan(&inputs, &device).unwrap();
    }
    lock(&counter.kernels).len()
}

#[test]
fn growing_attention_scores_reuse_kernels() {
    let shapes = |[q, k, ..]: [usize; 4]| vec![vec![8, q, 16, 64], vec![8, k, 16, 64]];
    let counts =
        [256..2048, 200..1200, 129..513].map(|extents| kernels("bqhd,bkhd->bhqk", DType::BF16, extents, shapes));
    assert!(counts.iter().all(|count| (1..=4).contains(count)), "{counts:?}");
}

#[test]
fn changing_bond_dimensions_reuse_kernels() {
    let shapes = |[a, b, c, d]: [usize; 4]| vec![vec![a, b], vec![a, 4, c], vec![b, 4, d]];
    let counts =
        [256..2048, 200..1200, 150..800].map(|extents| kernels("ab,asc,bsd->cd", DType::C128, extents, shapes));
    assert!(counts.iter().all(|count| (1..=4).contains(count)), "{counts:?}");
}

/// Fewer and costlier steps would move less memory than these three apart.
#[test]
fn the_order_whose_steps_all_fuse_is_found() {
    let shapes: [&[usize]; 4] = [&[8, 8], &[8, 8], &[8, 8], &[20_000, 8, 8, 8]];
    let inputs = shapes.map(|shape| TensorDesc::new(shape, DType::F64).unwrap());
    let plan = Einsum::parse("il,jm,kn,elmn->eijk").unwrap().plan(&inputs, &Device::new(counter())).unwrap();
    assert_eq!(plan.families().len(), 1, "{plan}");
}
