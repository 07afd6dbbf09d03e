"""Small, lossless model files."""
