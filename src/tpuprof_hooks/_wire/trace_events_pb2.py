"""Generated from trace_events.proto by protos/generate.py. Do not edit."""

from tpuprof_hooks._wire.pool import message_classes

globals().update(message_classes("trace_events.proto"))
