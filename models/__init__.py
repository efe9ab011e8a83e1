"""The learners, their one training loop, and the heads that score their features."""
