"""The gRPC binding. Needs the extra `grpc`."""
