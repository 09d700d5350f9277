"""Loads a single file with mmgp, which must find the config and the quanto map in its header."""

import shutil

import diffusers
from mmgp import offload

from .calls import call


def outputs(path, model_class):
    # The file is loaded alone, as it is after a download. mmgp finds only transformers' classes by itself.
    alone = path.with_suffix("") / path.name
    alone.parent.mkdir()
    shutil.move(path, alone)
    given = getattr(diffusers, model_class, None)
    model = offload.fast_load_transformers_model(str(alone), modelClass=given, verboseLevel=0)
    return [(type(model).__name__, call(model))]
