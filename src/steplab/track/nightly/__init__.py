"""A night: build, check and measure each case, re-measure what looks worse, and report."""
