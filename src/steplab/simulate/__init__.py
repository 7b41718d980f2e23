"""The event simulator, and the pipeline planner built on it. Never imports torch."""
