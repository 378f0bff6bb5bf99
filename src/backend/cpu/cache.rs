//! The sizes of a core's caches, as Linux reports them, and of the blocks that the kernels keep there.
//!
//! They are read once, and not from whichever core happens to run the thread, so plans repeat on one machine.

use std::sync::LazyLock;

/// The bytes of a cache line.
pub(super) const LINE: usize = 64;

/// The data caches that one core has to itself, or its share of them.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Caches {
    l1_bytes: usize,
    l1_ways: usize,
    l2_bytes: usize,
}

/// The caches of the Zen 3 on which the kernels' blocks were chosen. They stand for those that are not reported.
///
/// Blocks shrink with smaller caches, but do not grow with larger ones. On a Xeon with 48 KiB and 1.25 MiB that changed the
/// mean time of 36 contractions by under 1%, and made some a tenth slower.
const USUAL: Caches = Caches { l1_bytes: 32 << 10, l1_ways: 8, l2_bytes: 512 << 10 };

static CACHES: LazyLock<Caches> = LazyLock::new(|| {
    let listed = from_sysfs(&|file| std::fs::read_to_string(format!("/sys/devices/system/cpu/{file}")).ok());
    listed.filter(Caches::is_plausible).unwrap_or(USUAL)
});

impl Caches {
    /// Virtual machines and emulators may report anything.
    fn is_plausible(&self) -> bool {
        (16 << 10..=256 << 10).contains(&self.l1_bytes)
            && (2..=32).contains(&self.l1_ways)
            && (self.l1_bytes / self.l1_ways).is_power_of_two()
            && (128 << 10..=64 << 20).contains(&self.l2_bytes)
    }
}

/// The caches of the first core, from the files that `read` finds in Linux's folder of CPUs.
fn from_sysfs(read: &dyn Fn(&str) -> Option<String>) -> Option<Caches> {
    /// The CPUs in a list such as `0-3,8`.
    fn count(list: &str) -> Option<usize> {
        let span = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            last.parse::<usize>().ok()?.checked_sub(first.parse().ok()?)?.checked_add(1)
        };
        list.split(',').map(span).sum()
    }
    let field = |index: usize, name: &str| Some(read(&format!("cpu0/cache/index{index}/{name}"))?.trim().to_owned());
    let is_data =
        |index: usize, level: &str| Some(field(index, "level")? == level && field(index, "type")? != "Instruction");
    let find = |level: &str| (0..4).find(|&index| is_data(index, level) == Some(true));
    let bytes = |index: usize| field(index, "size")?.strip_suffix('K')?.parse::<usize>().ok()?.checked_mul(1024);
    let sharers = |index: usize| count(&field(index, "shared_cpu_list")?);
    let (l1, l2) = (find("1")?, find("2")?);
    // The threads that share an L1 cache are one core.
    let cores = (sharers(l2)? / sharers(l1)?).max(1);
    let l1_ways = field(l1, "ways_of_associativity")?.parse().ok()?;
    Some(Caches { l1_bytes: bytes(l1)?, l1_ways, l2_bytes: bytes(l2)? / cores })
}

/// Lines that lie a multiple of this many bytes apart fall into the same set of the L1 cache.
pub(super) fn l1_way_bytes() -> usize {
    CACHES.l1_bytes / CACHES.l1_ways
}

/// The lines of one set of the L1 cache that a block may count on.
pub(super) fn l1_ways() -> usize {
    CACHES.l1_ways.min(USUAL.l1_ways)
}

/// The bytes of a block that should stay in the L1 cache: three quarters of it, which leaves room for what streams by.
pub(super) fn l1_block_bytes() -> usize {
    CACHES.l1_bytes.min(USUAL.l1_bytes) / 4 * 3
}

/// The bytes of the L2 cache that the kernels count on.
pub(super) fn l2_bytes() -> usize {
    CACHES.l2_bytes.min(USUAL.l2_bytes)
}

/// The bytes of a panel of blocks that should stay in the L2 cache: a little under half of it.
pub(super) fn usual_panel_bytes() -> usize {
    panel_of(l2_bytes())
}

/// The same for all of a cache that is larger than usual. Products gain from it, as they pack their other input less often.
pub(super) fn l2_panel_bytes() -> usize {
    panel_of(CACHES.l2_bytes.min(4 * USUAL.l2_bytes))
}

fn panel_of(cache_bytes: usize) -> usize {
    cache_bytes / 16 * 7
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A listing whose rows are a cache's level, type, size, ways and sharers.
    fn listed(rows: &[[&str; 5]]) -> Option<Caches> {
        from_sysfs(&|file| {
            let (index, name) = file.strip_prefix("cpu0/cache/index")?.split_once('/')?;
            let names = ["level", "type", "size", "ways_of_associativity", "shared_cpu_list"];
            let column = names.iter().position(|&known| known == name)?;
            Some(format!("{}\n", rows.get(index.parse::<usize>().ok()?)?[column]))
        })
    }

    #[test]
    fn a_core_has_its_share_of_the_listed_caches() {
        let code = ["1", "Instruction", "64K", "8", "0"];
        let threads = [["1", "Data", "48K", "12", "0,32"], code, ["2", "Unified", "1280K", "20", "0,32"]];
        assert_eq!(listed(&threads), Some(Caches { l1_bytes: 48 << 10, l1_ways: 12, l2_bytes: 1280 << 10 }));
        let cluster = [code, ["1", "Data", "32K", "2", "0"], ["2", "Unified", "1024K", "16", "0-3"]];
        assert_eq!(listed(&cluster), Some(Caches { l1_bytes: 32 << 10, l1_ways: 2, l2_bytes: 256 << 10 }));
        assert!(listed(&threads).unwrap().is_plausible() && listed(&cluster).unwrap().is_plausible());
    }

    #[test]
    fn a_listing_with_gaps_or_nonsense_is_not_believed() {
        let l2 = ["2", "Unified", "512K", "8", "0"];
        assert_eq!(listed(&[l2]), None);
        assert_eq!(listed(&[["1", "Data", "32K", "8", ""], l2]), None);
        for (size, ways) in [("0K", "8"), ("32K", "0"), ("32K", "7")] {
            assert!(!listed(&[["1", "Data", size, ways, "0"], l2]).unwrap().is_plausible());
        }
    }
}
