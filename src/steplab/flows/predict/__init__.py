"""Predicts a case without running it: record it once, then simulate it on a profile's hardware."""
