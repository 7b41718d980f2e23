"""Reads the text and CSV files that users bring, as editors and spreadsheets save them."""
