"""From flags, sweep files and model lists to resolved cases.

`request.py` joins the flags with a sweep file (`sweep_file.py`) into matrices. `selection.py`
expands those into cases, and `resolver.py` fills in their defaults. `run/sweep.py` then runs them.
"""
