"""Tiny models of many architectures, in every format, in the real loaders. `python -m matrix --help` tells more."""
