"""The probe agent on the official SDKs."""
