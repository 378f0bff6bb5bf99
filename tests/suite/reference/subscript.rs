//! Random subscripts: affine ones, gathers, and the positions of scatters.

use std::fmt;

use einfold::DType;

use super::array::Value;
use super::formula::{INDICES, RandomFormula, some};
use super::{Array, Dice, Fill};

/// An offset, plus multiples of indices, plus perhaps an element of one of the formula's tensors of positions.
#[derive(Clone, Debug, Default)]
pub struct Subscript {
    offset: i128,
    terms: Vec<(i128, usize)>,
    gathered: Option<(usize, Vec<Subscript>)>,
}

impl Subscript {
    pub fn plain(index: usize) -> Subscript {
        Subscript { terms: vec![(1, index)], ..Subscript::default() }
    }

    pub fn as_index(&self) -> Option<usize> {
        if let (0, &[(1, index)], None) = (self.offset, &self.terms[..], &self.gathered) { Some(index) } else { None }
    }

    /// Its value where each index has its entry in `point`.
    fn at(&self, point: &[usize], formula: &RandomFormula) -> i128 {
        let gathered = self.gathered.as_ref().map_or(0, |(tensor, subscripts)| {
            let array = &formula.positions[*tensor];
            let steps = subscripts.iter().zip(&array.strides).map(|(own, &by)| own.at(point, formula) as isize * by);
            array.get(array.offset.wrapping_add_signed(steps.sum())).integer()
        });
        self.offset + gathered + self.terms.iter().map(|&(by, index)| by * point[index] as i128).sum::<i128>()
    }
}

impl fmt::Display for Subscript {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |&(by, index): &(i128, usize)| {
            if by == 1 { INDICES[index].into() } else { format!("{by} * {}", INDICES[index]) }
        };
        let mut parts: Vec<String> = self.terms.iter().map(term).collect();
        if let Some((tensor, subscripts)) = &self.gathered {
            parts.push(format!(
                "P{tensor}[{}]",
                subscripts.iter().map(Subscript::to_string).collect::<Vec<_>>().join(",")
            ));
        }
        if self.offset != 0 || parts.is_empty() {
            parts.push(self.offset.to_string());
        }
        f.write_str(&parts.join(" + "))
    }
}

impl RandomFormula {
    /// The number, in row-major order, of the element of a tensor of this shape; `None` if it has none there.
    pub fn locate<'a>(
        &self,
        subscripts: impl Iterator<Item = &'a Subscript>,
        shape: &[usize],
        point: &[usize],
    ) -> Option<usize> {
        subscripts.zip(shape).try_fold(0, |flat, (subscript, &extent)| {
            Some(flat * extent + usize::try_from(subscript.at(point, self)).ok().filter(|&at| at < extent)?)
        })
    }

    /// The least and the greatest value of a subscript's terms.
    fn reach(&self, terms: &[(i128, usize)]) -> [i128; 2] {
        let each = |&(by, index): &(i128, usize)| by * self.extents[index].saturating_sub(1) as i128;
        [i128::min, i128::max].map(|side| terms.iter().map(|term| side(each(term), 0)).sum())
    }

    /// A new tensor of positions from `low` to `high`, under these subscripts. In some, half of them are one position.
    fn gathered(
        &mut self,
        subscripts: Vec<Subscript>,
        shape: &[usize],
        [low, high]: [i128; 2],
        dice: &mut Dice,
    ) -> Subscript {
        let narrow = [DType::I8, DType::I16, DType::U8, DType::U32, DType::U64];
        let dtype = if dice.one_in(3) {
            dice.pick(&narrow[..if low < 0 { 2 } else { 5 }])
        } else {
            dice.pick(&[DType::I32, DType::I64])
        };
        let mut array = Array::scattered(shape, dtype, Fill::Random, true, dice);
        let (favourite, is_skewed) = (dice.rng.i128(low..=high), dice.one_in(3));
        for at in array.positions() {
            array.set(
                at,
                Value::Integer(if is_skewed && dice.rng.bool() { favourite } else { dice.rng.i128(low..=high) }),
            );
        }
        self.positions.push(array);
        Subscript { gathered: Some((self.positions.len() - 1, subscripts)), ..Subscript::default() }
    }

    /// A gather by `indices` along an axis of this extent. If it is padded, it may leave the axis.
    fn gather(&mut self, extent: usize, indices: &[usize], is_padded: bool, dice: &mut Dice) -> Subscript {
        let range = if is_padded { [-2, extent as i128 + 1] } else { [0, extent as i128 - 1] };
        let shape: Vec<usize> = indices.iter().map(|&index| self.extents[index]).collect();
        let subscripts = indices.iter().copied().map(Subscript::plain).collect();
        if dice.one_in(6) {
            let table = dice.between(1, 4);
            let inner = self.gathered(subscripts, &shape, [0, table as i128 - 1], dice);
            return self.gathered(vec![inner], &[table], range, dice);
        }
        let terms = indices.first().filter(|_| dice.one_in(4)).map(|&index| (dice.pick(&[1, -1]), index));
        let terms: Vec<_> = terms.into_iter().filter(|&(_, index)| self.extents[index] <= extent).collect();
        let [low, high] = self.reach(&terms);
        let subscript =
            Subscript { terms, ..self.gathered(subscripts, &shape, [range[0] - low, range[1] - high], dice) };
        let array = self.positions.last_mut().unwrap();
        if self.wants_stray && !is_padded && subscript.terms.is_empty() {
            let lowest = if array.dtype.name().starts_with('i') { dice.pick(&[-1, -100]) } else { 127 };
            let (stray, places) = (dice.pick(&[extent as i128, lowest]), array.positions());
            array.set(dice.pick(&places), Value::Integer(stray));
            (self.wants_stray, self.stray) = (false, Some(stray));
        }
        subscript
    }

    /// Any subscript for an axis of this extent. Unless it is padded, the extent is not 0.
    pub fn subscript(&mut self, extent: usize, scope: &[usize], is_padded: bool, dice: &mut Dice) -> Subscript {
        let fitting = scope.iter().find(|&&index| self.extents[index] == extent);
        if let Some(&index) = fitting.filter(|_| dice.one_in(3)) {
            return Subscript::plain(index);
        }
        let count = dice.pick(&[0, 1, 1, 1, 2, 2]);
        let indices = some(scope, count, dice);
        let terms: Vec<_> = indices.iter().map(|&index| (dice.pick(&[1, 1, 1, -1, 2, -2, 0]), index)).collect();
        let [low, high] = self.reach(&terms);
        let (room, margin) = (extent as i128 - 1 - (high - low), if is_padded { 2 } else { 0 });
        if dice.one_in(2) && (is_padded || room >= 0) {
            let subscript =
                Subscript { offset: dice.rng.i128(-margin..=room.max(0) + margin) - low, terms, gathered: None };
            // An index on its own must have the axis's extent.
            if subscript.as_index().is_none_or(|index| self.extents[index] == extent) {
                return subscript;
            }
        }
        self.gather(extent, &indices, is_padded, dice)
    }

    /// The axes of a statement in which `scope` are the indices. Now and then it scatters.
    pub fn left_side(&mut self, scope: &[usize], dice: &mut Dice) -> Vec<(usize, Subscript)> {
        let scatters = if dice.one_in(self.rarity(5)) { dice.pick(&[1, 1, 2]) } else { 0 };
        let targets: Vec<usize> =
            (0..scatters).map(|_| dice.between(0, INDICES.len() - 1)).filter(|&n| self.extents[n] > 0).collect();
        let kept = if targets.is_empty() { scope.len() } else { dice.between(0, scope.len()) };
        let mut axes: Vec<_> = scope[..kept].iter().map(|&index| (index, Subscript::plain(index))).collect();
        for (at, &target) in targets.iter().enumerate() {
            // The first has every index that is not kept, and any may have others.
            let others = scope.iter().enumerate().filter(|&(place, _)| (at == 0 && place >= kept) || dice.one_in(3));
            let indices: Vec<usize> = others.map(|(_, &index)| index).collect();
            let position = self.gather(self.extents[target], &indices, false, dice);
            axes.insert(dice.between(0, axes.len()), (target, position));
        }
        axes
    }
}
