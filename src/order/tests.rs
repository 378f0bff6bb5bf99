//! Orders are checked by replaying them on sets of modes, which shares nothing with the planners.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;

fn random_network(rng: &mut Rng, tensors: usize) -> Network {
    let modes = rng.usize(1..=2 * tensors);
    let term = |rng: &mut Rng| (0..rng.usize(0..5)).map(|_| rng.usize(..modes)).collect::<BTreeSet<_>>();
    let inputs: Vec<Modes> = (0..tensors).map(|_| term(rng).into_iter().collect()).collect();
    let used: BTreeSet<Mode> = inputs.iter().flatten().copied().collect();
    let output = used.into_iter().filter(|_| rng.u8(..8) == 0).collect();
    Network { inputs, output, extents: (0..modes).map(|_| rng.usize(1..12)).collect(), groups: Vec::new() }
}

/// The multiply-adds and the largest result. Modes of one tensor alone are summed first, for nothing.
fn replay(network: &Network, pairs: &[[usize; 2]]) -> (f64, f64) {
    let mut live: Vec<Option<BTreeSet<Mode>>> =
        network.inputs.iter().map(|modes| Some(modes.iter().copied().collect())).collect();
    let size = |modes: &BTreeSet<Mode>| modes.iter().map(|&mode| network.extents[mode] as f64).product::<f64>();
    let (mut flops, mut largest) = (0.0, 0.0f64);
    for pair in pairs {
        let [left, right] = pair.map(|id| live[id].take().unwrap());
        let needed = |mode: &Mode| network.output.contains(mode) || live.iter().flatten().any(|t| t.contains(mode));
        let kept: BTreeSet<Mode> = left.union(&right).copied().filter(needed).collect();
        flops += size(&(&kept | &(&left & &right)));
        largest = largest.max(size(&kept));
        live.push(Some(kept));
    }
    assert_eq!(live.iter().flatten().count(), 1);
    (flops, largest)
}

fn least_by_enumeration(network: &Network, live: &[usize], pairs: &mut Pairs) -> f64 {
    if live.len() == 1 {
        return replay(network, pairs).0;
    }
    let mut least = f64::INFINITY;
    for (at, &left) in live.iter().enumerate() {
        for &right in &live[..at] {
            let others = live.iter().copied().filter(|&id| id != left && id != right);
            let next: Vec<usize> = others.chain([network.inputs.len() + pairs.len()]).collect();
            pairs.push([left, right]);
            least = least.min(least_by_enumeration(network, &next, pairs));
            pairs.pop();
        }
    }
    least
}

#[test]
fn small_networks_get_the_best_order() {
    let rng = &mut Rng::with_seed(1);
    for case in 0..200 {
        let network = random_network(rng, 1 + case % 5);
        let least = least_by_enumeration(&network, &Vec::from_iter(0..network.inputs.len()), &mut Vec::new());
        assert!(replay(&network, &candidates(&network)[0].pairs).0 <= least * 1.00001, "{network:?}");
    }
}

#[test]
fn candidates_are_valid_distinct_repeatable_and_no_worse_than_greedy() {
    let rng = &mut Rng::with_seed(2);
    for case in 0..60 {
        let mut network = random_network(rng, 3 + case % 24);
        if case % 24 < 6 {
            network.extents.iter_mut().for_each(|extent| *extent *= 20);
        }
        let trees = candidates(&network);
        let plain = replay(&network, &greedy::greedy(&network.graph(), 0.0, 0.0, rng).pairs).0;
        let flops: Vec<f64> = trees.iter().map(|tree| replay(&network, &tree.pairs).0).collect();
        assert!(flops[0] <= plain * 1.00001, "{network:?}");
        assert_eq!(trees.iter().map(|tree| &tree.pairs).collect::<BTreeSet<_>>().len(), trees.len());
        assert_eq!(trees, candidates(&network));
    }
}

#[test]
fn parentheses_fix_the_order() {
    let inputs = (0..5).map(|i| Modes::from_slice(&[i, i + 1])).collect();
    let network = Network { inputs, output: Modes::new(), extents: vec![3; 6], groups: vec![2..4, 2..4, 1..4, 0..5] };
    assert_eq!(candidates(&network)[0].pairs[..2], [[2, 3], [1, 5]]);
}

#[test]
fn ten_thousand_operands_on_one_mode_are_ordered() {
    let n = 10_000;
    let inputs = (0..n).map(|i| Modes::from_slice(&[i, i + 1, n + 1])).collect();
    let network = Network { inputs, output: Modes::new(), extents: vec![2; n + 2], groups: Vec::new() };
    let (graph, trees) = (network.graph(), candidates(&network));
    assert_eq!(trees[0].pairs.len(), n - 1);
    assert!(graph.replay(&trees[0].pairs).width() <= 3.0);
}

#[test]
fn paths_convert_both_ways_and_bad_ones_are_refused() {
    let pairs = path::from_positions(4, &[vec![1, 2], vec![0], vec![0, 1], vec![0, 1]]).unwrap();
    assert_eq!(pairs, [[1, 2], [3, 4], [0, 5]]);
    assert_eq!(path::to_positions(&pairs), [[1, 2], [1, 2], [0, 1]]);
    assert_eq!(path::from_ssa(3, &[vec![2, 0, 1]]).unwrap(), [[2, 0], [3, 1]]);
    for bad in [&[vec![0, 1]][..], &[vec![0, 0], vec![0, 1]], &[vec![0, 3]], &[vec![], vec![0, 1, 2]]] {
        assert!(path::from_ssa(3, bad).is_err() && path::from_positions(3, bad).is_err(), "{bad:?}");
    }
}
