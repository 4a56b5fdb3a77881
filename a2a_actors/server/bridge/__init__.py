"""Carries requests from an asyncio loop, where ASGI and gRPC run, to the runtime on trio."""
