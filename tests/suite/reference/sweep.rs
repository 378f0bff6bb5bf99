//! Random formulas that reduce a large matrix of scores, each beside plain loops that compute the same.

use std::collections::BTreeMap;

use fastrand::Rng;

/// The operands by name, row-major.
pub type Values = BTreeMap<&'static str, Vec<f64>>;

/// Each operand with its indices.
const OPERANDS: [(&str, &str); 8] =
    [("Q", "bgrd"), ("K", "bcd"), ("R", "bgre"), ("L", "bce"), ("V", "bcj"), ("B", "grc"), ("u", "c"), ("s", "br")];

/// One element of the matrix.
struct Point<'a> {
    formula: &'a RandomSweep,
    values: &'a Values,
    /// The positions along `b`, `g`, `r` and `c`.
    at: [usize; 4],
}

impl Point<'_> {
    /// The operand's elements along its last index, if that is none of the matrix's; and else its one element.
    fn of(&self, name: &str) -> &[f64] {
        let indices = OPERANDS.iter().find(|operand| operand.0 == name).unwrap().1;
        let (start, len) = indices.chars().fold((0, 1), |(start, _), index| {
            let (extent, own) = (self.formula.extent(index), "bgrc".find(index));
            (start * extent + own.map_or(0, |own| self.at[own]), own.map_or(extent, |_| 1))
        });
        &self.values[name][start..start + len]
    }

    fn sum(&self, names: [&str; 2], term: fn(f64, f64) -> f64) -> f64 {
        self.of(names[0]).iter().zip(self.of(names[1])).map(|(&x, &y)| term(x, y)).sum()
    }

    fn dot(&self) -> f64 {
        self.sum(["Q", "K"], |x, y| x * y)
    }
}

type Score = (&'static str, fn(&Point<'_>) -> f64);
const SCORES: [Score; 8] = [
    ("sum[d](Q[b,g,r,d] * K[b,c,d])", |p| p.dot()),
    ("sum[d](K[b,c,d] * Q[b,g,r,d]) * 0.5 + B[g,r,c]", |p| p.dot() * 0.5 + p.of("B")[0]),
    ("3 * tanh(sum[d](Q[b,g,r,d] * K[b,c,d]) / 3) - s[b,r]**2 * (r - c) / 1000", |p| {
        3.0 * (p.dot() / 3.0).tanh() - p.of("s")[0].powi(2) * (p.at[2] as f64 - p.at[3] as f64) / 1000.0
    }),
    ("u[c] - sum[d](Q[b,g,r,d] * K[b,c,d]) * s[b,r]", |p| p.of("u")[0] - p.dot() * p.of("s")[0]),
    ("sum[d](Q[b,g,r,d] * K[b,c,d]) * sigmoid(sum[e](R[b,g,r,e] * L[b,c,e]))", |p| {
        p.dot() / (1.0 + (-p.sum(["R", "L"], |x, y| x * y)).exp())
    }),
    ("sum[d](Q[b,g,r,d] * K[b,c,d]) + 1", |p| p.dot() + 1.0),
    ("-sum[e]((L[b,c,e] - 2 * R[b,g,r,e])**2) / 4", |p| -p.sum(["L", "R"], |x, y| (x - 2.0 * y).powi(2)) / 4.0),
    ("sin(u[c] * s[b,r] * (g + 1))", |p| (p.of("u")[0] * p.of("s")[0] * (p.at[1] + 1) as f64).sin()),
];

type Mask = (&'static str, fn(i64, i64) -> bool);
const MASKS: [Mask; 6] = [
    ("c <= r", |r, c| c <= r),
    ("r + 70 > c", |r, c| r + 70 > c),
    ("abs(r - c) < 90", |r, c| (r - c).abs() < 90),
    ("(c <= 2 * r) & (c >= r - 40)", |r, c| c <= 2 * r && c >= r - 40),
    ("~(c < 200 - r)", |r, c| c >= 200 - r),
    ("(c <= r) | (c < 5)", |r, c| c <= r || c < 5),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Attention,
    LogSumExp,
    Greatest,
    Best,
    KernelSum,
    Total,
}

/// `S` is the masked score.
const ENDINGS: [(&str, Ending); 10] = [
    ("Y[b,g,r,j] = sum[c](softmax[c](S[b,g,r,c]) * V[b,c,j])", Ending::Attention),
    ("Y[b,g,r,j] = sum[c](V[b,c,j] * softmax[c](S[b,g,r,c]))", Ending::Attention),
    (
        "m[b,g,r] = max[k](S[b,g,r,k]); E[b,g,r,c] = exp(S[b,g,r,c] - m[b,g,r])
         Y[b,g,r,j] = sum[c](E[b,g,r,c] / sum[n](E[b,g,r,n]) * V[b,c,j])",
        Ending::Attention,
    ),
    ("Y[b,g,r,j] = sum[c](exp(S[b,g,r,c] - logsumexp[c](S[b,g,r,c])) * V[b,c,j])", Ending::Attention),
    ("Y[b,g,r] = logsumexp[c](S[b,g,r,c])", Ending::LogSumExp),
    ("m[b,g,r] = max[c](S[b,g,r,c]); Y[b,g,r] = log(sum[c](exp(S[b,g,r,c] - m[b,g,r]))) + m[b,g,r]", Ending::LogSumExp),
    ("Y[b,g,r] = max[c](S[b,g,r,c])", Ending::Greatest),
    ("Y[b,g,r] = argmin[c](-S[b,g,r,c])", Ending::Best),
    ("Y[b,g,r,j] = sum[c](exp(S[b,g,r,c]) * V[b,c,j])", Ending::KernelSum),
    ("Y[b,g,r] = sum[c](exp(S[b,g,r,c]))", Ending::Total),
];

#[derive(Clone)]
pub struct RandomSweep {
    extents: BTreeMap<char, usize>,
    score: Score,
    mask: Option<Mask>,
    ending: (&'static str, Ending),
}

impl RandomSweep {
    /// Its matrix has at most about `most` elements. No row is masked whole.
    pub fn draw(rng: &mut Rng, most: usize) -> RandomSweep {
        let mut pick = |options: &[usize]| options[rng.usize(..options.len())];
        let [b, g, r] = [pick(&[1, 2, 3]), pick(&[1, 1, 2]), pick(&[3, 17, 64, 100, 129, 260])];
        let c = pick(&[r, 64, 131, 256, 333, 1500, 4099]).min(most / (b * g * r)).max(r.min(64));
        let [d, j] = [pick(&[3, 8, 24, 32, 40, 64, 128, 272]), pick(&[2, 3, 8, 24, 33, 64, 136])].map(|it| it.min(c));
        let extents = BTreeMap::from_iter("bgrcdej".chars().zip([b, g, r, c, d, pick(&[2, 3, 16]).min(c), j]));
        let leaves_some = |mask: &Mask| (0..r as i64).all(|row| (0..c as i64).any(|column| mask.1(row, column)));
        let mask = MASKS.get(rng.usize(..2 * MASKS.len())).copied().filter(leaves_some);
        RandomSweep { extents, score: rng.choice(SCORES).unwrap(), mask, ending: rng.choice(ENDINGS).unwrap() }
    }

    pub fn extent(&self, index: char) -> usize {
        self.extents[&index]
    }

    pub fn text(&self) -> String {
        let score =
            self.mask.map_or(self.score.0.to_owned(), |mask| format!("where({}, {}, -inf)", mask.0, self.score.0));
        format!("S[b,g,r,c] = {score}\n{}", self.ending.0)
    }

    /// The operands that the text reads, with their shapes.
    pub fn operands(&self) -> Vec<(&'static str, Vec<usize>)> {
        let used = OPERANDS.into_iter().filter(|operand| {
            self.text().contains(&format!(" {}[", operand.0)) || self.text().contains(&format!("({}[", operand.0))
        });
        used.map(|(name, indices)| (name, indices.chars().map(|index| self.extent(index)).collect())).collect()
    }

    /// Whether the result has positions, and not values.
    pub fn selects(&self) -> bool {
        self.ending.1 == Ending::Best
    }

    /// Whether the result has a derivative everywhere.
    pub fn is_smooth(&self) -> bool {
        !matches!(self.ending.1, Ending::Best | Ending::Greatest)
    }

    /// The masked scores, row by row.
    pub fn scores(&self, values: &Values) -> Vec<Vec<f64>> {
        let [b, g, r, c] = ['b', 'g', 'r', 'c'].map(|index| self.extent(index));
        let score = |row: usize, column: usize| match self.mask {
            Some(mask) if !mask.1((row % r) as i64, column as i64) => f64::NEG_INFINITY,
            _ => self.score.1(&Point { formula: self, values, at: [row / (g * r), row / r % g, row % r, column] }),
        };
        (0..b * g * r).map(|row| (0..c).map(|column| score(row, column)).collect()).collect()
    }

    /// The result, row-major. For a selection that is the score at the best position.
    pub fn evaluate(&self, values: &Values) -> Vec<f64> {
        let (width, rows) = (self.extent('j'), self.extent('g') * self.extent('r'));
        let reduce = |(row, scores): (usize, Vec<f64>)| {
            let powers: Vec<f64> = scores.iter().map(|score| score.exp()).collect();
            let total: f64 = powers.iter().sum();
            let weighted = |divisor: f64| {
                let own = &values["V"][row / rows * scores.len() * width..];
                (0..width)
                    .map(|j| {
                        powers.iter().zip(own[j..].iter().step_by(width)).map(|(p, v)| p * v).sum::<f64>() / divisor
                    })
                    .collect()
            };
            match self.ending.1 {
                Ending::Attention => weighted(total),
                Ending::KernelSum => weighted(1.0),
                Ending::LogSumExp => vec![total.ln()],
                Ending::Total => vec![total],
                Ending::Greatest | Ending::Best => vec![scores.iter().copied().fold(f64::NEG_INFINITY, f64::max)],
            }
        };
        self.scores(values).into_iter().enumerate().flat_map(reduce).collect()
    }
}
