//! Places temporaries so that those which are never alive together share bytes.

use std::collections::BTreeMap;

use super::{ALIGNMENT, Temporary};

/// How many of the largest temporaries are packed tightly, at quadratic cost. The rest reuse slots of their size class.
const PACKED: usize = 512;

/// A temporary, alive from the group that writes it to the last that reads it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Life {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

impl Life {
    fn meets(&self, other: &Life) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}

fn alignment(bytes: usize) -> usize {
    if bytes >= 256 { 256 } else { ALIGNMENT }
}

/// The temporaries and the arenas' sizes. `lives` are in the order of their first groups, and their bytes together
/// cannot overflow. Unless `shared`, an arena holds one temporary at a time.
pub(crate) fn place(lives: &[Life], shared: bool) -> (Vec<Temporary>, Vec<usize>) {
    let mut placed = vec![Temporary::default(); lives.len()];
    let mut arenas: Vec<usize> = Vec::new();
    let mut order: Vec<usize> = (0..lives.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(lives[index].bytes));
    let (large, small) = order.split_at_mut(PACKED.min(lives.len()));

    for (count, &index) in large.iter().enumerate() {
        let bytes = lives[index].bytes;
        let mut taken: Vec<Temporary> =
            large[..count].iter().filter(|&&other| lives[other].meets(&lives[index])).map(|&i| placed[i]).collect();
        taken.sort_unstable_by_key(|other| (other.arena, other.offset));
        let (mut arena, mut offset) = (0, 0);
        for other in taken {
            if !shared {
                arena += usize::from(other.arena == arena);
            } else if offset + bytes > other.offset {
                offset = offset.max((other.offset + other.bytes).next_multiple_of(alignment(bytes)));
            }
        }
        arenas.resize(arenas.len().max(arena + 1), 0);
        arenas[arena] = arenas[arena].max((offset + bytes).next_multiple_of(ALIGNMENT));
        placed[index] = Temporary { arena, offset, bytes };
    }

    small.sort_unstable();
    // Slots by their size, the last group that uses them, and where they are.
    let mut slots: BTreeMap<(usize, usize, usize), Temporary> = BTreeMap::new();
    for &mut index in small {
        let Life { bytes, first, last } = lives[index];
        let size = bytes.next_power_of_two().max(ALIGNMENT);
        let free = slots.range((size, 0, 0)..(size, first, 0)).next().map(|(&key, _)| key);
        let slot = free.and_then(|key| slots.remove(&key)).unwrap_or_else(|| {
            if !shared {
                arenas.push(0);
            }
            let arena = arenas.len() - 1;
            let offset = arenas[arena].next_multiple_of(alignment(size));
            arenas[arena] = offset + size;
            Temporary { arena, offset, bytes }
        });
        placed[index] = Temporary { bytes, ..slot };
        slots.insert((size, last, index), slot);
    }
    (placed, arenas)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn living_temporaries_never_share_bytes_and_dead_ones_do() {
        let mut rng = fastrand::Rng::with_seed(2);
        let lives: Vec<Life> =
            (0..900).map(|first| Life { bytes: rng.usize(1..5000), first, last: first + rng.usize(1..12) }).collect();
        for shared in [true, false] {
            let (placed, arenas) = place(&lives, shared);
            for (i, a) in placed.iter().enumerate() {
                assert!(a.offset.is_multiple_of(alignment(a.bytes)) && a.offset + a.bytes <= arenas[a.arena]);
                for (j, b) in placed[..i].iter().enumerate().filter(|&(j, _)| lives[i].meets(&lives[j])) {
                    let apart = shared && (a.offset + a.bytes <= b.offset || b.offset + b.bytes <= a.offset);
                    assert!(a.arena != b.arena || apart, "{i} and {j}");
                }
            }
            assert!(arenas.iter().sum::<usize>() < 150_000);
        }
    }
}
