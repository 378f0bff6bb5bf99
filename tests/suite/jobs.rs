//! Long runs: ranges of slices, progress, cancellation, several devices and checkpoints.

use std::ops::ControlFlow;

use einfold::{
    DType, Device, Einsum, Error, Operand, Order, Plan, Progress, ResultLayout, Semiring, Tensor, contract_into,
};

use crate::devices::devices;
use crate::reference::{Case, Dice, Oracle};
use crate::slicing::Problem;

/// Has sliced labels of both kinds, and short last slices.
fn problem(dtype: DType, device: &Device) -> (Problem, Plan) {
    let problem = Problem::new("ab,bc,cd->ad", &[&[21, 19], &[19, 23], &[23, 17]], dtype, device);
    let plan = problem.einsum.clone().min_slices(30).plan(&problem.descs(), device).unwrap();
    (problem, plan)
}

fn stop_at(slices: u64) -> impl FnMut(Progress) -> ControlFlow<()> {
    move |at| if at.done >= slices { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

#[test]
fn ranges_of_slices_add_up_to_the_result() {
    for device in devices() {
        let (problem, plan) = problem(DType::F32, &device);
        let mut sum = Tensor::zeros(&[21, 17], DType::F32, &device).unwrap();
        for slices in [0..1, 1..6, 6..19, 19..plan.slices()] {
            let part = plan.job(&problem.inputs()).run_slices(slices).unwrap();
            contract_into("ij->ij", &[&part], 1, 1, &mut sum).unwrap();
        }
        problem.oracle.check(&sum).unwrap();
        assert!(plan.job(&problem.inputs()).run_slices(3..3).is_err());
        assert!(plan.job(&problem.inputs()).run_slices(0..plan.slices() + 1).is_err());
    }
    let (problem, plan) = problem(DType::F16, &Device::cpu());
    assert_eq!(plan.job(&problem.inputs()).run_slices(0..2).unwrap().dtype(), DType::F32);
}

#[test]
fn progress_rises_to_the_total_and_can_cancel() {
    for device in devices() {
        let (problem, plan) = problem(DType::F32, &device);
        let mut seen = Vec::new();
        let watch = |at: Progress| {
            seen.push((at.done, at.total));
            ControlFlow::Continue(())
        };
        problem.oracle.check(&plan.job(&problem.inputs()).progress(watch).run().unwrap()).unwrap();
        assert!(seen.is_sorted() && seen[0].0 == 0 && seen.last() == Some(&(plan.slices(), plan.slices())));
        assert_eq!(plan.job(&problem.inputs()).progress(stop_at(5)).run().unwrap_err(), Error::Cancelled);
    }
}

#[test]
fn several_devices_share_the_slices() {
    let cpus = [Device::cpu(), Device::cpu_with_threads(1).unwrap(), Device::cpu()];
    for dtype in [DType::F32, DType::BF16, DType::I8, DType::Bool] {
        let (problem, plan) = problem(dtype, &cpus[0]);
        let run = |devices: &[Device]| plan.job(&problem.inputs()).devices(devices).run().unwrap();
        problem.oracle.check(&run(&cpus)).unwrap();
        assert_eq!(run(&cpus).to_bytes().unwrap(), run(&cpus[..1]).to_bytes().unwrap());
    }
    for home in devices() {
        let (problem, plan) = problem(DType::F32, &home);
        let result = plan.job(&problem.inputs()).devices(&devices()).run().unwrap();
        assert_eq!(*result.device(), home);
        problem.oracle.check(&result).unwrap();
    }
}

#[test]
fn a_stopped_run_resumes_to_the_same_bits_and_other_operands_are_refused() {
    for device in devices() {
        let folder = tempfile::tempdir().unwrap();
        let (file, unbroken) = (folder.path().join("run"), folder.path().join("unbroken"));
        let (problem, plan) = problem(DType::F32, &device);
        let job = |file| plan.job(&problem.inputs()).checkpoint(file);
        assert_eq!(job(&file).progress(stop_at(12)).run().unwrap_err(), Error::Cancelled);
        assert_eq!(Order::from_checkpoint(&file).unwrap(), Some(plan.order()));

        // The stored order wins over the plan's.
        let (other, mut resumed_at) = (problem.einsum.plan(&problem.descs(), &device).unwrap(), None);
        let watch = |at: Progress| {
            resumed_at.get_or_insert(at.done);
            ControlFlow::Continue(())
        };
        let result = other.job(&problem.inputs()).checkpoint(&file).progress(watch).run().unwrap();
        assert!((10..20).contains(&resumed_at.unwrap()), "{resumed_at:?}");
        problem.oracle.check(&result).unwrap();
        assert_eq!(result.to_bytes().unwrap(), job(&unbroken).run().unwrap().to_bytes().unwrap());

        let zeros = Tensor::zeros(&[21, 19], DType::F32, &device).unwrap();
        let refusal = plan.job(&[&zeros, &problem.tensors[1], &problem.tensors[2]]).checkpoint(&file).run();
        assert!(refusal.unwrap_err().to_string().contains("other operands"));
        let mut bytes = std::fs::read(&file).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        for content in [&bytes[..], &bytes[..bytes.len() - 9], b"notes"] {
            std::fs::write(&file, content).unwrap();
            assert!(matches!(job(&file).run(), Err(Error::Checkpoint { .. })));
            assert_eq!(std::fs::read(&file).unwrap(), content);
        }
        assert!(matches!(job(&folder.path().join("nowhere/run")).run(), Err(Error::Io { .. })));
    }
}

#[test]
fn a_checkpoint_tells_diagonals_apart_and_its_draft_harms_no_other_file() {
    let folder = tempfile::tempdir().unwrap();
    let [file, taken, stale] = ["run", "run.partial", "run.partial.partial"].map(|name| folder.path().join(name));
    std::fs::write(&taken, "notes").unwrap();
    std::fs::write(&stale, &include_bytes!("../fixtures/checkpoint-v1")[..20]).unwrap();
    let cube = Tensor::from_vec((0..8).collect::<Vec<i32>>(), &[2, 2, 2]).unwrap();
    let weights = Tensor::from_vec(vec![1, 10], &[2]).unwrap();
    let run = |expression: &str| {
        let plan = Einsum::parse(expression)?.plan(&[cube.desc(), weights.desc()], &Device::cpu())?;
        plan.job(&[&cube, &weights]).checkpoint(&file).run()?.to_vec::<i32>()
    };
    assert_eq!(run("iij,j->i").unwrap(), [10, 76]);
    assert!(std::fs::read(&taken).unwrap() == b"notes" && !stale.exists());
    for other in ["iji,j->i", "ijj,j->i"] {
        assert!(run(other).unwrap_err().to_string().contains("other diagonals"));
    }
    assert_eq!(run("aab,b->a").unwrap(), [10, 76]);
    std::fs::write(&file, include_bytes!("../fixtures/checkpoint-v1-diagonal")).unwrap();
    assert_eq!(run("iij,j->i").unwrap(), [10, 76]);
}

#[test]
fn a_checkpoint_of_version_1_resumes() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("run");
    let x = Tensor::from_vec((1..=8).collect::<Vec<i32>>(), &[8]).unwrap();
    let plan = Einsum::parse("i,i").unwrap().min_slices(8).plan(&[x.desc(), x.desc()], &Device::cpu()).unwrap();
    std::fs::write(&file, include_bytes!("../fixtures/checkpoint-v1")).unwrap();
    let skips_work = |at: Progress| if at.done == 8 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
    let result = plan.job(&[&x, &x]).checkpoint(&file).progress(skips_work).run().unwrap();
    assert_eq!(result.to_vec::<i32>().unwrap(), [204]);
}

#[test]
fn random_cases_agree_with_the_oracle_when_shared() {
    for device in devices() {
        let (cases, mut ran) = (if device.is_cpu() { 400 } else { 12 }, 0);
        for seed in 0..cases {
            let mut dice = Dice::new(seed, &[]);
            let Case { expression, operands, .. } = Case::draw(&mut dice, 1 << 10);
            let oracle = Oracle::new(&expression, &operands);
            let Ok(tensors) = operands.iter().map(|x| x.to(&device)).collect::<Result<Vec<_>, _>>() else { continue };
            let inputs: Vec<&dyn Operand> = tensors.iter().map(|tensor| tensor as _).collect();
            let einsum = Einsum::parse(&expression).unwrap().min_slices(dice.pick(&[1, 3, 10]));
            let einsum =
                einsum.result_layout(if dice.one_in(4) { ResultLayout::ColumnMajor } else { ResultLayout::RowMajor });
            let einsum = einsum.memory_limit(dice.pick(&[2000, 20_000, 1 << 30]));
            let plan = einsum.plan(&tensors.iter().map(Tensor::desc).collect::<Vec<_>>(), &device);
            match plan.and_then(|plan| plan.job(&inputs).devices(&[device.clone(), Device::cpu()]).run()) {
                Ok(result) => oracle.check(&result).unwrap_or_else(|fault| panic!("seed {seed} on {device}: {fault}")),
                Err(Error::MemoryLimit { limit, needed, .. }) if needed > limit => continue,
                Err(Error::UnsupportedDType { .. }) if !device.is_cpu() => continue,
                Err(error) => panic!("seed {seed} on {device}: {error}"),
            }
            ran += 1;
        }
        assert!(2 * ran > cases, "only {ran} cases ran on {device}");
    }
}

#[test]
fn parts_of_the_result_never_make_a_run_fail_for_its_limit() {
    let (folder, cpus) = (tempfile::tempdir().unwrap(), [Device::cpu()]);
    for (device, dtype) in devices().into_iter().flat_map(|device| [(device.clone(), DType::F16), (device, DType::F32)])
    {
        let problem = Problem::new("ab,bc->ac", &[&[300, 3], &[3, 400]], dtype, &device);
        let einsum = problem.einsum.clone().memory_limit(4 * 300 * 400 - 1);
        let (plan, file) = (
            einsum.plan(&problem.descs(), &device).unwrap(),
            folder.path().join(format!("{}-{dtype}", &device.name()[..3])),
        );
        problem.oracle.check(&plan.job(&problem.inputs()).devices(&cpus).run().unwrap()).unwrap();
        let all =
            || plan.job(&problem.inputs()).checkpoint(&file).run_slices(0..plan.slices()).unwrap().cast(dtype).unwrap();
        // The second time, the slices are those of a stored checkpoint.
        [all(), all()].iter().for_each(|result| problem.oracle.check(result).unwrap());
    }
}

#[test]
fn shared_ranges_are_those_of_one_device_in_any_semiring() {
    for semiring in [Semiring::SumProduct, Semiring::MaxPlus, Semiring::MinPlus] {
        let problem = Problem::new("ab,bc->ac", &[&[5, 7], &[7, 3]], DType::I32, &Device::cpu());
        let plan = problem.einsum.clone().semiring(semiring).min_slices(40).plan(&problem.descs(), &Device::cpu());
        let (plan, cpus) = (plan.unwrap(), [Device::cpu(), Device::cpu()]);
        for slices in [0..1, 3..26, 26..plan.slices()] {
            let part = |devices| plan.job(&problem.inputs()).devices(devices).run_slices(slices.clone()).unwrap();
            assert_eq!(part(&cpus).to_bytes().unwrap(), part(&[]).to_bytes().unwrap(), "{semiring} {slices:?}");
        }
    }
}
