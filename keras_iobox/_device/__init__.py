"""Models that compute in 8-bit integers, and the files that phones and microcontrollers run."""
