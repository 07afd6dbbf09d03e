"""The one place that leans on undocumented Keras behaviour.

`tests/keras_internals` fails when Keras changes any of it.
"""
