"""Recommenders: large embedding tables under small networks."""
