//! The memory that a run really takes, counted at the allocator. Each case has a process of its own, where nothing
//! else allocates and no scratch memory is left over from before.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::ControlFlow::{Break, Continue};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use einfold::{BlockDesc, BlockStructure, DType, Device, Einsum, Operand, Tensor};

/// A run's lists of arguments and the thread pool's queues, which no plan counts.
const BOOKKEEPING: usize = 4096;

/// The same for block-sparse tensors, where each thread also has tables of offsets.
const TABLE_BOOKKEEPING: usize = 64 << 10;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), SeqCst) + layout.size(), SeqCst);
        // SAFETY: the caller's promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), SeqCst);
        // SAFETY: the caller's promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// In the process of one case, its number. Otherwise runs such a process of `test` for each case.
fn own_case(test: &str, cases: usize) -> Option<usize> {
    const VARIABLE: &str = "EINFOLD_MEMORY_CASE";
    let own = std::env::var(VARIABLE).ok().map(|case| case.parse().unwrap());
    for case in (0..cases).filter(|_| own.is_none()) {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child.arg(test).env(VARIABLE, case.to_string()).output().unwrap();
        let log = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && log.contains("1 passed"), "case {case}: {log}");
    }
    own
}

#[test]
fn a_run_stays_within_the_limit_and_the_plans_own_figure() {
    let cases: [(&str, &[&[usize]], DType, usize); 6] = [
        ("abc,cfd,dbe,efa->", &[&[23; 3][..]; 4], DType::F64, 400_000),
        ("abc,cfd,dbe,efa->", &[&[29; 3][..]; 4], DType::F16, 500_000),
        ("ab,cbe,ae->ac", &[&[1009, 61], &[19, 61, 61], &[1009, 61]], DType::F64, 1_200_000),
        ("ij,jk->ik", &[&[500, 700], &[700, 300]], DType::BF16, 100_000),
        ("(ab,bc),(cd,de),ef->af", &[&[200, 20], &[20, 200], &[200, 20], &[20, 900], &[900, 9]], DType::C64, 700_000),
        ("abc,cfd,dbe,efa->", &[&[23; 3][..]; 4], DType::F32, usize::MAX),
    ];
    let Some(case) = own_case("a_run_stays", cases.len()) else { return };
    let (expression, shapes, dtype, limit) = cases[case];
    let device = Device::cpu();
    let tensors: Vec<Tensor> = shapes.iter().map(|shape| Tensor::zeros(shape, dtype, &device).unwrap()).collect();
    let inputs: Vec<&dyn Operand> = tensors.iter().map(|tensor| tensor as &dyn Operand).collect();
    let descs: Vec<_> = tensors.iter().map(Tensor::desc).collect();
    let plan = Einsum::parse(expression).unwrap().memory_limit(limit).plan(&descs, &device).unwrap();
    let mut result = Tensor::zeros(plan.output_desc().shape(), dtype, &device).unwrap();
    let before = LIVE.load(SeqCst);
    PEAK.store(before, SeqCst);
    plan.run_into(&inputs, &mut result).unwrap();
    let measured = PEAK.load(SeqCst) - before;
    assert!(measured > 0, "the case needs no memory:\n{plan}");
    assert!(measured <= limit && measured <= plan.peak_memory() + BOOKKEEPING, "{measured} bytes for\n{plan}");

    // A helper thread allocates when it starts, which may be after the first run has ended.
    let is_free = |_| {
        let before = ALLOCATIONS.load(SeqCst);
        plan.run_into(&inputs, &mut result).unwrap();
        ALLOCATIONS.load(SeqCst) == before
    };
    assert!(plan.slices() > 1 || (0..20).any(is_free), "a warm run allocates:\n{plan}");
}

#[test]
fn a_block_sparse_run_stays_within_the_limit() {
    let Some(case) = own_case("a_block_sparse_run", 2) else { return };
    let (dtype, limit) = [(DType::F64, 600_000), (DType::F16, 900_000)][case];
    let structure = BlockStructure::from_charges(&[[9, 14, 11, 7]; 3], &[[0, 1, 0, 1]; 3], &[2], &[0]).unwrap();
    let values = Tensor::zeros(&[structure.elements()], dtype, &Device::cpu()).unwrap();
    let descs = vec![BlockDesc::new(&structure, values.desc()).unwrap(); 4];
    let plan =
        Einsum::parse("abc,cfd,dbe,efa->").unwrap().memory_limit(limit).plan_blocks(&descs, values.device()).unwrap();
    let before = LIVE.load(SeqCst);
    PEAK.store(before, SeqCst);
    plan.run(&[&values as &dyn Operand; 4]).unwrap();
    let measured = PEAK.load(SeqCst) - before;
    assert!(plan.peak_memory() <= limit && measured > limit / 4, "{measured} bytes for\n{plan}");
    assert!(measured <= plan.peak_memory() + TABLE_BOOKKEEPING, "{measured} bytes for\n{plan}");
}

/// The result is ten times the limit, and each operand more than the limit.
#[test]
fn shared_checkpointed_and_rescaled_runs_stay_within_the_limit() {
    const LIMIT: usize = 400_000;
    let Some(case) = own_case("shared_checkpointed", 5) else { return };
    // Zeros would leave freed blocks in the pool, from which the run could take without being counted.
    let a = Tensor::from_vec(vec![0.5f32; 1000 * 120], &[1000, 120]).unwrap();
    let (b, device) = (a.permute(&[1, 0]).unwrap(), Device::cpu_with_threads(1).unwrap());
    let einsum = Einsum::parse("ij,jk->ik").unwrap().memory_limit(LIMIT).rescale(case == 4);
    let plan = einsum.plan(&[a.desc(), b.desc()], &device).unwrap();
    let (folder, devices) = (tempfile::tempdir().unwrap(), [device.clone(), device]);
    let (job, file) = (plan.job(&[&a, &b]), folder.path().join("run"));
    let mut output = Tensor::from_vec(vec![0f32; 1000 * 1000], &[1000, 1000]).unwrap();

    let before = LIVE.load(SeqCst);
    PEAK.store(before, SeqCst);
    let (result, exponent) = match case {
        0 => (job.devices(&devices).run().unwrap(), 0),
        1 => (job.checkpoint(&file).run().unwrap(), 0),
        2 => job.devices(&devices[..1]).run_into(&mut output).map(|()| (output, 0)).unwrap(),
        3 => {
            let stop = |at: einfold::Progress| if at.done > at.total / 2 { Break(()) } else { Continue(()) };
            assert!(job.checkpoint(&file).progress(stop).run_into(&mut output).is_err());
            plan.job(&[&a, &b]).checkpoint(&file).run_into(&mut output).map(|()| (output, 0)).unwrap()
        }
        _ => job.run_rescaled().unwrap(),
    };
    let measured = PEAK.load(SeqCst) - before - if matches!(case, 2 | 3) { 0 } else { 4 * result.desc().len() };
    assert!(measured <= LIMIT * if case == 0 { devices.len() } else { 1 }, "{measured} bytes for\n{plan}");
    assert!(result.as_slice::<f32>().unwrap().iter().all(|&x| (x * 2f32.powi(exponent as i32) - 30.0).abs() < 1e-4));
}

#[test]
fn slicing_a_long_network_takes_memory_in_proportion_to_it() {
    const OPERANDS: i64 = 60_000;
    let Some(case) = own_case("slicing_a_long", 2) else { return };
    let chain: Vec<[i64; 2]> = (0..OPERANDS).map(|at| [at, at + 1]).collect();
    let einsum = Einsum::from_labels(&chain, None).unwrap().max_elements(2);
    let in_a_row: Vec<[usize; 2]> =
        (1..OPERANDS as usize).map(|at| [if at == 1 { 0 } else { OPERANDS as usize + at - 2 }, at]).collect();
    let einsum = if case == 0 { einsum } else { einsum.ssa_path(&in_a_row) };
    let order = einsum.find_order(&vec![[2, 2]; chain.len()]).unwrap();
    assert!(order.log2_size() <= 1.0 && (case == 0 || order.log2_slices() == 1.0));
    assert!(PEAK.load(SeqCst) < 3000 * chain.len(), "{} bytes", PEAK.load(SeqCst));
}

#[test]
fn a_run_in_the_callers_memory_takes_none_of_its_own() {
    let Some(case) = own_case("a_run_in_the_callers", 2) else { return };
    let (dtype, slices) = [(DType::F64, 1), (DType::F16, 50)][case];
    let (device, x) =
        (Device::cpu_with_threads(1).unwrap(), Tensor::from_bytes(&vec![0; 8000 * dtype.size()], &[20; 3], dtype));
    let (x, einsum) = (x.unwrap(), Einsum::parse("abc,cfd,dbe,efg->ag").unwrap().min_slices(slices));
    let plan = einsum.plan(&vec![x.desc(); 4], &device).unwrap();
    let mut result = Tensor::from_bytes(&vec![0; 400 * dtype.size()], &[20, 20], dtype).unwrap();
    let mut workspace = Tensor::from_vec(vec![0u8; plan.workspace_bytes()], &[plan.workspace_bytes()]).unwrap();
    let before = LIVE.load(SeqCst);
    PEAK.store(before, SeqCst);
    plan.run_with_workspace(&[&x as &dyn Operand; 4], &[], &mut result, &mut workspace).unwrap();
    assert!(PEAK.load(SeqCst) - before < 1024 && plan.workspace_bytes() > BOOKKEEPING, "{plan}");
}

#[test]
fn the_plan_cache_keeps_its_bound_and_a_plan_is_kilobytes() {
    const PLANS: usize = 600;
    const BOUND: usize = 1 << 20;
    let Some(_) = own_case("the_plan_cache", 1) else { return };
    let (device, ones) = (Device::cpu(), Tensor::from_vec(vec![1f32; 40 * 40], &[40, 40]).unwrap());
    // The bytes that stay allocated after so many calls, each with shapes of its own.
    let held = |calls: usize| {
        for call in 0..calls {
            let [a, b] = [2 + call % 30, 2 + call / 30].map(|rows| ones.slice(0, ..rows).unwrap());
            einfold::contract("ij,jk,lk->il", &[&a, &ones, &b]).unwrap();
        }
        LIVE.load(SeqCst)
    };
    device.set_plan_cache_bytes(0);
    let empty = held(PLANS);
    device.set_plan_cache_bytes(usize::MAX);
    let unbounded = held(PLANS) - empty;
    assert!((2 * BOUND..PLANS * (16 << 10)).contains(&unbounded), "{unbounded} bytes for {PLANS} plans");
    device.set_plan_cache_bytes(BOUND);
    let bounded = held(PLANS) - empty;
    assert!((BOUND / 2..BOUND * 5 / 4).contains(&bounded), "{bounded} bytes");
}
