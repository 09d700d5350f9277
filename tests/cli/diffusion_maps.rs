//! The key maps of diffusion models.
