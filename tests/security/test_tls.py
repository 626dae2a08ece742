"""TLS and mutual TLS, with real certificates."""

import codecs
import shutil
import subprocess
from pathlib import Path

import pytest

from fp4serve_client import Client, Credentials
from fp4serve_server.cli.local import LocalServer
from fp4serve_server.errors import StartupError
from fp4serve_server.frontend.grpc.tls import TlsFiles
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, events, refused, serving
from tests.support.wire import knock


def tls_flags(certificate, key):
    return "--tls-cert", str(certificate), "--tls-key", str(key)


def computes(server, transport="auto", **credentials):
    a, w, reports = random_rows(3, 32), random_nvfp4(8, 32), []
    settings = {"transport": transport, "on_report": reports.append}
    with Client(server.address, credentials=Credentials(**credentials), **settings) as client:
        client.put_weights("w", w)
        Product(a, w, [3]).check(client.grouped_gemm(a, "w", [3]))
    return reports[0].transport


@pytest.fixture(scope="module")
def mutual(authority):
    flags = (*tls_flags(*authority.issue("server")), "--tls-client-ca", authority.certificate)
    with serving("cpu", *flags, "--log-format", "json") as server:
        yield server
        assert events(server, "serving")  # gRPC's own complaints would not be JSON


def identity(issuer, authority):
    certificate, key = issuer.issue("client")
    return {"ca_file": authority.certificate, "cert_file": certificate, "key_file": key}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_client_with_a_certificate_is_served(mutual, authority, transport):
    assert computes(mutual, transport, **identity(authority, authority)) == transport


def test_all_others_are_not(mutual, authority, other_authority):
    for credentials in (
        {},
        {"ca_file": authority.certificate},
        identity(other_authority, authority),
    ):
        with refused("UNAVAILABLE", mutual.address):
            computes(mutual, **credentials)


def test_the_socket_is_no_way_round_a_certificate(mutual):
    greeting, descriptors = knock(mutual, bytes(32))
    assert (greeting.failure.message, descriptors) == ("socket_key: it is not one from Info", [])


def test_a_client_checks_the_server_and_a_renewal_needs_no_restart(
    authority, other_authority, tmp_path
):
    files = tmp_path / "server.pem", tmp_path / "server.key"

    def install(issued):
        for source, target in zip(issued, files, strict=True):
            shutil.copy(source, target)

    install(authority.issue("first", "DNS:gpu.example"))
    ours = {"ca_file": authority.certificate, "server_name": "gpu.example"}
    theirs = {"ca_file": other_authority.certificate}
    with serving("cpu", *tls_flags(*files)) as server:
        assert computes(server, "stream", **ours) == "stream"
        for wrong in (theirs, {"ca_file": authority.certificate}, {"tls": True}):
            with refused("UNAVAILABLE", server.address):
                computes(server, **wrong)

        shutil.copy(other_authority.issue("second")[0], files[0])  # its key has yet to come
        assert computes(server, "stream", **ours) == "stream"
        assert "the certificate stays as it was" in server.log()
        install(other_authority.issue("second"))
        for file in (*files, marked := Path(shutil.copy(other_authority.certificate, tmp_path))):
            file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())  # as some editors save them
        assert computes(server, "stream", ca_file=marked) == "stream"
        assert computes(server, "stream", **theirs) == "stream"


def test_files_that_will_not_do_are_named(authority, tmp_path):
    (certificate, key), (_, other_key) = authority.issue("one"), authority.issue("two")
    locked, missing = tmp_path / "locked.key", tmp_path / "missing"
    encrypt = ["openssl", "pkey", "-aes256", "-passout", "pass:word", "-in", key, "-out", locked]
    subprocess.run(encrypt, check=True)
    for files, said in [
        ((certificate, missing, None), "cannot read the file that --tls-key names: No such"),
        ((certificate, other_key, None), "are not a PEM certificate and its key"),
        ((key, certificate, None), "are not a PEM certificate and its key"),
        ((certificate, locked, None), f"{locked} is encrypted"),
        ((certificate, key, key), f"{key} holds no PEM certificate"),
    ]:
        with pytest.raises(StartupError, match=said):
            TlsFiles(*(file and tmp_path / file for file in files)).credentials()
    for credentials, said in [
        ({"ca_file": missing}, "cannot read the file that ca_file names"),
        ({"ca_file": key}, "ca_file: expected PEM"),
        ({"cert_file": certificate, "key_file": other_key}, "cert_file and key_file: expected"),
        ({"cert_file": certificate}, "go together"),
    ]:
        with pytest.raises(ValueError, match=said):
            Client(credentials=Credentials(**credentials))


@pytest.mark.parametrize("flag", ["--tls-cert", "--tls-key", "--tls-client-ca"])
def test_a_part_of_tls_never_means_plain_text(authority, flag):
    with pytest.raises(StartupError, match="TLS needs both"):
        LocalServer("cpu", None, flag, authority.certificate)


def test_servers_found_by_a_name_must_show_that_name(authority, dns):
    files = authority.issue("named", "DNS:shards.test")
    with LocalServer("cpu", None, *tls_flags(*files)) as server:
        ip, port = server.address.split(":")
        dns["shards.test"] = dns["other.test"] = [ip]

        def device_at(name, **more):
            credentials = Credentials(ca_file=authority.certificate, **more)
            with Client(f"{name}:{port}", credentials=credentials) as client:
                return client.info().device

        assert device_at("shards.test") == "cpu"
        assert device_at("other.test", server_name="shards.test") == "cpu"
        with refused("UNAVAILABLE", "verification"):
            device_at("other.test")
