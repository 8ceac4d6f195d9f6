"""Timings of Monarch Notebook beside its peers. Start at `run.py`."""
