"""The classifiers that HC-SOINN is compared with."""
