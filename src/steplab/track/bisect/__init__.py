"""Finds the commit that made a case slow, wrong or fail, in scratch checkouts."""
