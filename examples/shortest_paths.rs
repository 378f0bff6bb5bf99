//! The distance between every two towns, by squaring the matrix of roads in the min-plus semiring, checked against
//! the Floyd–Warshall algorithm.
//!
//! `cargo run --release --example shortest_paths [DEVICE]`

use einfold::{Device, Einsum, Error, Semiring, Tensor};

const TOWNS: usize = 200;

fn main() -> Result<(), Error> {
    let device = std::env::args().nth(1).map_or_else(Device::get_default, |name| name.parse())?;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut roads = vec![f32::INFINITY; TOWNS * TOWNS];
    for (from, row) in roads.chunks_mut(TOWNS).enumerate() {
        for to in [(from + 1) % TOWNS, rng.usize(..TOWNS), rng.usize(..TOWNS)] {
            row[to] = f32::from(rng.u8(1..100));
        }
        row[from] = 0.0;
    }

    // Each squaring doubles the number of roads that a route may take.
    let mut distances = Tensor::from_vec(roads.clone(), &[TOWNS, TOWNS])?.to(&device)?;
    let einsum = Einsum::parse("ij,jk->ik")?.semiring(Semiring::MinPlus);
    let square = einsum.plan(&[distances.desc(), distances.desc()], &device)?;
    for _ in 0..TOWNS.next_power_of_two().ilog2() {
        distances = square.run(&[&distances, &distances])?;
    }

    for via in 0..TOWNS {
        for pair in 0..TOWNS * TOWNS {
            let (from, to) = (pair / TOWNS, pair % TOWNS);
            roads[pair] = roads[pair].min(roads[from * TOWNS + via] + roads[via * TOWNS + to]);
        }
    }
    assert_eq!(distances.to_vec::<f32>()?, roads);
    let pair = distances.argmax(&[0, 1])?.to_vec::<i64>()?[0] as usize;
    println!("the longest trip, on {device}, is from town {} to {}: {}", pair / TOWNS, pair % TOWNS, roads[pair]);
    Ok(())
}
