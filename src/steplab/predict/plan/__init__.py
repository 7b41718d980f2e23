"""Finds the fastest way to spend so many devices on a global batch.

`space.py` lists the layouts and their micro-batch sizes, `search.py` predicts those that could be
among the best, and `confirm.py` checks and times the first few on this machine.
"""
