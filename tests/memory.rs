//! The memory that a run really takes, counted at the allocator. Each case has a process of its own, where nothing
//! else allocates and no scratch memory is left over from before.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use einfold::{DType, Device, Einsum, Operand, Tensor};

/// A run's lists of arguments and the thread pool's queues, which no plan counts.
const BOOKKEEPING: usize = 4096;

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
    let Ok(chosen) = std::env::var("EINFOLD_MEMORY_CASE") else {
        for case in 0..cases.len() {
            let mut child = std::process::Command::new(std::env::current_exe().unwrap());
            let output = child.env("EINFOLD_MEMORY_CASE", case.to_string()).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        }
        return;
    };
    let (expression, shapes, dtype, limit) = cases[chosen.parse::<usize>().unwrap()];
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
