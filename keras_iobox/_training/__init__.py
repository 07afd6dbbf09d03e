"""The callbacks, and the one coordinator that runs them during a fit."""
