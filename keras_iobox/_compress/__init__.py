"""From a trained model and a budget to the best small model: `compress` and its parts."""
