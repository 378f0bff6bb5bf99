//! One amplitude of a random quantum circuit on a square grid, far beyond the reach of a state vector. The method is
//! first checked against a state vector on 12 qubits, and the large amplitude by slicing it in a second way.
//!
//! `cargo run --release --example circuit [DEVICE [SIDE [CYCLES]]]`

use std::f32::consts::TAU;
use std::time::Instant;

use einfold::{Device, Einsum, Error, Operand, Tensor};
use num_complex::Complex32;

/// A unitary matrix on one or two qubits, row-major. The first qubit is the more significant.
struct Gate {
    qubits: Vec<usize>,
    matrix: Vec<Complex32>,
}

/// Each cycle turns every qubit at random, and then couples one of four classes of neighbours.
fn circuit(rows: usize, columns: usize, cycles: usize) -> Vec<Gate> {
    let (mut rng, mut gates) = (fastrand::Rng::with_seed(1), Vec::new());
    for cycle in 0..cycles {
        for qubit in 0..rows * columns {
            let [angle, first, second] = [0; 3].map(|_| TAU * rng.f32());
            let (a, b) = (Complex32::cis(first) * angle.cos(), Complex32::cis(second) * angle.sin());
            gates.push(Gate { qubits: vec![qubit], matrix: vec![a, b, -b.conj(), a.conj()] });
        }
        for (row, column) in (0..rows * columns).map(|qubit| (qubit / columns, qubit % columns)) {
            let (next_row, next_column) = if cycle % 2 == 0 { (row, column + 1) } else { (row + 1, column) };
            if (row + column + cycle / 2) % 2 == 0 && next_row < rows && next_column < columns {
                // An iSWAP, and a phase on the state with both qubits set.
                let mut matrix = vec![Complex32::ZERO; 16];
                [matrix[0], matrix[6], matrix[9]] = [Complex32::ONE, Complex32::I, Complex32::I];
                matrix[15] = Complex32::cis(-TAU / 12.0);
                gates.push(Gate { qubits: vec![row * columns + column, next_row * columns + next_column], matrix });
            }
        }
    }
    gates
}

/// The amplitude from all zeros to all zeros, as a network with one label for each stretch of wire.
fn amplitude(gates: &[Gate], qubits: usize, device: &Device, slices: u64) -> Result<Complex32, Error> {
    let zero = Tensor::from_vec(vec![Complex32::ONE, Complex32::ZERO], &[2])?.to(device)?;
    let mut wires: Vec<i64> = (0..qubits as i64).collect();
    let (mut labels, mut tensors): (Vec<Vec<i64>>, Vec<Tensor>) =
        wires.iter().map(|&wire| (vec![wire], zero.clone())).unzip();
    let mut fresh = qubits as i64..;
    for gate in gates {
        let before: Vec<i64> = gate.qubits.iter().map(|&qubit| wires[qubit]).collect();
        gate.qubits.iter().zip(&mut fresh).for_each(|(&qubit, label)| wires[qubit] = label);
        labels.push(gate.qubits.iter().map(|&qubit| wires[qubit]).chain(before).collect());
        tensors.push(Tensor::from_vec(gate.matrix.clone(), &vec![2; 2 * gate.qubits.len()])?.to(device)?);
    }
    labels.extend(wires.iter().map(|&wire| vec![wire]));
    tensors.resize(labels.len(), zero);

    let start = Instant::now();
    let descs: Vec<_> = tensors.iter().map(Tensor::desc).collect();
    let plan = Einsum::from_labels(&labels, None)?.min_slices(slices).plan(&descs, device)?;
    let planned = start.elapsed();
    let amplitude = plan.run(&tensors.iter().map(|tensor| tensor as &dyn Operand).collect::<Vec<_>>())?.to_vec()?[0];
    println!("{qubits} qubits on {device}, {}", plan.order());
    println!("amplitude {amplitude:.5e}, planned in {planned:.2?} and run in {:.2?}\n", start.elapsed() - planned);
    Ok(amplitude)
}

/// The same amplitude from a state vector, in plain loops.
fn simulate(gates: &[Gate], qubits: usize) -> Complex32 {
    let mut state = vec![Complex32::ZERO; 1 << qubits];
    state[0] = Complex32::ONE;
    for Gate { qubits, matrix } in gates {
        let size = 1 << qubits.len();
        let entry = |index: usize| {
            let row = qubits.iter().fold(0, |row, &qubit| row << 1 | index >> qubit & 1);
            let source = |column: usize| {
                let bits = qubits.iter().rev().enumerate();
                bits.fold(index, |source, (bit, &qubit)| source & !(1 << qubit) | (column >> bit & 1) << qubit)
            };
            (0..size).map(|column| matrix[row * size + column] * state[source(column)]).sum()
        };
        state = (0..state.len()).map(entry).collect();
    }
    state[0]
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |place: usize, usual: &str| std::env::args().nth(place).unwrap_or_else(|| usual.to_owned());
    let device: Device = argument(1, "auto").parse()?;
    let (side, cycles): (usize, usize) = (argument(2, "6").parse()?, argument(3, "10").parse()?);
    let close = |a: Complex32, b: Complex32| (a - b).norm() < 1e-3 * b.norm();

    let small = circuit(3, 4, cycles);
    assert!(close(amplitude(&small, 12, &device, 1)?, simulate(&small, 12)));
    let large = circuit(side, side, cycles);
    assert!(close(amplitude(&large, side * side, &device, 1)?, amplitude(&large, side * side, &device, 16)?));
    Ok(())
}
