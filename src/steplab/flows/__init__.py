"""Many cases toward one answer. Never imports torch."""
