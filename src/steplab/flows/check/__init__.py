"""Whether a case is right: judge the evidence, get more where it is weak, and explain."""
