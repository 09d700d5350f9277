//! Output that is whole or absent: it is written in `DST.partial`, and then put in place.

mod any;
mod bucket;
mod commit;
mod folder;
mod lock;
mod mode;

pub use self::any::{Claim, Staging};
pub use self::mode::{PreviousRun, StagingMode};
