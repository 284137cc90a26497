"""Generated from op_profile.proto by protos/generate.py. Do not edit."""

from tpuprof_hooks._wire.pool import message_classes

globals().update(message_classes("op_profile.proto"))
