"""The mathematics of HC-SOINN, as free functions over arrays."""
