//! The size of a graph's largest set of vertices of which no two are neighbours, as one max-plus contraction.
//!
//! Each vertex is a label of extent 2: out of the set, or in it. A vertex's tensor scores 1 for being in, and an
//! edge's tensor forbids both its ends to be.
//!
//! `cargo run --release --example independent_set [DEVICE]`

use einfold::{Device, Einsum, Error, Operand, Semiring, Tensor};

fn largest_independent_set(vertices: i64, edges: &[[i64; 2]], device: &Device) -> Result<f32, Error> {
    let score = Tensor::from_vec(vec![0.0f32, 1.0], &[2])?.to(device)?;
    let veto = Tensor::from_vec(vec![0.0, 0.0, 0.0, f32::NEG_INFINITY], &[2, 2])?.to(device)?;
    let scores = (0..vertices).map(|vertex| (vec![vertex], &score));
    let (labels, tensors): (Vec<_>, Vec<_>) = scores.chain(edges.iter().map(|edge| (edge.to_vec(), &veto))).unzip();

    let einsum = Einsum::from_labels(&labels, Some(&[]))?.semiring(Semiring::MaxPlus);
    let plan = einsum.plan(&tensors.iter().map(|tensor| tensor.desc()).collect::<Vec<_>>(), device)?;
    let operands: Vec<&dyn Operand> = tensors.into_iter().map(|tensor| tensor as _).collect();
    Ok(plan.run(&operands)?.to_vec::<f32>()?[0])
}

fn main() -> Result<(), Error> {
    let device = std::env::args().nth(1).map_or_else(Device::get_default, |name| name.parse())?;

    // A pentagon, a pentagram, and spokes between them.
    let petersen: Vec<_> = (0..5).flat_map(|v| [[v, (v + 1) % 5], [5 + v, 5 + (v + 2) % 5], [v, 5 + v]]).collect();
    let size = largest_independent_set(10, &petersen, &device)?;
    println!("the Petersen graph has {size} independent vertices");
    assert_eq!(size, 4.0);

    // Each block of 2×2 squares holds at most one king.
    let square = |row: i64, column: i64| (row < 8 && (0..8).contains(&column)).then_some(8 * row + column);
    let moves =
        |v: i64| [(0, 1), (1, -1), (1, 0), (1, 1)].map(|(down, right)| Some([v, square(v / 8 + down, v % 8 + right)?]));
    let size = largest_independent_set(64, &(0..64).flat_map(moves).flatten().collect::<Vec<_>>(), &device)?;
    println!("{size} kings fit a chessboard in peace, on {device}");
    assert_eq!(size, 16.0);
    Ok(())
}
