//! The description of one tensor.

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::error::{Error, Result};
use crate::types::{DType, Extents, Layout, Strides, limits};

/// A tensor's shape, strides and dtype, and whether it is read conjugated. It says nothing of where the elements are,
/// so one descriptor fits every block of that form.
///
/// ```
/// use einfold::{DType, TensorDesc};
/// assert_eq!(TensorDesc::new(&[2, 3], DType::F32)?.strides(), [3, 1]);
/// assert!(TensorDesc::new(&[usize::MAX, 2], DType::F32).is_err());
/// # Ok::<(), einfold::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorDesc {
    /// The number of elements fits `isize`, and so do the bytes between the lowest and the highest.
    layout: Layout,
    dtype: DType,
    conjugated: bool,
    /// The layout's [`Layout::brief`], which spares small calls a loop over the axes.
    brief: u64,
}

impl TensorDesc {
    /// A dense row-major tensor.
    ///
    /// # Errors
    /// [`Error::SizeOverflow`] if its bytes cannot be addressed, and [`Error::Descriptor`] for more than 1,024 axes.
    pub fn new(shape: &[usize], dtype: DType) -> Result<TensorDesc> {
        Self::dense(shape, (0..shape.len()).rev(), dtype)
    }

    /// A dense column-major tensor.
    ///
    /// # Errors
    /// As for [`TensorDesc::new`].
    pub fn column_major(shape: &[usize], dtype: DType) -> Result<TensorDesc> {
        Self::dense(shape, 0..shape.len(), dtype)
    }

    /// A tensor with any strides, in elements; negative and zero ones too.
    ///
    /// # Errors
    /// As for [`TensorDesc::new`], and [`Error::Descriptor`] if there is not one stride for each extent.
    pub fn strided(shape: &[usize], strides: &[isize], dtype: DType) -> Result<TensorDesc> {
        check_rank(shape.len())?;
        if shape.len() != strides.len() {
            return Err(Error::descriptor(format!("{} extents but {} strides", shape.len(), strides.len())));
        }
        let layout = Layout { shape: Extents::from_slice(shape), strides: Strides::from_slice(strides) };
        Self::checked(Some(layout), shape, dtype)
    }

    pub(crate) fn dense(shape: &[usize], fastest_first: impl Iterator<Item = usize>, dtype: DType) -> Result<Self> {
        check_rank(shape.len())?;
        Self::checked(Layout::dense(shape, fastest_first), shape, dtype)
    }

    fn checked(layout: Option<Layout>, shape: &[usize], dtype: DType) -> Result<TensorDesc> {
        let addressable = |layout: &Layout| {
            let span = layout.reach().and_then(|(before, after)| (before + after + 1).checked_mul(dtype.size()));
            layout.count().is_some() && span.is_some_and(|bytes| isize::try_from(bytes).is_ok())
        };
        let layout = layout.filter(addressable).ok_or_else(|| Error::SizeOverflow { shape: shape.to_vec(), dtype })?;
        Ok(TensorDesc { brief: layout.brief(), layout, dtype, conjugated: false })
    }

    /// The same dtype and conjugation under another layout.
    pub(crate) fn with_layout(&self, layout: &Layout) -> Result<TensorDesc> {
        Ok(TensorDesc { conjugated: self.conjugated, ..Self::strided(&layout.shape, &layout.strides, self.dtype)? })
    }

    /// The same tensor, read as its complex conjugate. Real dtypes are unchanged.
    #[must_use]
    pub fn conj(mut self) -> TensorDesc {
        self.conjugated ^= self.dtype.is_complex();
        self
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The stride of each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        &self.layout.strides
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Whether the stored elements are read conjugated.
    pub fn is_conjugated(&self) -> bool {
        self.conjugated
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether an extent is 0.
    pub fn is_empty(&self) -> bool {
        self.layout.is_empty()
    }

    /// Whether the elements are dense, with the last axis fastest.
    pub fn is_row_major(&self) -> bool {
        self.layout.is_row_major()
    }

    /// Whether the elements are dense, with the first axis fastest.
    pub fn is_column_major(&self) -> bool {
        self.layout.is_column_major()
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Feeds `hasher` what [`TensorDesc::matches`] compares, and perhaps more.
    #[inline]
    pub(crate) fn summarise(&self, hasher: &mut impl Hasher) {
        hasher.write_u64(self.brief ^ (self.dtype as u64 * 2 + u64::from(self.conjugated)).rotate_right(5));
        if self.brief == 0 {
            self.layout.axes().for_each(|axis| axis.hash(hasher));
        }
    }

    /// The elements before the origin, and from the lowest element to the highest, both included.
    pub(crate) fn span(&self) -> (usize, usize) {
        let reach = self.layout.reach().filter(|_| !self.is_empty());
        reach.map_or((0, 0), |(before, after)| (before, before + after + 1))
    }

    /// Equality, but for strides that address nothing.
    #[inline(always)]
    pub(crate) fn matches(&self, other: &TensorDesc) -> bool {
        self.matches_briefly(other) || self.matches_by_axis(other)
    }

    /// Whether both are small, row-major and equal.
    #[inline(always)]
    pub(crate) fn matches_briefly(&self, other: &TensorDesc) -> bool {
        self.brief != 0 && (self.brief, self.dtype, self.conjugated) == (other.brief, other.dtype, other.conjugated)
    }

    #[inline(never)]
    fn matches_by_axis(&self, other: &TensorDesc) -> bool {
        let (shape, strides, other_shape, other_strides) =
            (self.shape(), self.strides(), other.shape(), other.strides());
        let same = |axis: usize| {
            shape[axis] == other_shape[axis]
                && (strides[axis] == other_strides[axis] || shape[axis] == 1 || shape.contains(&0))
        };
        (self.dtype, self.conjugated, shape.len()) == (other.dtype, other.conjugated, other_shape.len())
            && (0..shape.len()).all(same)
    }

    /// Checks that kernels can write a tensor of this form.
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.conjugated {
            return Err(Error::descriptor("an output cannot be a conjugated view"));
        }
        if self.layout.may_overlap() {
            return Err(Error::OutputOverlapsItself { shape: self.shape().to_vec(), strides: self.strides().to_vec() });
        }
        Ok(())
    }
}

pub(super) fn check_rank(rank: usize) -> Result<()> {
    if rank > limits::RANK {
        return Err(Error::descriptor(format!("a tensor has {rank} axes, and the limit is {}", limits::RANK)));
    }
    Ok(())
}

impl fmt::Display for TensorDesc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{:?}", if self.conjugated { "conjugated " } else { "" }, self.dtype, self.shape())?;
        if self.is_row_major() { Ok(()) } else { write!(f, " with strides {:?}", self.strides()) }
    }
}
