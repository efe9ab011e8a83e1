"""A model in a folder, and the commands that teach it and ask it."""
