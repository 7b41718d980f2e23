"""A trace's analysis as tables, for the terminal and for a page."""
