//! The three launches that sort by one digit.

use super::scan::scan;
use super::{List, Sort, THREADS};
use crate::backend::gpu::kernel::{Builder, Expr, Memory, Ty, Unroll, Value};
use crate::types::DType;

/// A block sorts *words*: an entry's digit above its place in the block, which has so many bits.
const PLACE_BITS: usize = 12;
/// It sorts them by so many bits at a time, for each value of which every thread has a 16-bit counter.
const ROUND_BITS: usize = 4;
/// The words that hold a thread's counters, two each.
const COUNTER_WORDS: usize = 8;

/// So many blocks that move entries share a multiprocessor, which hides their barriers.
const RESIDENT_BLOCKS: usize = 4;

impl Sort<'_> {
    /// The thread's entries: the place of each in the block, its slot in the list, and whether it exists.
    fn own<'b>(&self, b: &'b Builder) -> Vec<[Expr<'b>; 3]> {
        let (first, entries) = (b.block() * (self.items * THREADS), b.param(self.table.entries));
        let places = (0..self.items).map(|item| b.thread() + item * THREADS);
        places.map(|place| [place, first + place, (first + place).lt(entries)]).collect()
    }

    fn digits<'b>(&self, b: &'b Builder, pass: usize) -> impl Fn(Expr<'b>) -> Expr<'b> {
        let (shift, mask) = (b.param(pass * self.digit_bits()), b.param((1 << self.digit_bits()) - 1));
        move |key| (key >> shift) & mask
    }

    /// The function that gives the key in a slot before a pass, where a condition holds.
    fn keys_before<'a, 'b: 'a>(
        &'a self,
        b: &'b Builder,
        pass: usize,
    ) -> Box<dyn Fn(Expr<'b>, Expr<'b>) -> Expr<'b> + 'a> {
        match pass.checked_sub(1).map(|before| self.list(b, before)) {
            None => Box::new(self.keys(b)),
            Some(List { memory, keys }) => Box::new(move |exists, slot| memory.get_index_if(exists, keys + slot)),
        }
    }

    /// Where the sums of the rows of counts start.
    fn totals<'b>(&self, b: &'b Builder) -> Expr<'b> {
        b.param((THREADS + 1) * self.blocks())
    }

    /// Whether any key is less than the one before. The first pass's sums have found that out.
    fn is_unsorted<'b>(&self, b: &'b Builder) -> Expr<'b> {
        b.index(0).lt(self.counts(b).get_index(self.totals(b) + THREADS))
    }

    pub(super) fn count_digits(&self, b: &Builder, pass: usize) {
        let (bins, thread, blocks) = (b.workgroup(DType::I32, THREADS + 1), b.thread(), b.param(self.blocks()));
        bins.set_index(thread, b.index(0));
        b.when(thread.equals(0), || bins.set_index(THREADS, b.index(0)));
        b.barrier();
        b.when(if pass == 0 { b.boolean(true) } else { self.is_unsorted(b) }, || {
            let (own, key, digit) = (self.own(b), self.keys_before(b, pass), self.digits(b, pass));
            let keys: Vec<Expr<'_>> = own.iter().map(|&[_, slot, exists]| key(exists, slot)).collect();
            let mut falls = b.boolean(false);
            for (&[_, slot, exists], &own) in own.iter().zip(&keys).filter(|_| pass == 0) {
                falls = falls | (exists & own.lt(key(exists, (slot - 1).max(0))));
            }
            own.iter().zip(keys).for_each(|(own, key)| b.when(own[2], || bins.count(digit(key))));
            b.when(falls, || bins.count(b.index(THREADS)));
        });
        b.barrier();
        let store = |bin| self.counts(b).set_index(bin * blocks + b.block(), bins.get_index(bin));
        store(thread);
        b.when(b.boolean(pass == 0) & thread.equals(0), || store(b.index(THREADS)));
    }

    /// Each block replaces the counts of one row by the sums of those before them.
    pub(super) fn sum_counts(&self, b: &Builder) {
        let (counts, blocks, each) = (self.counts(b), b.param(self.blocks()), b.param(self.blocks().div_ceil(THREADS)));
        let (row, first) = (b.block() * blocks, b.thread() * each);
        let (start, end, sum) = (row + first, row + (first + each).min(blocks), b.var(b.index(0)));
        b.stride(start, end, 1, Unroll::By(4), |at| sum.set(sum.get() + counts.get_index(at)));
        let (before, total) = scan(b, self.limits, self.table.dtype(), sum.get());
        sum.set(before);
        b.stride(start, end, 1, Unroll::By(4), |at| {
            let (before, count) = (sum.get(), counts.get_index(at));
            counts.set_index(at, before);
            sum.set(before + count);
        });
        b.when(b.thread().equals(0), || counts.set_index(self.totals(b) + b.block(), total));
    }

    pub(super) fn move_entries(&self, b: &Builder, pass: usize) {
        let to = self.list(b, pass);
        b.resident_blocks(RESIDENT_BLOCKS);
        let keep_order = || {
            let (own, key) = (self.own(b), self.keys(b));
            let keys: Vec<Expr<'_>> = own.iter().map(|&[_, slot, exists]| key(exists, slot)).collect();
            for ([_, slot, exists], key) in own.into_iter().zip(keys) {
                b.when(exists, || {
                    [(slot, slot), (to.keys + slot, key)].iter().for_each(|it| to.memory.set_index(it.0, it.1))
                });
            }
        };
        let is_last = b.boolean(pass + 1 == self.passes());
        b.branch(self.is_unsorted(b), || self.move_unsorted(b, pass, to), || b.when(is_last, keep_order));
    }

    fn move_unsorted<'b>(&self, b: &'b Builder, pass: usize, to: List<'b>) {
        let (thread, dtype, size) = (b.thread(), self.table.dtype(), self.items * THREADS);
        let (words, counters) = (b.workgroup(DType::I32, size), b.workgroup(DType::I32, COUNTER_WORDS * THREADS));
        let (keys, entries) = (b.workgroup(dtype, size), (pass > 0).then(|| b.workgroup(dtype, size)));
        let (own, key, digit) = (self.own(b), self.keys_before(b, pass), self.digits(b, pass));
        let from = (pass > 0).then(|| self.list(b, pass - 1).memory);
        let load =
            |&[_, slot, exists]: &[Expr<'b>; 3]| (key(exists, slot), from.map(|it| it.get_index_if(exists, slot)));
        let loaded: Vec<_> = own.iter().map(load).collect();
        let total = self.counts(b).get_index(self.totals(b) + thread);
        let earlier = self.counts(b).get_index(thread * b.param(self.blocks()) + b.block());
        for (&[place, _, exists], (key, entry)) in own.iter().zip(loaded) {
            // Places past the end of the list have the greatest digit, and so stay last.
            words.set_index(place, (exists.select(digit(key), THREADS - 1) << PLACE_BITS) | place);
            keys.set_index(place, key);
            entries.zip(entry).into_iter().for_each(|(entries, entry)| entries.set_index(place, entry));
        }
        // For each digit: the slot of the block's first entry with it, and later that slot less the entry's place.
        let bases = b.workgroup(dtype, THREADS);
        bases.set_index(thread, scan(b, self.limits, dtype, total).0 + earlier);
        for round in 0..self.digit_bits().div_ceil(ROUND_BITS) {
            self.sort_words(b, words, counters, PLACE_BITS + round * ROUND_BITS);
        }

        let sorted: Vec<Expr<'b>> = own.iter().map(|own| words.get_index(own[0])).collect();
        for (&[place, _, exists], &word) in own.iter().zip(&sorted) {
            let digit = word >> PLACE_BITS;
            let is_first = (words.get_index((place - 1).max(0)) >> PLACE_BITS).lt(digit);
            b.when(exists & is_first, || bases.set_index(digit, bases.get_index(digit) - place));
        }
        b.barrier();
        for ([place, _, exists], word) in own.into_iter().zip(sorted) {
            let (slot, old) = (bases.get_index(word >> PLACE_BITS) + place, word & ((1usize << PLACE_BITS) - 1));
            let (key, entry) = (keys.get_index(old), entries.map_or(b.block() * size + old, |it| it.get_index(old)));
            b.when(exists, || {
                to.memory.set_index(slot, entry);
                to.memory.set_index(to.keys + slot, key);
            });
        }
    }

    /// Sorts the block's words by a few of their bits, and keeps the order of equal ones. A barrier comes before.
    fn sort_words<'b>(&self, b: &'b Builder, words: Memory<'b>, counters: Memory<'b>, shift: usize) {
        // A thread counts its consecutive words in two registers, with four bits for each value.
        let (thread, mut nibbles) = (b.thread(), [b.integer(Ty::U32, 0); 2]);
        let mut ranked = Vec::new();
        for item in 0..self.items {
            let word = words.get_index(thread * self.items + item);
            let (low, is_high) = ((word >> shift) & 7, ((word >> shift) & 8).equals(8));
            let at = (low * 4).cast(Ty::U32);
            let (before, one) = ((is_high.select(nibbles[1], nibbles[0]) >> at) & 15, b.integer(Ty::U32, 1) << at);
            nibbles = [nibbles[0] + (!is_high).select(one, 0), nibbles[1] + is_high.select(one, 0)];
            ranked.push((word, low, is_high, before.cast(b.index_ty())));
        }
        for low in 0..COUNTER_WORDS {
            let [first, second] = nibbles.map(|nibbles| (nibbles >> (4 * low)) & 15);
            counters.set_index(thread + low * THREADS, (first | (second << 16)).cast(b.index_ty()));
        }
        b.barrier();

        // The counters now lie in the order of the result, with all the low halves before the high ones.
        let counts = counters.load(thread * COUNTER_WORDS, COUNTER_WORDS);
        let counts: Vec<Expr<'b>> = counts.into_iter().map(|count| count.index().cast(b.index_ty())).collect();
        let (before, total) = scan(b, self.limits, DType::I32, counts.iter().fold(b.index(0), |sum, &it| sum + it));
        let next = |sum: &mut Expr<'b>, &count: &Expr<'b>| Some(Value::of_index(std::mem::replace(sum, *sum + count)));
        let sums: Vec<Value<'b>> = counts.iter().scan(before + ((total & 0xffff) << 16), next).collect();
        counters.store(thread * COUNTER_WORDS, &sums);
        b.barrier();

        let places = ranked.into_iter().map(|(word, low, is_high, before)| {
            let pair = counters.get_index(low * THREADS + thread);
            (is_high.select(pair >> 16, pair & 0xffff) + before, word)
        });
        places.collect::<Vec<_>>().into_iter().for_each(|(place, word)| words.set_index(place, word));
        b.barrier();
    }
}
