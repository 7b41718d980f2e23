"""The parts of expert parallelism, which `parallel/expert.py` puts together.

`discovery` finds the modules that hold experts, and `trial` verifies that each can be split.
`interfaces` describes how such modules are called, and `stack` what they hold. `dispatch` sends the
tokens to their experts, after the ranks have agreed on the call in `headers`.
"""
