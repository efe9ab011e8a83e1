"""Each method's keys, with its CIFAR-100 recipe as their defaults. Nothing here imports torch."""
