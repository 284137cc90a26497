"""Protobuf messages, derived from protos/."""
