"""Runs a model on a text with transformers, and writes its activation statistics as a llama.cpp imatrix.

    python -m ckptforge.calibrate MODEL TEXT -o FILE

It needs the extra: `pip install 'ckptforge[calibrate]'`.
"""
