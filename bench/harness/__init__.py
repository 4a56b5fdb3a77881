"""Starts servers, times workloads and reports."""
