//! What can be checked of sweeps with no card: which family runs them, and that their kernels compile.

use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::operation::Code;
use crate::backend::cuda::route::Model;
use crate::backend::cuda::tests::{PLENTY, assert_compiles, codes, compiler};
use crate::program::formula::{Draft, Policy};
use crate::program::{CostModel, Estimate, Group, lower};
use crate::spec::TensorDesc;
use crate::spec::formula::{Request, Settings};
use crate::syntax::formula::Formula;
use crate::types::DType;

const ATTENTION: &str =
    "O[h,q,d] = sum[k](softmax[k](where(k <= q, sum[d](Q[h,q,d] * K[h,k,d]) * 0.125, -inf)) * V[h,k,d])";

impl CostModel for Model {
    fn estimate(&self, group: &Group) -> Option<Estimate> {
        self.quote(group, PLENTY).map(|quote| quote.estimate)
    }
}

/// The kernels of a formula's sweeps, or of those of its gradients with respect to `wanted`.
fn kernels(text: &str, shapes: &[(&str, &[usize])], dtype: DType, wanted: &[&str]) -> Vec<Code> {
    let gradients = Vec::from_iter((!wanted.is_empty()).then(|| wanted.iter().map(|name| name.to_string()).collect()));
    let request = Request {
        syntax: Formula::parse(text).unwrap().into(),
        settings: Settings { gradients, ..Settings::default() },
    };
    let tensors: Vec<_> =
        shapes.iter().map(|(name, shape)| (name.to_string(), TensorDesc::new(shape, dtype).unwrap())).collect();
    let mut draft = Draft::new(&request.bind(&tensors).unwrap(), Default::default()).unwrap();
    draft.order_products(&|_| Ok(crate::order::Objective::time_on_a_core(8.0))).unwrap();
    let families = draft.find_sweeps(true);
    draft.adopt(families.iter());
    let model = Model::new(Hardware::example(90));
    let policy =
        Policy { is_host: false, most_reads: model.most_reads(), prologues: true, holds: None, remakes: false };
    let program = lower(draft.finish(policy).graph, &model).unwrap();
    let routes = program
        .groups
        .iter()
        .filter(|group| group.is_sweep())
        .map(|group| model.route(group, &model.quote(group, PLENTY).unwrap()));
    routes.flat_map(|route| codes(&model, &route.unwrap())).collect()
}

fn attention(length: usize, width: usize, wanted: &[&str]) -> Vec<Code> {
    let shapes = ["Q", "K", "V", "O'"].map(|name| (name, [40, length, width]));
    let shapes: Vec<_> =
        shapes[..3 + usize::from(!wanted.is_empty())].iter().map(|(name, shape)| (*name, &shape[..])).collect();
    kernels(ATTENTION, &shapes, DType::BF16, wanted)
}

#[test]
fn one_kernel_serves_every_length_until_its_sums_are_banked() {
    let first = attention(1000, 128, &[]);
    assert!(matches!(first[..], [Code::Sweep(_)]));
    assert!([1001, 4096, 65_536].into_iter().all(|length| attention(length, 128, &[]) == first));
    let banked = attention(65_537, 128, &[]);
    assert!(banked != first && attention(1 << 20, 128, &[]) == banked);
}

#[test]
fn each_kind_of_sweep_compiles() {
    let Some(compiler) = compiler() else { return };
    let biased = "O[i,q,d] = sum[k](softmax[k](sum[d](Q[i,q,d] * K[i,k,d]) + B[q,k]) * V[i,k,d])";
    let nearest = "best[n] = argmin[c](sum[d](C[c,d]**2) - 2 * sum[d](X[n,d] * C[c,d]))";
    let gated = "Y[t,f] = silu(sum[m](X[t,m] * G[m,f])) * sum[m](X[t,m] * U[m,f])";
    let heads = &[500, 512, 32][..];
    let all = [
        attention(4096, 128, &[]),
        attention(4096, 128, &["Q", "K", "V"]),
        kernels(biased, &[("Q", heads), ("K", heads), ("V", heads), ("B", &[512, 512])], DType::F16, &[]),
        kernels(
            "Z[t] = logsumexp[v](sum[m](X[t,m] * W[m,v]))",
            &[("X", &[8192, 768]), ("W", &[768, 50_000])],
            DType::BF16,
            &[],
        ),
        attention(4096, 48, &["V"]),
        attention(100_000, 128, &[]),
        kernels(gated, &[("X", &[8192, 768]), ("G", &[768, 3072]), ("U", &[768, 3072])], DType::BF16, &[]),
        kernels(nearest, &[("X", &[100_000, 30]), ("C", &[1000, 30])], DType::BF16, &[]),
        kernels(nearest, &[("X", &[100_000, 32]), ("C", &[1000, 32])], DType::F32, &[]),
    ]
    .concat();
    all.iter().for_each(|code| assert_compiles(&compiler, code, 90));
    let count = |name: &str| all.iter().filter(|code| code.name() == name).count();
    assert_eq!([super::ENTRY, "sweep"].map(count), [13, 1]);
    assert!(count("sweep_merge") > 0 && count("generic_loops") == 2);
}
