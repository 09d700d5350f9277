"""Adapters that the real libraries write and merge, for `test_merge.py`."""
