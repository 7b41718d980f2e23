"""`steplab bisect`: finds the commit that made a case slow or wrong, or broke it.

It does not use `git bisect`, which checks commits out in the user's work tree, one at a time.
Timing by alternation needs two commits at once, so each commit gets a temporary clone.
"""
