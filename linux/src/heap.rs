//! Vectors whose length a program chooses. The heap may refuse a large block, and that must be an error.

use alloc::vec::Vec;

use crate::errno::{ENOMEM, Result};

pub fn reserve<T>(vector: &mut Vec<T>, more: usize) -> Result<()> {
    vector.try_reserve(more).map_err(|_| ENOMEM)
}

pub fn collect<T>(items: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    let (items, mut vector) = (items.into_iter(), Vec::new());
    reserve(&mut vector, items.size_hint().0)?;
    for item in items {
        reserve(&mut vector, 1)?;
        vector.push(item);
    }
    Ok(vector)
}
