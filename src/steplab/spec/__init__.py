"""Plain descriptions of what to run and what came of it. Never imports torch."""
