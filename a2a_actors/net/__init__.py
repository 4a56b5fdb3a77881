"""Outgoing connections, for the client, webhooks and JWKS alike."""
