//! Values that many blocks need, which are read once and freed when the threads have moved on.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use ckptforge_engine::Result;
use ndarray::Array2;

/// How many matrices a thread keeps. Several adapters on one weight take one or two each.
const KEPT_MATRICES: usize = 8;
/// The most values in those, unless one alone has more.
const KEPT_VALUES: usize = 2 << 20;

thread_local! {
    /// The matrices that this thread used last, the latest first. Nothing else keeps one, so memory does not grow with
    /// the adapter.
    static KEPT: RefCell<VecDeque<Arc<Array2<f32>>>> = const { RefCell::new(VecDeque::new()) };
}

#[derive(Default)]
pub(super) struct Shared(Mutex<Weak<Array2<f32>>>);

impl Shared {
    /// Returns the matrix. `read` is called only if no thread has it.
    pub fn get(&self, read: impl FnOnce() -> Result<Array2<f32>>) -> Result<Arc<Array2<f32>>> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let matrix = match known.upgrade() {
            Some(matrix) => matrix,
            None => Arc::new(read()?),
        };
        *known = Arc::downgrade(&matrix);
        drop(known);
        KEPT.with_borrow_mut(|kept| {
            kept.retain(|other| !Arc::ptr_eq(other, &matrix));
            kept.push_front(matrix.clone());
            kept.truncate(KEPT_MATRICES);
            while kept.len() > 1 && kept.iter().map(|matrix| matrix.len()).sum::<usize>() > KEPT_VALUES {
                kept.pop_back();
            }
        });
        Ok(matrix)
    }
}
