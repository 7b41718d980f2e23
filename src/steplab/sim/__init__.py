"""The event simulator, the pipeline planner built on it, and hardware profiles."""
