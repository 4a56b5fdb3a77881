"""Bindings: they translate bytes to operations and back, and decide nothing."""

from ..pem import PemContext
from ..protocol.card import SecurityScheme
from ..protocol.errors import InvalidSignature
from ..protocol.signatures import CardSigner, verify_card
from .identity import Authenticator, ClientCertificates, Credentials, Identity, Tokens
from .jwt import JwtAuthenticator
from .serving import serve
from .tls import tls_context

__all__ = [
    "Authenticator",
    "CardSigner",
    "ClientCertificates",
    "Credentials",
    "Identity",
    "InvalidSignature",
    "JwtAuthenticator",
    "PemContext",
    "SecurityScheme",
    "Tokens",
    "serve",
    "tls_context",
    "verify_card",
]
