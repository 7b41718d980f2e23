"""Finds the fastest setup for a given number of devices and a given global batch.

`space.py` lists the layouts and their micro-batch sizes, `search.py` predicts those that could be
among the best, and `confirm.py` checks and times the first few on this machine.
"""
