"""How fast a case is: warm it up, sample it, and compare it with its baseline by alternation."""
