"""From a JSON file and the command line to typed settings. Nothing here imports torch."""
