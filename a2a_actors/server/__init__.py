"""The server admits callers, and translates their requests to operations and the results back."""

from ..net.pem import PemContext
from ..protocol.card import SecurityScheme
from ..protocol.errors import InvalidSignature
from ..signatures import CardSigner, verify_card
from .http.tls import tls_context
from .listener import serve
from .security.identity import Authenticator, ClientCertificates, Credentials, Identity, Tokens
from .security.jwt import JwtAuthenticator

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
