"""What sits on the features and trains by gradient."""
