//! The error that a lossy conversion adds to some values.

/// Sums of squares over some values. The losses of a tensor's blocks add up to the tensor's loss.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Loss {
    pub squared_error: f64,
    pub squared_original: f64,
}

impl Loss {
    /// Returns the RMS of the error over the RMS of the original. It is 0 if there is no error, even
    /// for a tensor of zeros.
    pub fn relative_rms(self) -> f64 {
        if self.squared_error == 0.0 { 0.0 } else { (self.squared_error / self.squared_original).sqrt() }
    }
}

impl std::ops::AddAssign for Loss {
    fn add_assign(&mut self, other: Loss) {
        self.squared_error += other.squared_error;
        self.squared_original += other.squared_original;
    }
}

/// A loss, and the same with each value counted by its column's importance.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Losses {
    pub plain: Loss,
    pub weighted: Loss,
}

/// Where nothing is known of the columns, they all count alike.
impl From<Loss> for Losses {
    fn from(loss: Loss) -> Losses {
        Losses { plain: loss, weighted: loss }
    }
}

impl std::ops::AddAssign for Losses {
    fn add_assign(&mut self, other: Losses) {
        self.plain += other.plain;
        self.weighted += other.weighted;
    }
}
