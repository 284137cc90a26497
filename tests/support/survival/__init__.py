"""Jobs in which one thing goes wrong, each in a real process.

A scenario is a function that sets its trouble up and calls `job.train`. Its decorator says what
must come of it. It runs in a JAX loop, in a Keras `fit`, or in both.
"""
