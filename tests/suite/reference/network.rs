//! Random expressions with their shapes, of each kind that some kernel family is made for.

use super::Dice;

/// Extents on both sides of the usual vector and tile widths.
const EXTENTS: [usize; 24] =
    [2, 3, 4, 5, 7, 8, 8, 9, 12, 16, 16, 17, 24, 31, 32, 32, 33, 48, 64, 65, 100, 128, 130, 256];

/// Terms over labels that count from 0.
#[derive(Default)]
pub struct Network {
    terms: Vec<Vec<usize>>,
    output: Vec<usize>,
    extents: Vec<usize>,
}

impl Network {
    /// A network of at most `work` terms in all.
    pub fn draw(dice: &mut Dice, work: usize) -> Network {
        let kinds = [
            Self::odd,
            Self::odd,
            Self::product,
            Self::product,
            Self::product,
            Self::map,
            Self::reduction,
            Self::batch,
            Self::gates,
            Self::graph,
        ];
        let mut network = Network::default();
        dice.pick(&kinds)(&mut network, dice);
        network.shrink(work);
        network
    }

    /// Two large matrices, either way round.
    pub fn matrices(dice: &mut Dice) -> Network {
        let mut network = Network::default();
        for (holders, kept) in [(0..1, true), (0..2, false), (1..2, true)] {
            network.label(64 * dice.between(16, 32) - dice.pick(&[0, 0, 0, 8, 3]), holders, kept);
        }
        network.transpose(dice, 2);
        network
    }

    /// A new label in the operands `holders`.
    fn label(&mut self, extent: usize, holders: impl IntoIterator<Item = usize>, kept: bool) -> usize {
        let label = self.extents.len();
        self.extents.push(extent);
        for holder in holders {
            self.terms.resize(self.terms.len().max(holder + 1), Vec::new());
            self.terms[holder].push(label);
        }
        self.output.extend(kept.then_some(label));
        label
    }

    /// Shuffles the axes of each tensor, one time in `rarity`.
    fn transpose(&mut self, dice: &mut Dice, rarity: usize) {
        for term in self.terms.iter_mut().chain([&mut self.output]) {
            if dice.one_in(rarity) {
                dice.shuffle(term);
            }
        }
    }

    /// Tiny tensors with diagonals, scalars, and extents of 0 and 1.
    fn odd(&mut self, dice: &mut Dice) {
        self.terms = vec![Vec::new(); dice.between(1, 5)];
        for _ in 0..dice.between(0, 6) {
            let holders: Vec<usize> = (0..dice.between(1, 3)).map(|_| dice.between(0, self.terms.len() - 1)).collect();
            let extent = if dice.one_in(25) { 0 } else { dice.between(1, 5) };
            self.label(extent, holders, dice.one_in(2));
        }
        self.transpose(dice, 1);
    }

    /// Two operands with batch, left, summed and right labels.
    fn product(&mut self, dice: &mut Dice) {
        self.terms = vec![Vec::new(); 2];
        for (holders, kept, counts) in [
            (0..2, true, [0, 0, 0, 1, 2]),
            (0..1, true, [0, 1, 1, 2, 3]),
            (0..2, false, [1, 1, 1, 2, 3]),
            (1..2, true, [1, 1, 1, 2, 3]),
        ] {
            let count = dice.pick(&counts);
            for _ in 0..count {
                let extent = if count == 1 && dice.one_in(3) { 8 * dice.between(4, 80) } else { dice.pick(&EXTENTS) };
                self.label(extent, holders.clone(), kept);
            }
        }
        self.transpose(dice, 2);
    }

    /// Permutations, and elementwise and outer products.
    fn map(&mut self, dice: &mut Dice) {
        let operands = dice.pick(&[1, 1, 2, 2, 3]);
        for _ in 0..dice.between(1, 5) {
            let owner = dice.between(0, operands - 1);
            let holders: Vec<usize> = (0..operands).filter(|&operand| operand == owner || !dice.one_in(3)).collect();
            self.label(dice.pick(&EXTENTS), holders, true);
        }
        self.transpose(dice, 2);
    }

    /// Long sums with little reuse.
    fn reduction(&mut self, dice: &mut Dice) {
        let operands = dice.pick(&[1, 1, 2, 2, 3]);
        for index in 0..dice.between(1, 4) {
            let extent = if dice.one_in(3) { dice.between(200, 60_000) } else { dice.pick(&EXTENTS) };
            let holders: Vec<usize> = (0..operands).filter(|&operand| operand == 0 || !dice.one_in(4)).collect();
            self.label(extent, holders, index > 0 && dice.one_in(2));
        }
        self.transpose(dice, 1);
    }

    /// Many tiny problems.
    fn batch(&mut self, dice: &mut Dice) {
        let operands = dice.between(2, 4);
        for _ in 0..dice.between(2, 5) {
            let first = dice.between(0, operands - 1);
            let (second, kept) = ((first + dice.between(1, operands - 1)) % operands, dice.one_in(2));
            self.label(dice.pick(&[2, 3, 3, 4, 5, 8, 12]), [first].into_iter().chain((!kept).then_some(second)), kept);
        }
        self.transpose(dice, 2);
        let holders: Vec<usize> = (0..operands).filter(|&operand| operand == 0 || !dice.one_in(4)).collect();
        let batch = self.label(dice.between(50, 30_000), holders, true);
        for term in self.terms.iter_mut().chain([&mut self.output]).filter(|term| term.last() == Some(&batch)) {
            term.rotate_right(usize::from(!dice.one_in(6)));
        }
    }

    /// Small operators on some axes of one large tensor.
    fn gates(&mut self, dice: &mut Dice) {
        let qubits = dice.one_in(2);
        for _ in 0..if qubits { dice.between(6, 17) } else { dice.between(3, 5) } {
            self.label(if qubits { 2 } else { dice.pick(&[2, 3, 4, 6, 8, 8, 40, 300]) }, [0], true);
        }
        for gate in 1..=dice.between(1, 3) {
            for _ in 0..dice.between(1, 2) {
                let axis = dice.between(0, self.output.len() - 1);
                let old = self.output[axis];
                if self.extents[old] <= 8 && !self.terms.get(gate).is_some_and(|term| term.contains(&old)) {
                    self.output[axis] = self.label(self.extents[old], [gate], false);
                    self.terms[gate].push(old);
                }
            }
        }
    }

    /// Many operands, with labels in up to three of them and parts that may not be connected.
    fn graph(&mut self, dice: &mut Dice) {
        let operands = dice.between(3, 16);
        self.terms = vec![Vec::new(); operands];
        for _ in 0..dice.between(3, 14) {
            let holders: Vec<usize> = (0..dice.between(2, 3)).map(|_| dice.between(0, operands - 1)).collect();
            self.label(dice.pick(&[2, 2, 2, 3, 4, 9, 20]), holders, dice.one_in(4));
        }
        self.transpose(dice, 1);
    }

    /// Halves the largest extent until the terms, those of one element, and each tensor are few enough.
    fn shrink(&mut self, work: usize) {
        let all: Vec<usize> = (0..self.extents.len()).collect();
        let elements = work.min(work.isqrt() * 64);
        let tensors = self.terms.iter().chain([&self.output]).map(|term| (term, elements));
        // The oracle sums each element that it samples term by term.
        let summed: Vec<usize> = all.iter().copied().filter(|label| !self.output.contains(label)).collect();
        for (labels, most) in tensors.chain([(&all, work), (&summed, (1 << 20) / self.terms.len().max(1))]) {
            while labels.iter().map(|&label| self.extents[label].max(1) as f64).product::<f64>() > most as f64 {
                let largest = labels.iter().copied().max_by_key(|&label| self.extents[label]).unwrap();
                self.extents[largest] = self.extents[largest].div_ceil(2);
            }
        }
    }

    /// The network in some spelling, and its operands' shapes. A few axes become extents of 1, which broadcast.
    pub fn spell(&self, dice: &mut Dice) -> (String, Vec<Vec<usize>>) {
        let mut letters: Vec<char> = ('a'..='z').chain('A'..='Z').collect();
        if dice.one_in(4) {
            letters.splice(..0, ['×', 'α', '中', '𝑥', 'À']);
            dice.shuffle(&mut letters[..40]);
        }
        let mut shapes: Vec<Vec<usize>> =
            self.terms.iter().map(|term| term.iter().map(|&label| self.extents[label]).collect()).collect();
        for (term, shape) in self.terms.iter().zip(&mut shapes) {
            if !term.is_empty() && dice.one_in(12) {
                let label = dice.pick(term);
                term.iter().zip(shape).filter(|(own, _)| **own == label).for_each(|(_, extent)| *extent = 1);
            }
        }
        let hidden: Option<Vec<usize>> =
            dice.one_in(6).then(|| (0..dice.between(0, 2)).map(|_| dice.between(1, 3)).collect());
        let spell = |term: &[usize]| term.iter().map(|&label| letters[label].to_string()).collect::<Vec<_>>();
        let mut terms: Vec<Vec<String>> = self.terms.iter().map(|term| spell(term)).collect();
        let mut output = spell(&self.output);
        if let Some(hidden) = hidden {
            for (term, shape) in terms.iter_mut().zip(&mut shapes) {
                let (at, rank) = (dice.between(0, term.len()), dice.between(0, hidden.len()));
                term.insert(at, "...".into());
                let extents =
                    hidden[hidden.len() - rank..].iter().map(|&extent| if dice.one_in(4) { 1 } else { extent });
                shape.splice(at..at, extents);
            }
            if !dice.one_in(4) {
                output.insert(dice.between(0, output.len()), "...".into());
            }
        }
        let space = if dice.one_in(8) { dice.pick(&[" ", "\t", "\u{a0}\n"]) } else { "" };
        let mut terms: Vec<String> = terms.iter().map(|term| term.join(space)).collect();
        // An implicit output keeps every label that occurs once, which could be too many but for tiny extents.
        let implicit = self.extents.iter().product::<usize>() < 20_000 && dice.one_in(4);
        while terms.len() > 1 && self.extents.iter().product::<usize>() < 1 << 21 && dice.one_in(5) {
            let first = dice.between(0, terms.len() - 1);
            let group: Vec<String> = terms.drain(first..=dice.between(first, terms.len() - 1)).collect();
            terms.insert(first, format!("({})", group.join(",")));
        }
        let inputs = terms.join(&format!("{space},"));
        (if implicit { inputs } else { format!("{inputs}{space}->{}", output.join(space)) }, shapes)
    }
}
