//! A race between orders. Many are built in four different ways; the best are annealed, and after each round the worse
//! half drops out and the rest get longer.

use fastrand::Rng;

use super::effort::{Allowance, in_parallel};
use super::graph::{Contraction, Graph};
use super::greedy::{eliminate, greedy, key, simplify};
use super::improve::{Scored, Walk};
use super::partition::partition;
use super::sweep::sweep;
use super::{Cap, Objective, Tree};

/// Graphs with more tensors times edges than this are not annealed: their bit sets would take too much memory.
const LARGEST: usize = 1 << 29;

/// The ways of building an order from nothing.
const BUILDERS: usize = 4;

pub(super) struct Race {
    pub objective: Objective,
    pub cap: Option<Cap>,
    /// The allowance of each lane.
    pub allowance: Allowance,
    /// The most work that an order of a given score deserves.
    pub deserved: fn(f64) -> f64,
    /// How many jobs each round has at least. The outcome depends on this, and not on `threads`.
    pub lanes: usize,
    pub threads: usize,
    pub seed: u64,
}

impl Race {
    fn rng(&self, round: usize, job: usize) -> Rng {
        Rng::with_seed(Rng::with_seed(self.seed).u64(..) ^ Rng::with_seed((round as u64) << 32 | job as u64).u64(..))
    }

    /// `share` of the allowance, now that an order of `score` is known.
    fn share(&self, share: f64, score: f64) -> Allowance {
        self.allowance.share(share * ((self.deserved)(score) / self.allowance.work()).min(1.0))
    }

    fn scored(&self, state: Contraction) -> Scored {
        Scored { score: state.cost(self.objective), tree: Tree { pairs: state.pairs, sliced: Vec::new() } }
    }

    /// The best order found for a graph of three or more tensors. Without a cap, it is no worse than `start`.
    pub fn run(&self, graph: &Graph, start: Scored) -> Scored {
        let negligible = (start.score - (graph.len() as f64).log2() - 10.0).min(14.0);
        let mut simple = simplify(graph, self.cap.map_or(negligible, |cap| negligible.min(cap.elements.log2())));
        let ids = simple.remaining();
        let mut best = if ids.len() < 3 {
            self.scored(super::greedy::finish(simple))
        } else {
            let found = self.race(&simple.subgraph(&ids), start.score);
            simple.extend(&ids, &found.tree.pairs);
            let whole = self.scored(simple);
            let score = if self.cap.is_some() { found.score } else { whole.score };
            Scored { score, tree: Tree { sliced: found.tree.sliced, ..whole.tree } }
        };
        if self.cap.is_none() && start.score <= best.score {
            best = start;
        }
        let allowance = self.share(0.05, best.score);
        if self.cap.is_some() || Self::can_anneal(graph, allowance, 10.0) {
            let mut walk = Walk::new(graph, &best.tree, (self.objective, self.cap), allowance, self.rng(99, 0));
            walk.fit(0, 0.1, 0.0);
            walk.polish(6, 0.3);
            walk.polish(9, 1.0);
            best = walk.finish();
        }
        best
    }

    /// Roughly the work of one sweep.
    fn sweep_work(graph: &Graph) -> f64 {
        graph.len() as f64 * (30.0 + graph.edges.len() as f64 / 64.0)
    }

    fn can_anneal(graph: &Graph, allowance: Allowance, sweeps: f64) -> bool {
        graph.len() * graph.edges.len() <= LARGEST && allowance.work() > sweeps * Self::sweep_work(graph)
    }

    fn race(&self, graph: &Graph, known: f64) -> Scored {
        let mut field = self.build(graph, known);
        if Self::can_anneal(graph, self.share(0.8, field[0].score), 20.0) {
            if self.cap.is_none() {
                field = self.rounds(graph, field, None, 0.78);
            } else {
                field = self.rounds(graph, field, None, 0.1);
            }
        }
        if self.cap.is_some() {
            field = self.rounds(graph, field, self.cap, 0.78);
        }
        field.swap_remove(0)
    }

    /// Orders from every builder. The best of each builder come first, then the second best of each, and so on.
    fn build(&self, graph: &Graph, known: f64) -> Vec<Scored> {
        let jobs = BUILDERS * self.lanes;
        // Sweeps are cheap and vary most, so they get the most tries.
        let share = |job: usize| [0.03, 0.03, 0.1, 0.03][job / self.lanes];
        let haste = if self.cap.is_some() { 0.5 } else { 1.0 };
        let quick = self.scored(eliminate(graph, 0.0, 0.0, &mut self.rng(0, jobs)));
        let known = known.min(quick.score);
        let mut lists = in_parallel(self.threads, jobs, |job| {
            let (allowance, rng) = (self.share(share(job) * haste, known), &mut self.rng(0, job));
            let (mut found, mut work) = (Vec::new(), 0.0);
            // What one order costs to build for each pin, so that none is begun that cannot be afforded.
            let price = [300.0, 300.0, 100.0, 2000.0][job / self.lanes] * graph.pins() as f64;
            let smoothing = (allowance.work() / price).clamp(1.0, 256.0);
            while allowance.used(work) < 1.0 && price < 2.0 * allowance.work() {
                let state = match job / self.lanes {
                    0 => greedy(graph, 4.0 * rng.f64() - 2.0, (-7.0 * rng.f64()).exp2(), rng),
                    1 => eliminate(graph, rng.f64(), (-5.0 * rng.f64()).exp2(), rng),
                    2 => sweep(graph, smoothing.powf(rng.f64().sqrt()) as usize, (7.0 * rng.f64()).exp2(), rng),
                    _ => partition(graph, 0.05 + 0.4 * rng.f64(), rng),
                };
                work += 1.5 * state.work;
                found.push(self.scored(state));
                found.sort_by_key(|order| key(order.score));
                found.truncate(16);
            }
            found
        });
        lists.push(vec![quick]);
        let mut field: Vec<(usize, Scored)> = lists.into_iter().flat_map(|list| list.into_iter().enumerate()).collect();
        field.sort_by_key(|(place, order)| (*place, key(order.score)));
        field.into_iter().map(|(_, order)| order).collect()
    }

    /// Spends `share` of the allowance on `field`. Returns the orders, the best first.
    fn rounds(&self, graph: &Graph, mut field: Vec<Scored>, cap: Option<Cap>, share: f64) -> Vec<Scored> {
        let mut known = if cap.is_some() { f64::INFINITY } else { field[0].score };
        // The first round has as many jobs as can each get a useful number of sweeps.
        let useful = if cap.is_some() { 3000.0 } else { 500.0 };
        let sweeps = self.share(share, known).work() / Self::sweep_work(graph) / useful;
        let rounds =
            (1..=6).rev().find(|&rounds| (rounds << (rounds - 1)) as f64 <= sweeps).unwrap_or(1).max(2.0 as usize);
        for round in 0..rounds {
            let each = 1 << (rounds - 1 - round);
            // With many lanes, the later rounds run several copies of the few best.
            let runners = (each * self.lanes.isqrt()).min(field.len());
            let mut next = in_parallel(self.threads, each * self.lanes, |job| {
                let allowance = self.share(share / (rounds * each) as f64, known);
                let rng = self.rng(1 + round + 8 * usize::from(cap.is_some()), job);
                self.improve(graph, &field[job % runners].tree, cap, allowance, rng)
            });
            next.sort_by_key(|order| key(order.score));
            known = next[0].score;
            // Those that dropped out stay at the back, as other starts for slicing.
            next.extend(field.drain(..).skip(runners));
            field = next;
        }
        field
    }

    fn improve(&self, graph: &Graph, start: &Tree, cap: Option<Cap>, allowance: Allowance, mut rng: Rng) -> Scored {
        let hot = 0.15 * (2.5 * rng.f64()).exp2();
        let mut walk = Walk::new(graph, start, (self.objective, cap), allowance, rng);
        if cap.is_some() {
            walk.fit(walk.sweeps_to_fit(0.3), 0.15, 0.05);
            walk.reslice(0.9);
        } else {
            walk.cool([hot, 0.05], 0.0, 0.8);
        }
        walk.recall(graph, cap);
        walk.cool([0.05, 0.005], 1e-3, 1.0);
        walk.finish()
    }
}
