"""The classifier, the aligner, and what an experiment needs around them."""
