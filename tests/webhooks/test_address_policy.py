"""The address rules as pure functions. Nothing here opens a socket."""

from ipaddress import ip_address

import pytest

from a2a_actors import ConfigError, InvalidParams
from a2a_actors.webhooks.address_policy import AddressPolicy, is_public, parse_target

PRIVATE = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 192.0.0.192
224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1
64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1:: 2001::1"""


@pytest.mark.parametrize("address", PRIVATE.split())
def test_addresses_that_are_not_public(address):
    assert not is_public(ip_address(address))


@pytest.mark.parametrize(
    "address", ["93.184.216.34", "2606:2800::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]
)
def test_public_addresses(address):
    assert is_public(ip_address(address))


@pytest.mark.parametrize(
    "host",
    [
        "127.1",
        "0x7f000001",
        "2130706433",
        "0177.0.0.1",
        "LOCALHOST.",
        "a.localhost",
        "[::ffff:7f00:1]",
        "①②⑦.0.0.1",
    ],
)
def test_loopback_in_any_spelling_is_refused_unless_allowed(host):  # py#786
    target = parse_target(f"http://{host}:9/")
    with pytest.raises(InvalidParams, match="--allow-webhook"):
        AddressPolicy().check(target.host)
    AddressPolicy(["127.0.0.0/8"]).check(target.host)


def test_an_allowed_name_admits_that_name_only():
    policy, address = AddressPolicy(["Hooks.Internal"]), ip_address("10.0.0.1")
    assert policy.admits("hooks.internal", address)
    assert not policy.admits("other.internal", address)


@pytest.mark.parametrize("entry", ["http://host", "host:80", "", "10.0.0.0/99"])
def test_a_bad_allowance_is_named(entry):
    with pytest.raises(ConfigError, match="CIDR"):
        AddressPolicy([entry])


def test_port_0_is_not_taken_for_the_default_port():
    with pytest.raises(InvalidParams, match="port 0"):
        parse_target("https://hooks.test:0/")


def test_a_url_as_typed_becomes_a_legal_request():
    url = parse_target(" HTTPS://Bücher.example/a b?q=ü#part ")
    assert (url.host, url.port, url.authority) == ("xn--bcher-kva.example", 443, "xn--bcher-kva.example")
    assert url.target == "/a%20b?q=%C3%BC"
