"""The agent card of A2A 1.0 and its security schemes."""

from .types import JsonObject, Wire

PROTOCOL_VERSION = "1.0"
CARD_PATH = "/.well-known/agent-card.json"
CARD_PATHS = (CARD_PATH, "/.well-known/agent.json")  # The second is that of A2A before 0.3.

# Listed among a card's extensions by an agent that honours the `Idempotency-Key` header.
IDEMPOTENCY_EXTENSION = "urn:a2a-actors:extension:idempotency-key:v1"
# Listed by an agent that takes uploads.
FILES_EXTENSION = "urn:a2a-actors:extension:files:v1"


class StringList(Wire, frozen=True, kw_only=True):
    list: tuple[str, ...] = ()


class SecurityRequirement(Wire, frozen=True, kw_only=True):
    schemes: dict[str, StringList] = {}


class AuthorizationCodeOAuthFlow(Wire, frozen=True, kw_only=True):
    authorization_url: str
    token_url: str
    refresh_url: str = ""
    scopes: dict[str, str]
    pkce_required: bool = False


class ClientCredentialsOAuthFlow(Wire, frozen=True, kw_only=True):
    token_url: str
    refresh_url: str = ""
    scopes: dict[str, str]


class ImplicitOAuthFlow(Wire, frozen=True, kw_only=True):
    authorization_url: str = ""
    refresh_url: str = ""
    scopes: dict[str, str] = {}


class PasswordOAuthFlow(Wire, frozen=True, kw_only=True):
    token_url: str = ""
    refresh_url: str = ""
    scopes: dict[str, str] = {}


class DeviceCodeOAuthFlow(Wire, frozen=True, kw_only=True):
    device_authorization_url: str
    token_url: str
    refresh_url: str = ""
    scopes: dict[str, str]


class OAuthFlows(Wire, frozen=True, kw_only=True):
    authorization_code: AuthorizationCodeOAuthFlow | None = None
    client_credentials: ClientCredentialsOAuthFlow | None = None
    implicit: ImplicitOAuthFlow | None = None
    password: PasswordOAuthFlow | None = None
    device_code: DeviceCodeOAuthFlow | None = None


class APIKeySecurityScheme(Wire, frozen=True, kw_only=True):
    description: str = ""
    location: str
    name: str


class HTTPAuthSecurityScheme(Wire, frozen=True, kw_only=True):
    description: str = ""
    scheme: str
    bearer_format: str = ""


class OAuth2SecurityScheme(Wire, frozen=True, kw_only=True):
    description: str = ""
    flows: OAuthFlows
    oauth2_metadata_url: str = ""


class OpenIdConnectSecurityScheme(Wire, frozen=True, kw_only=True):
    description: str = ""
    open_id_connect_url: str


class MutualTlsSecurityScheme(Wire, frozen=True, kw_only=True):
    description: str = ""


class SecurityScheme(Wire, frozen=True, kw_only=True):
    api_key_security_scheme: APIKeySecurityScheme | None = None
    http_auth_security_scheme: HTTPAuthSecurityScheme | None = None
    oauth2_security_scheme: OAuth2SecurityScheme | None = None
    open_id_connect_security_scheme: OpenIdConnectSecurityScheme | None = None
    mtls_security_scheme: MutualTlsSecurityScheme | None = None


class AgentInterface(Wire, frozen=True, kw_only=True):
    url: str
    protocol_binding: str
    tenant: str = ""
    protocol_version: str


class AgentProvider(Wire, frozen=True, kw_only=True):
    url: str
    organization: str


class AgentExtension(Wire, frozen=True, kw_only=True):
    uri: str = ""
    description: str = ""
    required: bool = False
    params: JsonObject | None = None


class AgentCapabilities(Wire, frozen=True, kw_only=True):
    streaming: bool | None = None
    push_notifications: bool | None = None
    extensions: tuple[AgentExtension, ...] = ()
    extended_agent_card: bool | None = None


class AgentSkill(Wire, frozen=True, kw_only=True):
    id: str
    name: str
    description: str
    tags: tuple[str, ...]
    examples: tuple[str, ...] = ()
    input_modes: tuple[str, ...] = ()
    output_modes: tuple[str, ...] = ()
    security_requirements: tuple[SecurityRequirement, ...] = ()


class AgentCardSignature(Wire, frozen=True, kw_only=True):
    protected: str
    signature: str
    header: JsonObject | None = None


class AgentCard(Wire, frozen=True, kw_only=True):
    name: str
    description: str
    supported_interfaces: tuple[AgentInterface, ...]
    provider: AgentProvider | None = None
    version: str
    documentation_url: str | None = None
    capabilities: AgentCapabilities
    security_schemes: dict[str, SecurityScheme] = {}
    security_requirements: tuple[SecurityRequirement, ...] = ()
    default_input_modes: tuple[str, ...]
    default_output_modes: tuple[str, ...]
    skills: tuple[AgentSkill, ...]
    signatures: tuple[AgentCardSignature, ...] = ()
    icon_url: str | None = None
