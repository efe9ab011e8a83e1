"""The one ViT, and the small modules that methods hang on its hook points."""
