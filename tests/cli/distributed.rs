//! PyTorch distributed checkpoints as sources.
