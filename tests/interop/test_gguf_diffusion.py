"""Denoisers as GGUF files, in ComfyUI."""

import pytest
from support import in_writers


def test_the_commonest_denoisers_give_their_sources_output(tmp_path):
    in_writers("-m", "writers.gguf_in_comfyui", tmp_path, "flux", "wan", "sd1")


@pytest.mark.slow
def test_every_architecture_gives_its_sources_output(tmp_path):
    in_writers("-m", "writers.gguf_in_comfyui", tmp_path)
