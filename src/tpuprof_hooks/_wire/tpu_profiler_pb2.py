"""Generated from tpu_profiler.proto by protos/generate.py. Do not edit."""

from tpuprof_hooks._wire.pool import message_classes

globals().update(message_classes("tpu_profiler.proto"))
