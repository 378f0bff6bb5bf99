//! What the toolkit's property tests share, and the tests of tensors on several devices.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use einfold::{Binary, DType, Device, Error, Mirrored, Tensor, contract_into};
use num_complex::Complex64;

use crate::devices::{devices, setting};
use crate::reference::{Array, Dice, Value};

pub type Checked<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Runs `count` seeded cases on the CPU and a quarter of them on each GPU, where every case compiles kernels.
/// `EINFOLD_TEST_CASES` replaces a count of 150 on all, and scales the others.
/// A case may fail only for a dtype that its device lacks.
pub fn for_seeds(count: u64, case: impl Fn(&Device, &mut Dice) -> Checked + Sync) {
    let mut failures = Vec::new();
    for device in devices() {
        let usual = if device.is_cpu() { count } else { count.div_ceil(4) };
        let count = setting("EINFOLD_TEST_CASES").map_or(usual, |cases| (cases * count).div_ceil(150));
        let (first, next) = (setting("EINFOLD_TEST_SEED").unwrap_or(0), AtomicU64::new(0));
        let failure = |seed: u64| match case(&device, &mut Dice::new(seed, &[])).err()? {
            error if matches!(error.downcast_ref(), Some(Error::UnsupportedDType { dtype, .. }) if !device.supports(*dtype)) => {
                None
            }
            error => Some(format!("seed {seed} on {device}: {error}")),
        };
        let work = || {
            let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&n| n < count);
            numbers.filter_map(|number| failure(first + number)).collect::<Vec<_>>()
        };
        std::thread::scope(|scope| {
            let workers: Vec<_> = (0..4).map(|_| scope.spawn(work)).collect();
            failures.extend(workers.into_iter().flat_map(|worker| worker.join().unwrap()));
        });
    }
    assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures[..failures.len().min(12)].join("\n"));
}

/// The elements in row-major order.
pub fn elements(array: &Array) -> Vec<Value> {
    array.positions().into_iter().map(|position| array.get(position)).collect()
}

/// What `tensor`, which was made from `before`, holds now. Nothing around its elements may have changed.
pub fn written(before: &Array, tensor: &Tensor) -> Checked<Array> {
    let bytes = tensor.as_strided(&[before.capacity()], &[1], 0)?.to_bytes()?;
    let (mut restored, size) = (bytes.clone(), before.dtype.size());
    for at in before.positions() {
        restored[at * size..][..size].copy_from_slice(&before.bytes[at * size..][..size]);
    }
    if restored != before.bytes {
        return Err(format!("something was written outside {before:?}").into());
    }
    Ok(Array { bytes, ..before.clone() })
}

pub fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 2f64.powi(-10),
        DType::BF16 => 2f64.powi(-7),
        DType::F32 | DType::C64 => f32::EPSILON.into(),
        DType::F64 | DType::C128 => f64::EPSILON,
        _ => 0.0,
    }
}

/// NaN and the infinities must be matched exactly.
pub fn close(got: Value, want: Complex64, bound: f64) -> Result<(), String> {
    let got = got.complex();
    let near = if want.re.is_finite() { got == want || (got - want).norm() <= bound } else { got.re == want.re };
    if near || (got.re.is_nan() && want.re.is_nan()) {
        Ok(())
    } else {
        Err(format!("{got}, not {want} within {bound:e}"))
    }
}

#[test]
fn toolkit_tensors_move_between_any_two_devices() {
    let source =
        Array::scattered(&[5, 3, 4], DType::F32, crate::reference::Fill::Random, false, &mut Dice::new(3, &[]));
    for (from, to) in devices().iter().flat_map(|from| devices().into_iter().map(move |to| (from, to))) {
        let moved = source.to(from).unwrap().to(&to).unwrap();
        assert_eq!((moved.device(), elements(&Array::of(&moved).unwrap())), (&to, elements(&source)));
    }
}

#[test]
fn toolkit_mirrors_copy_only_what_is_stale() -> Checked {
    let home = Device::cpu_with_threads(1)?;
    for away in devices() {
        let mut mirror = Mirrored::new(&[2], DType::F32)?;
        assert_eq!(mirror.read(&away).unwrap_err(), Error::NeverWritten);
        assert_eq!(mirror.update(&away, |_| Ok(())), Err(Error::NeverWritten));
        assert!(mirror.write(&away, |out| contract_into("i", &[], 1, 0, out)).is_err());
        assert!(!mirror.is_current(&away));

        let x = Tensor::from_vec(vec![1.0f32, 2.0], &[2])?;
        let there = x.to(&away)?;
        mirror.write(&home, |out| contract_into("i", &[&x], 1, 0, out))?;
        let (snapshot, again) = (mirror.read(&away)?, mirror.read(&away)?);
        assert!(mirror.is_current(&home) && mirror.is_current(&away) && mirror.transfers() == 1);
        mirror.update(&away, |out| contract_into("i", &[&there], 2, 1, out))?;
        assert!(!mirror.is_current(&home) && mirror.transfers() == 1);
        assert_eq!((snapshot.to_vec::<f32>()?, again.to_vec::<f32>()?), (vec![1.0, 2.0], vec![1.0, 2.0]));
        assert_eq!((mirror.read(&home)?.to_vec::<f32>()?, mirror.transfers()), (vec![3.0, 6.0], 2));

        mirror.write(&home, |out| contract_into("i", &[&x], 5, 0, out))?;
        mirror.write(&away, |out| contract_into("i", &[&there], 7, 0, out))?;
        assert_eq!((mirror.read(&home)?.to_vec::<f32>()?, mirror.transfers()), (vec![7.0, 14.0], 3));

        let half_way =
            |out: &mut einfold::ViewMut<'_>| contract_into("i", &[&x], 9, 0, out).and(Err::<(), _>(Error::Cancelled));
        assert_eq!(mirror.write(&home, half_way), Err(Error::Cancelled));
        assert_eq!(mirror.read(&home)?.to_vec::<f32>()?, [7.0, 14.0]);
    }
    Ok(())
}

#[test]
fn toolkit_queued_work_is_waited_for_polled_and_awaited() -> Checked {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    for (device, way) in devices().into_iter().flat_map(|device| (0..3).map(move |way| (device.clone(), way))) {
        let ones = Tensor::from_vec(vec![1.0f32; 1 << 18], &[1 << 18])?.to(&device)?;
        let total = (0..20).try_fold(ones.clone(), |total, _| total.zip(Binary::Add, &ones))?;
        let (mut pending, waker) = (device.pending()?, Waker::from(Arc::new(Unpark(std::thread::current()))));
        match way {
            0 => pending.wait()?,
            1 => {
                while !pending.is_done()? {
                    std::thread::yield_now()
                }
            }
            _ => {
                while std::pin::Pin::new(&mut pending).poll(&mut Context::from_waker(&waker))? == Poll::Pending {
                    std::thread::park()
                }
            }
        }
        assert!(pending.is_done()?);
        assert_eq!(total.min(&[0])?.to_vec::<f32>()?, [21.0]);
    }
    Ok(())
}

#[test]
fn toolkit_matmul_follows_numpy() -> Checked {
    let ones = |shape: &[usize]| Tensor::from_vec(vec![1; shape.iter().product()], shape).unwrap();
    let table: [[&[usize]; 3]; 4] = [
        [&[3], &[3], &[]],
        [&[3], &[2, 3, 4], &[2, 4]],
        [&[2, 3], &[3], &[2]],
        [&[5, 1, 2, 3], &[6, 3, 4], &[5, 6, 2, 4]],
    ];
    for [left, right, shape] in table {
        let product = ones(left).matmul(&ones(right))?;
        assert_eq!((product.shape(), product.to_vec::<i32>()?), (shape, vec![3; shape.iter().product()]));
    }
    assert!(matches!(ones(&[2, 1]).matmul(&ones(&[3, 2])), Err(Error::Extent { .. })));
    assert!(matches!(ones(&[2]).matmul(&ones(&[])), Err(Error::Rank { operand: 1, .. })));
    assert!(matches!(ones(&[2]).zip(Binary::Add, &ones(&[3])), Err(Error::Extent { .. })));
    Ok(())
}
