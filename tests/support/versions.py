"""Where the oldest supported frameworks behave differently."""

from importlib.metadata import version

KERAS_3_10 = version("keras").startswith("3.10.")
JAX_0_6 = version("jax").startswith("0.6.")
