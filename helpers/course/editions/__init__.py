"""A lesson's editions: which cells were ever published, and how a learner's work moves to the newest edition."""
