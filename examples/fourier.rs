//! The quantum Fourier transform, simulated gate by gate on a state vector and checked against the discrete Fourier
//! transform.
//!
//! `cargo run --release --example fourier [DEVICE]`

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

use einfold::{Device, Einsum, Error, Tensor};
use num_complex::Complex64;

const QUBITS: usize = 12;

fn main() -> Result<(), Error> {
    let device: Device = std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?;
    let mut rng = fastrand::Rng::with_seed(1);
    let start: Vec<Complex64> = (0..1 << QUBITS).map(|_| Complex64::new(rng.f64() - 0.5, rng.f64() - 0.5)).collect();

    // The state has one axis a qubit, labelled by its number. Qubit 0 is the most significant.
    let mut state = Tensor::from_vec(start.clone(), &[2; QUBITS])?.to(&device)?;
    let qubits: Vec<i64> = (0..QUBITS as i64).collect();
    let hadamard = Tensor::from_vec([1.0, 1.0, 1.0, -1.0].map(|x| x * FRAC_1_SQRT_2).to_vec(), &[2, 2])?.to(&device)?;
    let apply = |state: &Tensor, gate: &Tensor, gate_labels: [i64; 2], output: &[i64]| {
        let einsum = Einsum::from_labels(&[qubits.as_slice(), &gate_labels], Some(output))?;
        einsum.plan(&[state.desc(), gate.desc()], &device)?.run(&[state, gate])
    };
    for &target in &qubits {
        let renamed: Vec<i64> = qubits.iter().map(|&qubit| if qubit == target { -1 } else { qubit }).collect();
        state = apply(&state, &hadamard, [-1, target], &renamed)?;
        for control in target + 1..QUBITS as i64 {
            // A controlled phase is diagonal, so it keeps both labels and sums over none.
            let phase = Complex64::cis(TAU / f64::from(2 << (control - target)));
            let gate = Tensor::from_vec(vec![Complex64::ONE, Complex64::ONE, Complex64::ONE, phase], &[2, 2])?;
            state = apply(&state, &gate.to(&device)?, [control, target], &qubits)?;
        }
    }
    // The circuit's closing swaps reverse the qubits, which a view does for free.
    let amplitudes = state.permute(&(0..QUBITS).rev().collect::<Vec<_>>())?.to_vec::<Complex64>()?;

    let len = start.len();
    let roots: Vec<Complex64> = (0..len).map(|k| Complex64::cis(TAU * k as f64 / len as f64)).collect();
    let transform = |k: usize| (0..len).map(|j| start[j] * roots[j * k % len]).sum::<Complex64>() / (len as f64).sqrt();
    let worst = (0..len).map(|k| (amplitudes[k] - transform(k)).norm()).max_by(f64::total_cmp).unwrap_or(f64::NAN);
    println!("{} gates on {QUBITS} qubits on {device}: the largest error is {worst:.1e}", QUBITS * (QUBITS + 1) / 2);
    assert!(worst < 1e-12);
    Ok(())
}
