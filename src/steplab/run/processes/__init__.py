"""Runs jobs in processes of their own, with deadlines and clean-up. Never imports torch."""
