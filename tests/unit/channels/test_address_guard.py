import socket
from ipaddress import ip_network

import pytest

from agent_reach.channels.address_guard import is_address_allowed
from agent_reach.channels.transport import HttpClient, TransportFault
from agent_reach.core.delivery import Kind
from agent_reach.testing.receiver import Answer, MockReceiver

NON_PUBLIC_HOSTS = """
    0.0.0.0 0.1.2.3 10.1.2.3 100.64.0.1 100.100.100.200 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254
    172.16.0.1 192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 fc00::1 fd00:ec2::254 fe80::1 fe80::1%eth0 fec0::1 ff02::1 2001:db8::1 2001::1 64:ff9b:1::1
    ::ffff:127.0.0.1 ::ffff:a9fe:a9fe ::127.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 2002:7f00:1::1
    010.0.0.1 2130706433 0x7f.1 127.1 example.com
""".split()
PUBLIC_HOSTS = """
    93.184.216.34 172.32.0.1 2606:2800:220:1::1 ::ffff:93.184.216.34 64:ff9b::5db8:d822 2002:5db8:d822::1
""".split()


def test_only_public_addresses_are_allowed_by_default():
    assert [host for host in NON_PUBLIC_HOSTS if is_address_allowed(host)] == []
    assert [host for host in PUBLIC_HOSTS if not is_address_allowed(host)] == []


def test_allowed_networks_admit_only_their_own_addresses():
    allowed = [ip_network("10.1.0.0/16"), ip_network("fd12::/16")]
    hosts = ["10.1.2.3", "::ffff:10.1.2.3", "fd12::5", "10.2.0.1", "fd13::5", "127.0.0.1"]
    assert [is_address_allowed(host, allowed) for host in hosts] == [True, True, True, False, False, False]


@pytest.fixture
def receiver():
    with MockReceiver() as server:
        yield server


async def get_guarded_failure(http, url):
    with pytest.raises(TransportFault) as exc_info:
        await http.request("POST", url, timeout=5, guarded=True)
    return exc_info.value.outcome


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "127.1", "127.0.0.01", "[::ffff:127.0.0.1]"]
)
async def test_guard_refuses_every_spelling_of_loopback_without_connecting(host):
    http = HttpClient([])
    with socket.create_server(("127.0.0.1", 0)) as server:
        outcome = await get_guarded_failure(http, f"http://{host}:{server.getsockname()[1]}/")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    await http.close()
    assert (outcome.kind, outcome.code) == (Kind.REFUSED, "address_not_allowed")


async def test_guarded_request_does_not_reuse_unguarded_connection(receiver):
    http = HttpClient([])
    await http.request("POST", receiver.url, timeout=5)
    assert (await get_guarded_failure(http, receiver.url)).code == "address_not_allowed"
    await http.close()
    assert len(receiver.calls) == 1


async def test_only_checked_address_of_host_name_is_dialled(receiver, monkeypatch):
    port = int(receiver.url.rpartition(":")[2])
    lookups = []

    def resolve_host(host, *args, **kwargs):
        lookups.append(host)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, port)) for ip in ("127.0.0.2", "127.0.0.1")]

    http = HttpClient([ip_network("127.0.0.1/32")])
    with socket.create_server(("127.0.0.2", port)) as forbidden_server:
        monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
        response = await http.request("POST", f"http://two.test:{port}/", timeout=5, guarded=True)
        forbidden_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            forbidden_server.accept()
    await http.close()
    assert (response.status, lookups) == (200, ["two.test"])


async def test_redirect_is_not_followed(receiver):
    http = HttpClient([ip_network("127.0.0.1/32")])
    receiver.script(Answer(307, headers={"Location": receiver.url + "/inner"}))
    response = await http.request("POST", receiver.url, timeout=5, guarded=True)
    await http.close()
    assert (response.status, len(receiver.calls)) == (307, 1)
