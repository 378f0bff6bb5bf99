//! How much of device memory a warp's access, or a tile, touches.

use smallvec::SmallVec;

use super::thread_map::Bit;
use crate::program::Access;

/// The stretches of a tensor that all the combinations of some bits touch, where gaps under `unit` bytes do not count.
#[derive(Clone, Copy, Debug)]
pub(super) struct Runs {
    count: f64,
    pub bytes: usize,
    /// Each starts on a multiple of this.
    alignment: usize,
    unit: usize,
}

impl Runs {
    pub fn new(bits: impl IntoIterator<Item = Bit>, access: &Access, unit: usize) -> Runs {
        let (size, moving) = (access.dtype.size(), bits.into_iter().map(|bit| bit.stride));
        let mut strides: SmallVec<[usize; 24]> = moving.filter(|stride| (1..usize::MAX).contains(stride)).collect();
        strides.sort_unstable();
        let (mut count, mut bytes) = (1.0, size);
        for stride in strides {
            (count, bytes) = if stride < bytes + unit { (count, bytes + stride) } else { (2.0 * count, bytes) };
        }
        let pitches = access.strides.iter().map(|stride| stride.unsigned_abs() * size).filter(|&it| 2 * it > bytes);
        let starts = pitches.fold(bytes.next_power_of_two(), |all, pitch| all | pitch);
        Runs {
            count,
            bytes,
            alignment: 1 << (starts | if access.aligned { unit } else { size }).trailing_zeros(),
            unit,
        }
    }

    /// The aligned pieces of `unit` bytes that they touch, on average.
    pub fn units(self) -> f64 {
        self.count * ((self.bytes + self.unit - self.alignment) as f64 / self.unit as f64).max(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::Place;
    use crate::types::DType;

    #[test]
    fn rows_that_start_inside_sectors_touch_more_of_them() {
        let sectors = |pitch: usize, strides: &[usize]| {
            let layout = [pitch as isize, 1][..].into();
            let access = Access { place: Place::Argument(0), dtype: DType::F32, strides: layout, aligned: true };
            Runs::new(strides.iter().map(|&stride| Bit { side: 0, place: 0, stride: 4 * stride }), &access, 32).units()
        };
        // Four rows of eight elements. At an odd pitch, seven in eight rows straddle two sectors.
        assert_eq!([sectors(1000, &[1, 2, 4, 1000, 2000]), sectors(999, &[1, 2, 4, 999, 1998])], [4.0, 7.5]);
        // Every fourth element of one row, and one element of each of eight.
        assert_eq!([sectors(1024, &[4, 8, 16]), sectors(1024, &[1024, 2048, 4096])].map(f64::ceil), [4.0, 8.0]);
    }
}
