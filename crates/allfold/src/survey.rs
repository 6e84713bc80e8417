//! What a rank learns of its machine at init.

use allfold_cuda::Context;

use crate::error::Result;

pub struct Survey;

impl Survey {
    pub fn take(_context: Option<Context>) -> Result<Self> {
        Ok(Self)
    }
}
