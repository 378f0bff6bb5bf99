//! Runs the runners-up of each portable family, which the cost model picks on other devices and shapes.

pub(crate) mod tiers;

use std::cell::Cell;

use smallvec::SmallVec;

use super::quote::Quote;
use super::{Candidate, Limits};
use crate::program::Group;
use crate::{DType, Device, Einsum, Tensor, contract};

thread_local! {
    /// The family that this thread's plans use wherever it applies, and the rank of the candidate within it.
    pub(super) static PICK: Cell<Option<(&'static str, usize)>> = const { Cell::new(None) };
}

/// Leaves only a quote that the picked family can follow, at a price that no other family and no other lowering beats.
pub(super) fn force_quote(quotes: SmallVec<[Quote; 4]>, group: &Group, limits: &Limits) -> SmallVec<[Quote; 4]> {
    let Some((family, rank)) = PICK.get() else { return quotes };
    let suits = |quote: &&Quote| {
        super::candidates(group, &quote.schedule, limits, 1)
            .first()
            .is_some_and(|candidate| family.contains(candidate.family))
    };
    let suiting: Vec<&Quote> = quotes.iter().filter(suits).collect();
    let Some(mut picked) = suiting.get(rank % suiting.len().max(1)).map(|&quote| quote.clone()) else { return quotes };
    picked.estimate.seconds *= 1e-3;
    smallvec::smallvec![picked]
}

/// Leaves only the picked candidate.
pub(super) fn force(candidates: &mut Vec<Candidate<'_>>) {
    let last = PICK.get().and_then(|(family, _)| candidates.iter().rposition(|c| family.contains(c.family)));
    if let Some(at) = last {
        *candidates = vec![candidates.swap_remove(at)];
    }
}

/// Small whole numbers, whose sums are exact in any order.
fn numbers(rng: &mut fastrand::Rng, shape: &[usize], dtype: DType) -> Tensor {
    let parts = shape.iter().product::<usize>() * dtype.size() / dtype.real().size();
    let bytes = (0..parts).flat_map(|_| match (rng.i8(-1..=1), dtype.real()) {
        (n, DType::F32) => f32::from(n).to_ne_bytes().to_vec(),
        (n, DType::F64) => f64::from(n).to_ne_bytes().to_vec(),
        (n, DType::F16) => half::f16::from(n).to_ne_bytes().to_vec(),
        (n, _) => i64::from(n).to_le_bytes()[..dtype.size()].to_vec(),
    });
    Tensor::from_bytes(&bytes.collect::<Vec<u8>>(), shape, dtype).unwrap()
}

/// Expressions, and extents in the order in which their labels first occur.
const CASES: &[(&str, &[usize])] = &[
    ("abcd->dbca", &[36, 9, 7, 44]),
    ("ab->ba", &[301, 259]),
    ("ij->j", &[2999, 100]),
    ("ij,ij->i", &[3001, 30]),
    ("ij,ji->", &[332, 284]),
    ("ij,j->i", &[19, 70000]),
    ("bi,bj->bij", &[211, 24, 40]),
    ("bij,bjk->bik", &[4099, 3, 3, 3]),
    ("bij,bj->bi", &[1001, 12, 12]),
    ("aibjc,IJij->aIbJc", &[13, 2, 50, 2, 16, 2, 2]),
    ("bt,btd,d->bd", &[6, 150, 136]),
    ("eqid,eqjd,eq->eij", &[203, 8, 8, 3, 8]),
    ("il,jm,kn,elmn->eijk", &[8, 8, 8, 8, 8, 8, 37]),
    ("bi,ij,bj->b", &[777, 32, 32]),
    ("zui,zj,ijk,zu->zuk", &[131, 16, 5, 5, 7]),
    ("awstb,wsSx,xtTy->aSTyb", &[23, 3, 2, 2, 52, 2, 3, 2, 3]),
];

/// The GPUs that are there, and that `EINFOLD_TEST_DEVICES` does not leave out.
pub(crate) fn devices() -> impl Iterator<Item = Device> {
    let listed = |variable: &str, name: &str| std::env::var(variable).ok().map(|list| list.contains(name));
    let names = ["cuda", "wgpu"].into_iter().filter(move |name| listed("EINFOLD_TEST_DEVICES", name) != Some(false));
    names.filter_map(move |name| match name.parse::<Device>() {
        Err(error) if listed("EINFOLD_REQUIRE", name) == Some(true) => panic!("{error}"),
        opened => opened.inspect_err(|error| eprintln!("skipped {name}: {error}")).ok(),
    })
}

#[test]
fn runners_up_agree_with_the_cpu() {
    let picks = [("patch", 0), ("patch", 1), ("patch", 4), ("map reduce", 0), ("map reduce", 3), ("map reduce", 11)];
    for device in &devices().collect::<Vec<_>>() {
        std::thread::scope(|scope| {
            for (seed, cases) in (0..).zip(CASES.chunks(2)) {
                let mut rng = fastrand::Rng::with_seed(seed);
                scope.spawn(move || cases.iter().for_each(|case| drop(check(device, &mut rng, case, &picks))));
            }
        });
    }
}

#[test]
fn a_small_input_that_lies_across_a_large_one_is_summed_in_either_order() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for device in devices() {
        let picks = Vec::from_iter((1..20).step_by(2).map(|rank| ("reduce", rank)));
        assert!(check(&device, rng, &("abc,cb->a", &[18, 136, 128]), &picks).contains(&"reduce"));
    }
}

#[test]
fn a_part_of_a_sum_may_end_anywhere_along_either_factors_rows() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for device in devices() {
        for extents in [[30, 1001, 22, 12], [30, 1024, 16, 12]] {
            let families = check(&device, rng, &("igf,jfg->ij", &extents), &[("simt", 0), ("simt", 2), ("simt", 5)]);
            assert!(families.contains(&"simt"), "{families:?}");
        }
    }
}

/// Small, and on one thread, so that `compute-sanitizer --tool racecheck` can follow it.
#[test]
fn each_portable_family_runs_a_small_case() {
    let cases: [(&str, usize, &str, &[usize]); 9] = [
        ("map", 0, "ab->ba", &[260, 264]),
        ("reduce", 0, "ij->j", &[1999, 36]),
        ("reduce", 0, "ij,j->i", &[3, 24000]),
        ("patch", 0, "ab->ba", &[261, 259]),
        ("patch", 1, "bij,bjk->bik", &[2500, 3, 3, 3]),
        ("patch", 2, "bi,ij,bj->b", &[257, 16, 16]),
        ("patch", 1, "il,jm,kn,elmn->eijk", &[4, 4, 4, 4, 4, 4, 300]),
        ("simt", 0, "ij,jk->ik", &[70, 40, 36]),
        ("simt", 3, "jbi,bkj->ikb", &[300, 3, 17, 12]),
    ];
    let rng = &mut fastrand::Rng::with_seed(1);
    for device in devices() {
        for (family, rank, expression, extents) in cases {
            let families = check(&device, rng, &(expression, extents), &[(family, rank)]);
            assert!(families.contains(&family), "{expression} ran on {families:?}");
        }
        for (shape, axis) in [([5, 700], 1), ([300, 12], 0), ([1, 40_000], 1)] {
            let host = numbers(rng, &shape, DType::F32);
            let both = [host.to(&device).unwrap(), host];
            for k in [1, 8, 40] {
                let [got, want] = both.each_ref().map(|x| x.top_k(k, axis).unwrap().1.to_vec::<i64>().unwrap());
                assert_eq!(got, want, "the first {k} of {shape:?}");
            }
            let [got, want] = both.each_ref().map(|x| x.softmax(axis).unwrap().to_vec::<f32>().unwrap());
            assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-4 * want), "softmax of {shape:?}");
        }
    }
}

/// Runs a case by each of `picks`, and returns the families that the plans used.
fn check(
    device: &Device,
    rng: &mut fastrand::Rng,
    &(expression, extents): &(&str, &[usize]),
    picks: &[(&'static str, usize)],
) -> Vec<&'static str> {
    let terms: Vec<&str> = expression.split("->").next().unwrap().split(',').collect();
    let mut labels: Vec<char> = Vec::new();
    terms.concat().chars().for_each(|label| labels.extend((!labels.contains(&label)).then_some(label)));
    let extent = |label| extents[labels.iter().position(|&other| other == label).unwrap()];
    let mut families = Vec::new();
    for &pick in picks {
        let dtypes = [DType::F32, DType::F32, DType::F64, DType::C64, DType::F16, DType::I8];
        let dtype = rng.choice(dtypes).filter(|&dtype| device.supports(dtype)).unwrap_or(DType::F32);
        let shape = |term: &&str| term.chars().map(extent).collect::<Vec<_>>();
        let host: Vec<Tensor> = terms.iter().map(|term| numbers(rng, &shape(term), dtype)).collect();
        let there: Vec<Tensor> = host.iter().map(|tensor| tensor.to(device).unwrap()).collect();
        let mut want = contract(expression, &host.iter().map(|tensor| tensor as _).collect::<Vec<_>>()).unwrap();

        PICK.set(Some(pick));
        let descs: Vec<_> = there.iter().map(Tensor::desc).collect();
        let plan = Einsum::parse(expression).unwrap().plan(&descs, device).unwrap();
        let inputs: Vec<_> = there.iter().map(|tensor| tensor as _).collect();
        let mut got = plan.run(&inputs).unwrap();
        if rng.bool() && dtype != DType::F16 {
            plan.run_scaled_into(&inputs, &[2.into(), 1.into()], &mut got).unwrap();
            let once = want.clone().to_bytes().map(|bytes| Tensor::from_bytes(&bytes, want.shape(), dtype));
            crate::contract_into("...", &[&once.unwrap().unwrap()], 2, 1, &mut want).unwrap();
        }
        PICK.set(None);
        // The sign of a zero depends on the order of the sum.
        let (got, want) = (got.to_bytes().unwrap(), want.to_bytes().unwrap());
        let zero = |part: &[u8]| {
            !dtype.is_integer() && part.iter().rev().enumerate().all(|(i, &b)| b == 0 || (i, b) == (0, 0x80))
        };
        let mut parts = got.chunks(dtype.real().size()).zip(want.chunks(dtype.real().size()));
        assert!(parts.all(|(a, b)| a == b || (zero(a) && zero(b))), "{expression} in {dtype} by {pick:?}\n{plan}");
        families.extend(plan.families());
    }
    families
}
