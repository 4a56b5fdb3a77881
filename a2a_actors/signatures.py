"""Signs and verifies agent cards (A2A section 8.4), with the libraries of the `jwt` extra.

The official SDKs drop every empty value before they sign, which the specification does not. Where the two
forms of a card differ it gets a signature of each, and either is accepted.
"""

import base64
from collections.abc import Mapping
from typing import Any, final

import msgspec
from msgspec import structs

from .extras import require_extra
from .protocol.card import AgentCard, AgentCardSignature
from .protocol.codec import encode
from .protocol.errors import ConfigError, InvalidSignature

# Never "none", and no shared secrets: with those, a public key would do to forge a signature.
ALGORITHMS = ("ES256", "ES384", "ES512", "EdDSA", "RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
_MOST_SIGNATURES = 16


@final
class CardSigner:
    """Signs with a private key in PEM. `key_id` and `jwks_url` lead readers to its public half."""

    def __init__(self, private_key: bytes, *, key_id: str, jwks_url: str = "") -> None:
        require_extra("jwt", "A signed card")
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        try:
            self._key: Any = load_pem_private_key(private_key, None)
        except (TypeError, ValueError):
            raise ConfigError("The card's signing key must be a private key in PEM, unencrypted.") from None
        self._algorithm = _algorithm_for(self._key)
        self._header = {"typ": "JOSE", "kid": key_id} | ({"jku": jwks_url} if jwks_url else {})

    def sign(self, card: AgentCard) -> AgentCard:
        from jwt import PyJWS

        signatures = []
        for payload in _payloads(card):
            protected, _, signature = (
                PyJWS().encode(payload, self._key, self._algorithm, self._header).split(".")
            )
            signatures.append(AgentCardSignature(protected=protected, signature=signature))
        return structs.replace(card, signatures=(*card.signatures, *signatures))


def verify_card(card: AgentCard, keys: Mapping[str, Any], *, document: Any = None) -> str:
    """The id of a trusted key that signed the card. Raises InvalidSignature if there is none.

    `keys` has public keys by id, as PEM or as PyJWT takes them. A signature's `jku` is never followed, since
    whoever forged the card would have chosen it. `document` is the parsed JSON that the card was read from,
    without which a signature over fields that we do not know cannot be checked.
    """
    require_extra("jwt", "A signed card")
    from jwt import PyJWS, PyJWTError

    try:
        forms = dict.fromkeys((*_payloads(card), *(() if document is None else _forms_of(document))))
        payloads = [base64.urlsafe_b64encode(form).rstrip(b"=").decode() for form in forms]
    except ValueError:
        raise InvalidSignature("The card has no canonical form, so no signature holds for it.") from None
    for signature in card.signatures[:_MOST_SIGNATURES]:
        for payload in payloads:
            token = f"{signature.protected}.{payload}.{signature.signature}"
            try:
                key_id: str = PyJWS().get_unverified_header(token)["kid"]
                PyJWS().decode(token, keys[key_id], ALGORITHMS)
            except (PyJWTError, KeyError, TypeError, ValueError, RecursionError):
                continue
            return key_id
    raise InvalidSignature(
        "No trusted key has signed this card." if card.signatures else "The card is unsigned."
    )


def _payloads(card: AgentCard) -> tuple[bytes, ...]:
    return _forms_of(msgspec.json.decode(encode(card)))


def _forms_of(document: dict[str, Any]) -> tuple[bytes, ...]:
    import rfc8785

    document = {key: value for key, value in document.items() if key != "signatures"}
    return tuple(dict.fromkeys((rfc8785.dumps(document), rfc8785.dumps(_without_empties(document)))))


def _without_empties(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: kept for k, v in value.items() if (kept := _without_empties(v)) is not None} or None
    if isinstance(value, list):
        return [kept for v in value if (kept := _without_empties(v)) is not None] or None
    return None if value == "" else value


def _algorithm_for(key: object) -> str:
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

    if isinstance(key, rsa.RSAPrivateKey) and key.key_size >= 2048:
        return "RS256"
    if isinstance(key, ed25519.Ed25519PrivateKey):
        return "EdDSA"
    curves = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}
    if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in curves:
        return curves[key.curve.name]
    raise ConfigError("Sign the card with Ed25519, P-256, P-384, P-521, or RSA of 2048 bits or more.")
