//! From tables of problems to their launches.

use std::sync::Arc;

use super::command::prepare;
use super::executable::Compiled;
use super::hardware::Hardware;
use super::operation::{Argument, Code, KernelLaunch, Operation};
use super::{Cuda, tile};
use crate::backend::Executable;
use crate::backend::gpu::block_sparse::{self, Records};
use crate::error::Result;
use crate::program::Program;
use crate::program::block_sparse::{Kind, ProblemTable, Rates, TableProgram};
use crate::types::DType;

/// The launches of one table.
pub(super) fn launches(table: &ProblemTable, records: &mut Records, hardware: &Hardware) -> Vec<KernelLaunch> {
    if table.kind == Kind::Products
        && let Some(launch) = tile::block_sparse::launch(table, records, hardware)
    {
        return vec![launch];
    }
    let portable = records.portable(table, 1).into_iter().map(|launch| {
        let pointers = launch.buffers.into_iter().map(Argument::Pointer);
        let arguments = pointers.chain(launch.parameters.into_iter().map(Argument::Value)).collect();
        KernelLaunch::new(Code::Portable(Box::new(launch.kernel)), launch.blocks, arguments)
    });
    portable.collect()
}

impl Cuda {
    pub(super) fn rates(&self, dtype: DType) -> Rates {
        let model = &self.queue.card.model;
        let tensor_flops = 2.0 * model.hardware.double_rate() * model.hardware.cycles();
        let flops = if model.hardware.fast_f64 { tensor_flops } else { model.limits.flops(dtype) };
        block_sparse::rates(&model.limits, dtype, flops, usize::MAX)
    }

    pub(super) fn tables(&self, program: TableProgram) -> Result<Box<dyn Executable>> {
        let (card, mut records) = (self.queue.card, Records::new(&program));
        let all = program.tables.iter().flat_map(|table| launches(table, &mut records, &card.model.hardware));
        let commands = prepare(card, vec![all.map(Operation::Kernel).collect()]).remove(0)?.unwrap_or_default();
        let sizes = program.arguments.iter().map(|_| program.dtype.size()).chain([records.index_size()]).collect();
        let memory = Program { temporaries: program.temporaries, arenas: program.arenas, ..Program::default() };
        let compiled = Compiled::new(&self.queue, &memory, commands, 0, Vec::new()).with_sizes(sizes);
        records
            .bind(Cuda { queue: Arc::clone(&self.queue), capabilities: self.capabilities.clone() }, Box::new(compiled))
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{assert_compiles, compiler};
    use super::*;
    use crate::program::Place::Argument;
    use crate::program::block_sparse::{Problem, Segment};

    #[test]
    fn every_kind_of_table_compiles_with_narrow_and_wide_indices() {
        let Some(compiler) = compiler() else { return };
        let cases = [(90, DType::C128, 1), (80, DType::F32, 1 << 33), (89, DType::C64, 1 << 33)];
        for (arch, dtype, elements) in cases {
            let (tables, temporaries, arenas) = Default::default();
            let mut records =
                Records::new(&TableProgram { dtype, tables, arguments: vec![elements; 3], temporaries, arenas });
            for kind in [Kind::Sums, Kind::Dots, Kind::Products] {
                let mut table = ProblemTable::new(kind, Argument(0), Some(Argument(1)), Argument(2));
                table.problems.push(Problem { extents: [2, 2, 2, 1], segments: 0..1, ..Problem::default() });
                table.segments.push(Segment { terms: 2, ..Segment::default() });
                let hardware = Hardware::example(arch);
                let [KernelLaunch { code, .. }] = &launches(&table, &mut records, &hardware)[..] else {
                    panic!("not one launch")
                };
                assert!(code.shared_bytes() <= hardware.shared_bytes);
                assert_compiles(&compiler, code, arch);
            }
        }
    }
}
