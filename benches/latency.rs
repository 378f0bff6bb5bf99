//! The time of one call on tiny operands: `cargo bench --bench latency [-- DEVICE]`.

use std::hint::black_box;
use std::time::Instant;

use einfold::{DType, Device, Einsum, Error, Operand, Tensor, contract};

/// The nanoseconds that `call` takes: the median of many short batches.
fn nanoseconds(mut call: impl FnMut() -> Result<(), Error>) -> Result<f64, Error> {
    const CALLS: u32 = 1000;
    let mut times = Vec::new();
    let begun = Instant::now();
    // A GPU's calls are slower, and get fewer batches.
    while times.len() < 201 && (times.len() < 11 || begun.elapsed().as_millis() < 200) {
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| call())?;
        times.push(start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS));
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn main() -> Result<(), Error> {
    let named = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let device: Device = named.as_deref().unwrap_or("cpu").parse()?;
    println!("{}", device.description());
    println!("{:14}{:>7}{:>6}{:>14}{:>14}", "expression", "shape", "dtype", "run_into, ns", "contract, ns");
    for (expression, n) in
        [("ij,jk->ik", 4), ("ij,jk->ik", 3), ("ij,jk->ik", 8), ("ij,jk->ik", 16), ("ij,kj->ik", 4), ("ij,jk,kl->il", 4)]
    {
        for dtype in [DType::F32, DType::F64] {
            let matrices = expression.split(',').map(|_| Tensor::zeros(&[n, n], dtype, &device));
            let matrices = matrices.collect::<Result<Vec<_>, _>>()?;
            let inputs: Vec<&dyn Operand> = matrices.iter().map(|matrix| matrix as &dyn Operand).collect();
            let descs: Vec<_> = matrices.iter().map(Tensor::desc).collect();
            let plan = Einsum::parse(expression)?.plan(&descs, &device)?;
            let mut output = plan.run(&inputs)?;
            let planned = nanoseconds(|| plan.run_into(black_box(&inputs), black_box(&mut output)))?;
            let cached = nanoseconds(|| contract(black_box(expression), black_box(&inputs)).map(drop))?;
            println!("{expression:14}{:>7}{dtype:>6}{planned:14.0}{cached:14.0}", format!("{n}x{n}"));
        }
    }
    Ok(())
}
