"""What runs a method: its settings, the order of work in a task, the sources of features, and the callbacks."""
