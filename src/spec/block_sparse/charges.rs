//! The blocks that an abelian symmetry allows.

use rustc_hash::FxHashMap;

use super::{BlockStructure, check_blocks};
use crate::error::{Error, Result};
use crate::spec::desc::check_rank;

/// A number for each factor of the group. No sum over the axes of a tensor overflows it.
type Charge = Vec<i128>;

impl BlockStructure {
    /// The blocks whose sections' charges add up to `total`.
    ///
    /// The group is a product with a factor for each of `moduli`: U(1) for 0 or 1, and Zₙ for any other n. A charge has
    /// a number for each factor. `charges` has those of each axis's sections, one section after another. Negate them
    /// for an axis that points the other way.
    ///
    /// ```
    /// use einfold::BlockStructure;
    /// // An operator on two spins that keeps their total.
    /// let structure = BlockStructure::from_charges(&[[1, 2, 1]; 2], &[[-2, 0, 2], [2, 0, -2]], &[0], &[0])?;
    /// assert_eq!(structure, BlockStructure::new(&[[1, 2, 1]; 2], [[0, 0], [1, 1], [2, 2]])?);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Descriptor`] if a list has the wrong length, and as for [`BlockStructure::new`].
    pub fn from_charges(
        sections: &[impl AsRef<[usize]>],
        charges: &[impl AsRef<[i64]>],
        moduli: &[u64],
        total: &[i64],
    ) -> Result<BlockStructure> {
        check_rank(sections.len())?;
        let (rank, factors) = (sections.len(), moduli.len());
        if charges.len() != rank {
            return Err(Error::descriptor(format!("there are {rank} axes, but charges for {}", charges.len())));
        }
        if total.len() != factors {
            return Err(Error::descriptor(format!("the total charge {total:?} needs {factors} numbers")));
        }
        let mut axes: Vec<Vec<&[i64]>> = Vec::new();
        for (axis, (own, charges)) in sections.iter().zip(charges).enumerate() {
            let (count, charges) = (own.as_ref().len(), charges.as_ref());
            if Some(charges.len()) != count.checked_mul(factors) {
                let given = charges.len();
                return Err(Error::descriptor(format!(
                    "axis {axis} has {count} sections with {factors} charges each, but {given} are given"
                )));
            }
            axes.push((0..count).map(|section| &charges[section * factors..][..factors]).collect());
        }
        BlockStructure::new(sections, allowed(&axes, moduli, total)?)
    }
}

/// The coordinates of the allowed blocks. Only a prefix that can be completed is extended, so the time grows with them.
fn allowed(axes: &[Vec<&[i64]>], moduli: &[u64], total: &[i64]) -> Result<Vec<Vec<usize>>> {
    let add = |sum: &Charge, charge: &[i64], sign: i128| -> Charge {
        let sums = sum.iter().zip(charge).map(|(sum, &charge)| sum + sign * i128::from(charge));
        sums.zip(moduli).map(|(sum, &modulus)| if modulus > 1 { sum.rem_euclid(modulus.into()) } else { sum }).collect()
    };
    let zero = vec![0; moduli.len()];
    // Entry `n` has each sum of the last `n` axes' charges, and in how many ways it comes about.
    let mut ways: Vec<FxHashMap<Charge, usize>> = vec![[(zero.clone(), 1)].into_iter().collect()];
    for axis in axes.iter().skip(1).rev() {
        let (later, mut own) = (&ways[ways.len() - 1], FxHashMap::<Charge, usize>::default());
        check_blocks(later.len().saturating_mul(axis.len()))?;
        for ((sum, &count), charge) in later.iter().flat_map(|sum| axis.iter().map(move |charge| (sum, charge))) {
            let entry = own.entry(add(sum, charge, 1)).or_default();
            *entry = entry.saturating_add(count);
        }
        ways.push(own);
    }
    // The prefixes so far, by the charge that they still lack.
    let mut prefixes: FxHashMap<Charge, Vec<Vec<usize>>> = FxHashMap::default();
    prefixes.insert(add(&zero, total, 1), vec![Vec::new()]);
    for (axis, later) in axes.iter().zip(ways.iter().rev()) {
        let (mut longer, mut blocks) = (FxHashMap::<Charge, Vec<Vec<usize>>>::default(), 0usize);
        for (lacked, prefixes) in &prefixes {
            for (section, charge) in axis.iter().enumerate() {
                let rest = add(lacked, charge, -1);
                if let Some(count) = later.get(&rest) {
                    blocks = blocks.saturating_add(count.saturating_mul(prefixes.len()));
                    check_blocks(blocks)?;
                    longer.entry(rest).or_default().extend(prefixes.iter().map(|own| [own, &[section][..]].concat()));
                }
            }
        }
        prefixes = longer;
    }
    Ok(prefixes.remove(&zero).unwrap_or_default())
}
