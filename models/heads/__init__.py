"""The heads of a run: when to call the classifiers in utils/, whichever learner gives the features."""
