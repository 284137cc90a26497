"""gRPC's standard health and reflection services.

grpcio's own packages for these pin grpcio and protobuf to their own release, and would move
both in the job's environment.
"""

import time
from collections.abc import Iterator, Sequence

import grpc
from google.protobuf.descriptor import FileDescriptor

from tpuprof_hooks._wire.health_pb2 import HealthCheckRequest, HealthCheckResponse
from tpuprof_hooks._wire.pool import POOL
from tpuprof_hooks._wire.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

HEALTH = "grpc.health.v1.Health"
REFLECTION = "grpc.reflection.v1.ServerReflection"
OLD_REFLECTION = "grpc.reflection.v1alpha.ServerReflection"


class StandardServices:
    def __init__(self, services: Sequence[str]) -> None:
        self._services = [*services, HEALTH, REFLECTION]

    def check(
        self, request: HealthCheckRequest, context: grpc.ServicerContext
    ) -> HealthCheckResponse:
        if request.service not in ("", *self._services):
            context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return HealthCheckResponse(status=HealthCheckResponse.SERVING)

    def watch(
        self, request: HealthCheckRequest, context: grpc.ServicerContext
    ) -> Iterator[HealthCheckResponse]:
        known = request.service in ("", *self._services)
        states = HealthCheckResponse
        yield HealthCheckResponse(status=states.SERVING if known else states.SERVICE_UNKNOWN)
        while context.is_active():
            time.sleep(0.2)

    def reflect(
        self, requests: Iterator[ServerReflectionRequest], _: grpc.ServicerContext
    ) -> Iterator[ServerReflectionResponse]:
        for request in requests:
            response = ServerReflectionResponse(valid_host=request.host, original_request=request)
            try:
                self._answer(request, response)
            except (KeyError, TypeError):
                response.error_response.error_code = grpc.StatusCode.NOT_FOUND.value[0]
                response.error_response.error_message = "not found"
            yield response

    def _answer(self, request: ServerReflectionRequest, response: ServerReflectionResponse) -> None:
        match request.WhichOneof("message_request"):
            case "list_services":
                for name in self._services:
                    response.list_services_response.service.add(name=name)
                return
            case "all_extension_numbers_of_type":
                message = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type)
                response.all_extension_numbers_response.base_type_name = message.full_name
                return
            case "file_by_filename":
                file = POOL.FindFileByName(request.file_by_filename)
            case _:
                file = _file_with(request.file_containing_symbol)
        files = (file, *file.dependencies)
        response.file_descriptor_response.file_descriptor_proto.extend(
            f.serialized_pb for f in files
        )


def _file_with(symbol: str) -> FileDescriptor:
    try:
        return POOL.FindFileContainingSymbol(symbol)
    except KeyError:  # A method is found through its service.
        return POOL.FindServiceByName(symbol.rpartition(".")[0]).file
