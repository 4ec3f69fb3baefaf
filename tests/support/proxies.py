"""Loopback proxies for a test's own servers: one that terminates TLS, and one that drops a Redis response."""

import asyncio
import ssl
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from chaos.proxy import FaultInjectionProxy
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


@dataclass
class Certificate:
    subject: x509.Name
    private_key: ec.EllipticCurvePrivateKey
    cert: Path  # the certificate's PEM file
    key: Path  # the private key's PEM file


def create_certificate(directory, name, authority=None):
    """Write a certificate for `name` to `directory`, signed by `authority`. Without one, it is a self-signed CA."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.utcnow()
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    certificate = Certificate(subject, key, directory / f"{name}.pem", directory / f"{name}.key")
    issuer, validity = authority or certificate, (now - timedelta(days=1), now + timedelta(days=1))
    signed_certificate = (
        x509.CertificateBuilder(issuer.subject, subject, key.public_key(), x509.random_serial_number(), *validity)
        .add_extension(x509.BasicConstraints(not authority, None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(issuer.private_key, hashes.SHA256())
    )
    certificate.cert.write_bytes(signed_certificate.public_bytes(serialization.Encoding.PEM))
    certificate.key.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return certificate


class TlsProxy(FaultInjectionProxy):
    """Terminates TLS with `certificate`. With `client_authority`, it requires a client certificate from that CA."""

    def __init__(self, target_port, certificate, client_authority=None):
        super().__init__(target_port)
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(certificate.cert, certificate.key)
        self._context.set_alpn_protocols(["h2"])
        if client_authority:
            self._context.verify_mode = ssl.CERT_REQUIRED
            self._context.load_verify_locations(client_authority.cert)

    def __enter__(self):
        super().__enter__()
        self._loop.call_soon_threadsafe(self._server.close)
        start_server = asyncio.start_server(self._handle_connection, "127.0.0.1", 0, ssl=self._context)
        self._server = asyncio.run_coroutine_threadsafe(start_server, self._loop).result()
        self.port = self._server.sockets[0].getsockname()[1]
        return self


class RedisProxy(FaultInjectionProxy):
    """The address of a Redis primary, whose target can change as in a failover.

    The next command that contains `drop_response_marker` is executed, but its connection closes before the response.
    """

    drop_response_marker = None

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def set_target_port(self, port):
        self._upstream_port = port

    async def _handle_connection(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", self._upstream_port)
            response_task = asyncio.create_task(self._forward_stream(upstream_reader, writer))
            while data := await reader.read(65536):
                upstream_writer.write(data)
                if self.drop_response_marker and self.drop_response_marker in data:
                    self.drop_response_marker = None
                    response_task.cancel()
                    await asyncio.wait([response_task])
                    await upstream_reader.read(1)
                    break
            upstream_writer.close()
        writer.close()
