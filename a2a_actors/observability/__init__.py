"""Prometheus and OpenTelemetry. Neither library is imported until it is turned on."""
