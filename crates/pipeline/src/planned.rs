//! An output that is ready to be written.

use ckptforge_engine::{Origin, Plan};
use ckptforge_hybrid::TierPlan;
use ckptforge_store::Destination;

use crate::name_map::MapFile;
use crate::report::{Report, TensorInfo, Totals, forecast};

pub(crate) struct Planned {
    pub plan: Plan,
    pub origin: Origin,
    pub destination: Destination,
    /// What is known before anything is written: the source, the stages and the loaders.
    pub report: Report,
    /// The tensors in the files of a pipeline that are copied whole.
    pub carried: Vec<TensorInfo>,
    pub tiers: Vec<TierPlan>,
    pub map_file: Option<MapFile>,
    /// Whether the output is an overlay on another checkpoint than its source.
    pub has_other_base: bool,
}

impl Planned {
    /// `written` and the carried tensors together.
    pub fn with_carried(&self, mut written: Totals) -> Totals {
        written.tensors += self.carried.len();
        written.bytes += self.carried.iter().map(|tensor| tensor.bytes).sum::<u64>();
        written
    }

    /// The size and the tensors of the whole output.
    pub fn forecast(&self) -> (Totals, Vec<TensorInfo>) {
        let (totals, mut tensors) = forecast(&self.plan);
        tensors.extend(self.carried.iter().cloned());
        (self.with_carried(totals), tensors)
    }
}
