"""What the store says over time: series, their level shifts, and summaries."""
