//! The choices that a rank's calls have run with. Each is logged once.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;

use crate::op::work::Work;
use crate::select::{Choice, Outline, Request};

/// With the name of the function that was called.
type Named = (&'static str, Choice);

#[derive(Default)]
pub struct Choices {
    last: Cell<Option<Named>>,
    /// The last call, if it has made copies. Programs repeat their calls, and a small one spends a tenth of its time on the choice.
    pub repeatable: RefCell<Option<(Request, Outline)>>,
    all: RefCell<HashSet<Named>>,
}

impl Choices {
    #[inline]
    pub fn note(&self, rank: usize, work: &Work, choice: Choice) {
        let named @ (function, _) = (work.operation.name(), choice);
        // An insertion makes room before it looks, and a repeated call must not allocate.
        if self.last.replace(Some(named)) != Some(named) && !self.all.borrow().contains(&named) {
            self.all.borrow_mut().insert(named);
            log::info!(
                "rank {rank} runs {function} with {choice}, first for a count of {} bytes",
                work.bytes
            );
        }
    }

    pub fn take_last(&self) -> Option<Choice> {
        self.repeatable.take();
        self.last.take().map(|(_, choice)| choice)
    }

    pub fn all(&self) -> Vec<Named> {
        self.all.borrow().iter().copied().collect()
    }
}
