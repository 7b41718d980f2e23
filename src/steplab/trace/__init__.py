"""Reads profiler traces and says where their time goes, without torch."""
