//! Output that is whole or absent: it is written in `DST.partial`, synced, and then renamed.

mod commit;
mod folder;
mod lock;

pub use self::folder::{PreviousRun, Staging, StagingMode};
pub use self::lock::Lock;
