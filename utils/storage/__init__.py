"""What is written to disk: whole files, states, and the folders of models and runs."""
