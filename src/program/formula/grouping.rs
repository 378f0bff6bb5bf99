//! Grouped products: where positions pick one of a few matrices for each row, the rows are sorted into tiles.
//!
//! All the rows of a tile have one matrix, so the tiles are the batch of an ordinary product. There are as many as the
//! worst positions could need, so no extent depends on the data and the host never waits.

use super::addressing::Axis;
use super::choices::Choice;
use super::draft::{Mark, Term, distinct};
use super::phases::Phases;
use crate::error::Result;
use crate::program::{Node, Pointwise, Positions, SortedTable};
use crate::types::{Mode, Modes, Reducer};

/// The most matrices. Each tile of a GPU walks through all their counts.
const MOST_MATRICES: usize = 1 << 14;
/// With fewer rows for each matrix, the tiles would be mostly padding.
const FEWEST_ROWS: f64 = 4.0;
/// Counts of rows stay far below what 32 bits hold.
const MOST_ROWS: f64 = (1 << 27) as f64;

/// The entries of some positions, in tiles.
struct Tiles {
    /// The modes of the positions, and then those of the tiles and of a tile's rows.
    entries: Modes,
    modes: [Mode; 2],
    /// The parts of the [`SortedTable`].
    rows: usize,
    occupants: usize,
    owners: usize,
}

/// The rows in a tile, where each matrix has so many on average. Half a tile of each is padding. That costs the CPU its
/// full share of arithmetic, while tensor cores wait for the matrices unless their tiles are tall.
fn tile_rows(average: f64, is_host: bool) -> usize {
    let (wanted, least) = if is_host { (average / 5.0, 8) } else { (average, 16) };
    (wanted as usize).next_power_of_two().clamp(least, 128)
}

impl Phases {
    /// `None` unless the positions suit tiles, and those have been chosen.
    fn tiles(&mut self, positions: usize, matrices: usize) -> Result<Option<Tiles>> {
        let (entries, count) = (self.draft.modes(Term::Value(positions)), self.draft.elements(positions));
        let suits = matrices <= MOST_MATRICES && (FEWEST_ROWS * matrices as f64..MOST_ROWS).contains(&count);
        if !suits || !self.draft.choices.takes(Choice::GroupsRows) {
            return Ok(None);
        }
        let tile = tile_rows(count / matrices as f64, self.draft.choices.is_host);
        let (argument, table): (usize, SortedTable) = self.sort(&[(positions, matrices)], tile)?;
        let modes = [table.tiles(), tile].map(|extent| self.draft.fresh(extent));
        let mut part = |start: usize, modes: &[Mode]| self.dense_window(argument, start, modes, table.dtype());
        let (rows, occupants) = (part(table.rows(), &entries), part(table.occupants(), &modes));
        Ok(Some(Tiles { owners: part(table.owners(), &modes[..1]), entries, modes, rows, occupants }))
    }

    /// `x` with tiles in place of the modes of the entries. It is 0 in the padding if it has the slowest of them.
    fn in_tiles(&mut self, x: usize, tiles: &Tiles) -> Result<usize> {
        let (mut others, dtype) = (self.draft.modes(Term::Value(x)), self.draft.dtype(tiles.occupants));
        let own: Modes = tiles.entries.iter().copied().filter(|mode| others.contains(mode)).collect();
        others.retain(|mode| !own.contains(mode));
        let x = self.stored_value(x, &[&own[..], &others].concat())?;
        others = self
            .draft
            .graph
            .memory_order(self.draft.graph.root(x))
            .iter()
            .map(|&own| self.draft.graph.seen(x, own))
            .collect();
        others = distinct(others.into_iter().filter(|mode| !own.contains(mode)));
        let mut axes: Vec<Axis> = others.iter().map(|&mode| Axis::plain(mode)).collect();
        for (at, &mode) in tiles.entries.iter().enumerate().filter(|(_, mode)| own.contains(mode)) {
            let faster = self.draft.size(&tiles.entries[at + 1..]) as i64;
            let (extent, m) = (self.draft.graph.extents[mode] as i64, self.draft.math(dtype));
            let mut position = Term::Value(tiles.occupants);
            if faster > 1 {
                position = m.divide(position, m.number(faster));
            }
            if at > 0 {
                position = m.subtract(position, m.multiply(m.divide(position, m.number(extent)), m.number(extent)));
            }
            let position = self.draft.tensor(position, dtype);
            axes.push(Axis::computed(mode, self.stored_value(position, &tiles.modes)?));
        }
        // The copy keeps the rows whole, which no layout that a product might prefer would make up for.
        let modes = distinct(tiles.modes.into_iter().chain(others));
        let rows = self.gather(x, &axes, modes.clone());
        self.stored_value(rows, &modes)
    }

    /// The value of `node` by a grouped product, if one of its factors is a matrix that positions pick.
    pub(super) fn grouped_product(&mut self, node: &Node) -> Result<Option<usize>> {
        if node.reducer != Reducer::Sum || node.term != Pointwise::product(2) {
            return Ok(None);
        }
        let (kept, dtype) = (self.draft.modes(Term::Value(node.output)), self.draft.dtype(node.output));
        for side in 0..2 {
            let [picked, x] = [side, 1 - side].map(|input| node.inputs[input].value);
            let Some(writer) = self.draft.gatherer(picked) else { continue };
            let (mut gather, opened) = (self.draft.graph.nodes[writer].clone(), self.draft.open(picked, writer));
            let (&[lookup], &[matrix, positions]) = (&gather.lookups[..], &opened[..]) else { continue };
            let [own, entries, rows] = [matrix, positions, x].map(|value| self.draft.modes(Term::Value(value)));
            let is_matrix = own.iter().any(|mode| !rows.contains(mode))
                && own.iter().any(|mode| !kept.contains(mode))
                && own.iter().all(|mode| !entries.contains(mode));
            if lookup.kind != Positions::Listed || !is_matrix || !entries.iter().any(|mode| rows.contains(mode)) {
                continue;
            }
            let Some(tiles) = self.tiles(positions, lookup.extent)? else { continue };
            (gather.inputs[0].value, gather.inputs[1].value) = (matrix, tiles.owners);
            let modes = distinct([tiles.modes[0]].into_iter().chain(own));
            let mut product = node.clone();
            product.inputs[side].value = self.draft.push(gather, modes, self.draft.dtype(picked), Mark::Gather);
            product.inputs[1 - side].value = self.in_tiles(x, &tiles)?;

            let mut summed = self.draft.span([picked, x]);
            summed.retain(|mode| !kept.contains(mode));
            let late: Modes = summed.iter().copied().filter(|mode| entries.contains(mode)).collect();
            let between = if late.is_empty() { dtype } else { dtype.accumulator() };
            let sums = self.draft.add(product, &summed, between, Mark::None);
            let columns: Modes = kept.iter().copied().filter(|mode| !entries.contains(mode)).collect();
            let sums = self.store(Term::Value(sums), &[&tiles.modes[..], &columns].concat(), between)?;

            let row = self.draft.fresh(self.draft.size(&tiles.modes) as usize);
            let argument = self.draft.graph.values[sums].argument.as_ref().map_or(0, |argument| argument.index);
            let sums = self.dense_window(argument, 0, &[&[row], &columns[..]].concat(), between);
            let plain = columns.iter().map(|&mode| Axis::plain(mode));
            let axes: Vec<Axis> = plain.chain([Axis::computed(row, tiles.rows)]).collect();
            let result = self.gather(sums, &axes, distinct(entries.into_iter().chain(columns)));
            if late.is_empty() {
                return Ok(Some(result));
            }
            return Ok(Some(self.draft.add(self.draft.node(&[result], between), &late, dtype, Mark::None)));
        }
        Ok(None)
    }

    /// Where a scatter adds outer products to one of a few matrices, as the gradient of a grouped product does: makes it
    /// add those of whole tiles, which are matrix products.
    pub(super) fn group_scatter(&mut self, node: &mut Node, axes: &mut [Axis]) -> Result<()> {
        let (x, mut computed) = (node.inputs[0].value, axes.iter_mut().filter(|axis| !axis.is_plain()));
        let (Some(axis), None, Some(writer)) = (computed.next(), computed.next(), self.draft.writer(x)) else {
            return Ok(());
        };
        let (mut product, Some(positions)) = (self.draft.graph.nodes[writer].clone(), axis.positions) else {
            return Ok(());
        };
        let is_outer = self.draft.expands_product(&product) && !self.draft.reduces(&product);
        if !is_outer || !self.draft.fits(writer, node.compute) {
            return Ok(());
        }
        let (factors, entries) = (self.draft.open(x, writer), self.draft.modes(Term::Value(positions)));
        let has_entries = |&factor: &usize| entries.iter().all(|it| self.draft.graph.values[factor].modes.contains(it));
        if !factors.iter().all(has_entries) {
            return Ok(());
        }
        let Some(tiles) = self.tiles(positions, self.draft.graph.extents[axis.mode])? else { return Ok(()) };
        for (read, factor) in product.inputs.iter_mut().zip(factors) {
            read.value = self.in_tiles(factor, &tiles)?;
        }
        node.inputs[0].value = self.draft.add(product, &tiles.modes[1..], node.compute, Mark::None);
        axis.positions = Some(tiles.owners);
        Ok(())
    }
}
