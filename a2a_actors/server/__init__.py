"""The server admits callers, and translates their requests to operations and the results back."""

from ..net.pem import PemContext as PemContext
from ..protocol.card import SecurityScheme as SecurityScheme
from ..protocol.errors import InvalidSignature as InvalidSignature
from ..signatures import CardSigner as CardSigner, verify_card as verify_card
from .http.tls import tls_context as tls_context
from .listener import serve as serve
from .security.identity import (
    Authenticator as Authenticator,
    ClientCertificates as ClientCertificates,
    Credentials as Credentials,
    Identity as Identity,
    Tokens as Tokens,
)
from .security.jwt import JwtAuthenticator as JwtAuthenticator
