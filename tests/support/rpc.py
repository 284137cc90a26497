"""Calls a job with plain gRPC."""

import json

import grpc
from google.protobuf import json_format

from tpuprof_hooks._wire.tpu_profiler_pb2 import ProfileRequest, ProfileResponse

PROFILE = "/tensorflow.TPUProfiler/Profile"
UNLIMITED = (("grpc.max_receive_message_length", -1),)


def call(
    address, method, request, reply_class, timeout=120, metadata=(), channel_options=UNLIMITED
):
    with grpc.insecure_channel(address, channel_options) as channel:
        serialised = channel.unary_unary(method)(request.SerializeToString(), timeout, metadata)
    return reply_class.FromString(serialised)


def profile(address, timeout=120, metadata=(), channel_options=UNLIMITED, **fields):
    request = json_format.ParseDict({"duration_ms": 200} | fields, ProfileRequest())
    return call(address, PROFILE, request, ProfileResponse, timeout, metadata, channel_options)


def refusal(address, **fields):
    """The code and message with which a request is refused."""
    try:
        profile(address, **fields)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError("it was accepted")


def results(reply):
    return {item.name: item.data for item in reply.tool_data}


def summary_of(reply):
    return json.loads(results(reply)["summary.json"])
