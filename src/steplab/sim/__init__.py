"""The event simulator, the pipeline planner built on it, and hardware profiles.

`planner.py` chooses a pipeline's cuts and schedule, for both the Trainer and `predict`. It takes
the times and sizes in `costs.py`, which the Trainer measures in `train/pipeline/planning.py`.
`schedule_options.py` lists the schedules to try, and `search.py` finds the best cuts for each.
`pipeline.py` scores a candidate by running the actions of `schedules.py` on `events.py`.
"""
