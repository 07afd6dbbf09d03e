"""Feature selection by IOW-FI: as a Keras layer, and as a scikit-learn transformer."""
