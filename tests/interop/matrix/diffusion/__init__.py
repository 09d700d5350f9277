"""The rows of the matrix for diffusion models: diffusers, ComfyUI and mmgp, judged by their outputs."""
