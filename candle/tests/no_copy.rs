//! Counts the bytes that a contraction allocates, in a process of its own.
#![cfg(feature = "candle-0-11")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_core::{DType, Device, Result, Tensor};

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_strided_operand_is_not_copied_and_the_result_is_allocated_once() -> Result<()> {
    let view = Tensor::ones((1024, 1030), DType::F32, &Device::Cpu)?.narrow(1, 3, 1024)?.t()?;
    let before = ALLOCATED.load(Relaxed);
    let squares = einfold_candle::einsum("ij,ij->ij", &[&view, &view])?;
    let allocated = ALLOCATED.load(Relaxed) - before;
    assert!((4 << 20..6 << 20).contains(&allocated), "{allocated} bytes");
    assert_eq!(squares.sum_all()?.to_scalar::<f32>()?, 1024.0 * 1024.0);
    Ok(())
}
