"""Quantised checkpoints as the real libraries write them, each with what that library decodes from it."""
