//! Lists the prebuilt kernels, checks the files against that list, and makes them again:
//!
//! ```text
//! EINFOLD_UPDATE_SNAPSHOTS=1 cargo test --lib prebuilt -- --ignored
//! ```
//!
//! That needs the version of NVRTC that `.ci/requirements.txt` names.

use rayon::prelude::*;

use super::{FILES, checksum, image, records};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::nvrtc::Compiler;
use crate::backend::cuda::operation::Code;
use crate::backend::cuda::quote::tensor_schedule;
use crate::backend::cuda::route::Model;
use crate::backend::cuda::tests::step;
use crate::backend::cuda::tile::{self, Math};
use crate::backend::gpu::Schedule;
use crate::backend::gpu::generic::Calls;
use crate::program::{Place, Step};
use crate::types::DType::{self, *};
use crate::types::Precision;

/// `expression` with every extent the same. `dtypes` are those of the inputs and then that of the output.
fn typed(expression: &str, extent: usize, dtypes: &[DType]) -> Step {
    let extents: Vec<_> =
        "ijk".chars().filter(|&label| expression.contains(label)).map(|label| (label, extent)).collect();
    let mut step = step(expression, &extents, dtypes[0]);
    for (number, (access, &dtype)) in step.accesses_mut().zip(dtypes).enumerate() {
        (access.place, access.dtype) = (Place::Argument(number), dtype);
    }
    step
}

/// The kernels for sums of products of up to four tensors of one floating-point dtype. Steps on 16-bit tensors also meet
/// f32, in partial sums and intermediates.
fn kernels(arch: u32) -> Vec<Code> {
    const MATRICES: &str = "ij,jk->ik";
    /// Matrices with this side need indices of 64 bits.
    const WIDE: usize = 1 << 16;
    let (Model { hardware, limits, .. }, mut calls) = (Model::new(Hardware::example(arch)), Calls::default());
    let mut portable = |step: Step| calls.step(&step, &Schedule::sequential(&step), &limits).unwrap();
    let loops = |dtypes: &[DType], output| typed(&(vec!["ij"; dtypes.len() - 1].join(",") + output), 64, dtypes);
    let mut products = vec![Step { precision: Precision::Tf32, ..typed(MATRICES, 64, &[F32; 3]) }];
    for dtype in [F16, BF16, F32, F64, C64, C128] {
        (1..=3).for_each(|inputs| portable(loops(&vec![dtype; inputs + 1], "->ij")));
        (1..=4).for_each(|inputs| portable(loops(&vec![dtype; inputs + 1], "->i")));
        portable(typed(MATRICES, 64, &[dtype; 3]));
        for [rows, columns] in [[4096, 2], [2, 4096], [1 << 30, 4], [4, 1 << 30]] {
            portable(step(MATRICES, &[('i', rows), ('j', 2), ('k', columns)], dtype));
        }
        products.extend([32, 64, WIDE].map(|side| typed(MATRICES, side, &[dtype; 3])));
    }
    for half in [F16, BF16] {
        for count in [2, 3] {
            for mask in 1..(1 << count) - 1 {
                portable(loops(&(0..count).map(|at| [half, F32][mask >> at & 1]).collect::<Vec<_>>(), "->i"));
            }
        }
        portable(typed(MATRICES, 64, &[half, half, F32]));
    }
    products.extend([[F16, F32, F16], [F32, F16, F16], [F32, F32, F16]].map(|dtypes| typed(MATRICES, 64, &dtypes)));

    let mut kernels: Vec<_> = calls.calls.into_iter().map(|call| Code::Generic(Box::new(call.signature))).collect();
    let mma = |step: &Step, math| tile::generic::launch(step, (math, &tensor_schedule(step, math)), None, &hardware);
    kernels.extend(products.iter().map(|step| mma(step, tile::math(step, &hardware).unwrap()).unwrap().0.code));
    let long = typed(MATRICES, 1024, &[F32; 3]);
    if tile::bf16x3::Bf16x3::new(&long, 0, &hardware).is_some() {
        kernels.extend([Code::Bf16x3, mma(&long, Math::Bf16x3).unwrap().0.code]);
    }
    kernels
}

#[test]
fn the_files_hold_the_kernels_as_they_are_generated_now() {
    for (major, file) in FILES {
        let keys = kernels(10 * major).into_iter().map(|code| checksum(code.source().as_bytes()));
        assert!(keys.eq(records(file).map(|(key, _)| key)), "a generic kernel has changed; see {}", file!());
    }
}

#[test]
#[ignore = "needs the version of NVRTC that made the files"]
fn the_files_hold_what_nvrtc_makes() {
    let compiler = Compiler::load(13).unwrap();
    for arch in FILES.map(|(major, _)| 10 * major) {
        let compile =
            |code: Code| (compiler.compile(code.name(), &code.source(), &format!("sm_{arch}")).unwrap(), code);
        let compiled: Vec<_> = kernels(arch).into_par_iter().map(compile).collect();
        if std::env::var_os("EINFOLD_UPDATE_SNAPSHOTS").is_none() {
            for (made, code) in compiled {
                assert!(image(&code.source(), arch) == Some(made), "{code:?} differs for sm_{arch}");
            }
            continue;
        }
        let mut file = Vec::new();
        for (made, code) in compiled {
            let packed = miniz_oxide::deflate::compress_to_vec_zlib(&made, 10);
            file.extend(checksum(code.source().as_bytes()).to_le_bytes());
            file.extend((packed.len() as u32).to_le_bytes());
            file.extend(packed);
        }
        std::fs::write(format!("{}/src/backend/cuda/prebuilt/sm_{arch}.bin", env!("CARGO_MANIFEST_DIR")), file)
            .unwrap();
    }
}
