//! The built-in key maps, for `ckptforge maps`.

use ckptforge_rename::MapInfo;

use crate::error::Error;

/// Every built-in key map, or the one called `name` with its text.
pub fn maps(name: Option<&str>) -> Result<Vec<MapInfo>, Error> {
    ckptforge_rename::maps(name).map_err(Error::new)
}
