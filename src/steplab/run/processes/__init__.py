"""Starts worker processes, enforces their deadlines and cleans up. Never imports torch.

A job here is a class that each rank instantiates, and whose methods the coordinator calls.
`launcher.py` gives the overview.
"""
