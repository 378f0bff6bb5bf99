//! Cuts a block-sparse contraction into parts: until each keeps the memory limit, or further where that costs little.

use super::Request;
use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::order::Pairs;
use crate::program::block_sparse::{Operands, Rates, TableProgram, lower};

/// A contraction is halved at most so many times in a row: to keep the memory limit, and to take the memory that the
/// device prefers.
const MOST_HALVINGS: usize = 12;
const MOST_OPTIONAL_HALVINGS: usize = 7;

/// Slices that are not needed may be modelled to take so many times as long as the whole.
const MOST_SLOWDOWN: f64 = 1.15;

/// The most parts that an independent product is cut into. Each looks at all blocks of one input while it is lowered.
const MOST_PARTS: usize = 64;

pub(super) struct Slicer<'a> {
    pub request: &'a Request,
    pub pairs: &'a Pairs,
    pub rates: &'a Rates,
    pub backend: &'a dyn Backend,
    /// The bytes of any copy of the result.
    pub result: usize,
}

impl Slicer<'_> {
    /// The bytes that a run of `program` takes beside the copies of its operands.
    pub fn peak(&self, program: &TableProgram) -> usize {
        let others = self.result + self.backend.table_workspace(program);
        program.arenas.iter().fold(others, |sum, &bytes| sum.saturating_add(bytes))
    }

    fn fits(&self, program: &TableProgram, limit: usize) -> bool {
        self.peak(program).saturating_add(self.request.reserved) <= limit
            && program.temporaries.iter().all(|temporary| temporary.bytes <= self.rates.largest)
    }

    /// Adds the programs of a part's two halves to `done`, and says whether they fit after `halvings` at most. `loads`
    /// has, by mode, the elements of the part's temporaries that have it.
    fn halve(
        &self,
        part: &Operands,
        loads: &[f64],
        (limit, halvings): (usize, usize),
        done: &mut Vec<TableProgram>,
    ) -> Result<bool> {
        // The mode that most of the temporaries have repeats the least work, and a long one leaves the largest blocks.
        let extent = |mode: usize| part.sections[mode].iter().sum::<usize>();
        let gain = |mode: usize| loads[mode] * (extent(mode) as f64).ln();
        let mode = (0..loads.len()).filter(|&mode| extent(mode) > 1).max_by(|&a, &b| gain(a).total_cmp(&gain(b)));
        let Some(mode) = mode.filter(|_| halvings > 0) else { return Ok(false) };
        for range in [0..extent(mode) / 2, extent(mode) / 2..extent(mode)] {
            let half = part.slice(mode, range);
            let (program, loads) = lower(&half, self.pairs, Some(done.len()), (self.rates, self.request.dtype))?;
            if self.fits(&program, limit) {
                done.push(program);
            } else if !self.halve(&half, &loads, (limit, halvings - 1), done)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The programs that run one after another. There is at least one.
    pub fn programs(&self, operands: &Operands) -> Result<Vec<TableProgram>> {
        let Request { dtype, limit, reserved, .. } = *self.request;
        let ((whole, loads), mut slices) = (lower(operands, self.pairs, None, (self.rates, dtype))?, Vec::new());
        if !self.fits(&whole, limit) {
            let fits = reserved <= limit && self.halve(operands, &loads, (limit, MOST_HALVINGS), &mut slices)?;
            let needed = self.peak(&whole).saturating_add(reserved);
            return if fits { Ok(slices) } else { Err(Error::MemoryLimit { limit, needed }) };
        }
        let price = |program: &TableProgram| program.tables.iter().map(|table| self.rates.of_table(table)).sum::<f64>();
        let count = (self.peak(&whole) / self.rates.cached).min(MOST_PARTS);
        if count > 1
            && let parts @ [_, _, ..] = &operands.independent(count)[..]
        {
            let parts = parts.iter().map(|part| Ok(lower(part, self.pairs, None, (self.rates, dtype))?.0));
            let (parts, bytes) = (parts.collect::<Result<Vec<_>>>()?, self.peak(&whole).saturating_add(reserved));
            if parts.iter().all(|part| self.fits(part, bytes))
                && parts.iter().map(price).sum::<f64>() <= MOST_SLOWDOWN * price(&whole)
            {
                return Ok(parts);
            }
        }
        // Where fine slices cost too much, coarse ones may not.
        for preferred in [1, 2, 8].map(|factor| self.rates.preferred.saturating_mul(factor)) {
            let bounds = (preferred.saturating_add(reserved), MOST_OPTIONAL_HALVINGS);
            if !self.fits(&whole, bounds.0)
                && self.halve(operands, &loads, bounds, &mut slices)?
                && slices.iter().map(price).sum::<f64>() <= MOST_SLOWDOWN * price(&whole)
            {
                return Ok(slices);
            }
            slices.clear();
        }
        Ok(vec![whole])
    }
}
