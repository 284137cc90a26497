"""The gRPC server inside the job."""
