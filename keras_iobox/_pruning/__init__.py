"""Choosing hidden units from calibration data, and mending the layers that read them."""
