//! The settings of INT4, and the scales that come of them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Int4Rule {
    /// How many values share a scale: one of [`Int4Rule::GROUPS`].
    pub group: usize,
    /// Whether every zero point is zero.
    pub is_symmetric: bool,
}

/// One entry of each kind for each group. A value is `(integer - zero point) * scale`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupScales {
    pub scales: Vec<f32>,
    pub zero_points: Vec<f32>,
}
