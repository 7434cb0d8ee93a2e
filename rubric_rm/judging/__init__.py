"""Questions put to a model: comparing, grading, votes and tournaments."""
