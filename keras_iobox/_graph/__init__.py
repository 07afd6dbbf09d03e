"""What a model is made of: kernels, tied units, costs, and surgery on them."""
