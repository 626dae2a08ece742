"""A server is not open by accident. Nothing here listens beyond loopback."""

import inspect
from pathlib import Path

import pytest

from fp4serve_server.address import Address
from fp4serve_server.cli.serve import serve
from fp4serve_server.cli.serve.security import SecurityArgs
from fp4serve_server.errors import StartupError
from tests.support.server import fp4serve

LOOPBACK, EVERYWHERE = Address("127.0.0.1", 0), Address("0.0.0.0", 0)


def test_the_defaults_are_loopback():
    flags = inspect.signature(serve).parameters
    assert all(Address.parse(flags[name].default).is_loopback() for name in ("listen", "metrics"))


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.9.1", "::1", "localhost"])
def test_loopback_needs_nothing(host):
    assert not SecurityArgs().authenticator(Address(host, 0), Address(host, 0)).is_required


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1", "::ffff:192.0.2.1"])
def test_any_other_address_is_refused(host):
    with pytest.raises(StartupError, match="--allow-unauthenticated"):
        SecurityArgs().authenticator(Address(host, 0), LOOPBACK)
    with pytest.raises(StartupError, match="--allow-public-metrics"):
        SecurityArgs().authenticator(LOOPBACK, Address(host, 0))


def test_what_counts_as_authentication(tmp_path):
    (tokens := tmp_path / "tokens").write_text("0123456789abcdef")
    for enough in ({"compute_tokens": tokens, "allow_plaintext": True}, {"tls_client_ca": Path()}):
        assert SecurityArgs(**enough).authenticator(EVERYWHERE, LOOPBACK).is_required
    open_one = SecurityArgs(allow_unauthenticated=True, allow_public_metrics=True)
    assert not open_one.authenticator(EVERYWHERE, EVERYWHERE).is_required
    for too_little in ({"weights_tokens": tokens}, {"tls_cert": Path(), "tls_key": Path()}):
        with pytest.raises(StartupError, match="would let in whoever can reach it"):
            SecurityArgs(**too_little).authenticator(EVERYWHERE, LOOPBACK)


@pytest.mark.parametrize("kind", ["compute_tokens", "weights_tokens"])
def test_beyond_loopback_tokens_need_tls_or_the_flag(kind, tmp_path):
    (tokens := tmp_path / "tokens").write_text("0123456789abcdef")
    given = {kind: tokens, "allow_unauthenticated": True}
    SecurityArgs(**given).authenticator(LOOPBACK, LOOPBACK)
    for remedy in ({"tls_cert": Path(), "tls_key": Path()}, {"allow_plaintext": True}):
        SecurityArgs(**given, **remedy).authenticator(EVERYWHERE, LOOPBACK)
    with pytest.raises(StartupError, match=r"plain text: give --tls-cert .* --allow-plaintext"):
        SecurityArgs(**given).authenticator(EVERYWHERE, LOOPBACK)
    with pytest.raises(StartupError, match="would let in whoever can reach it"):
        SecurityArgs(allow_plaintext=True).authenticator(EVERYWHERE, LOOPBACK)


def test_the_command_refuses_before_it_listens():
    done = fp4serve("serve", FP4SERVE_LISTEN="192.0.2.1:50051")  # no host has this address
    assert done.returncode == 1
    assert "would let in whoever can reach it" in done.stderr


@pytest.mark.parametrize(
    "flag", ["store", "tls-cert", "tls-key", "tls-client-ca", "compute-tokens", "weights-tokens"]
)
def test_an_empty_setting_never_turns_a_safeguard_off(flag):
    variable = f"FP4SERVE_{flag.upper().replace('-', '_')}"
    command = ("serve", "--listen", "nowhere")  # so that it stops in any case
    for done in (fp4serve(*command, f"--{flag}", ""), fp4serve(*command, **{variable: ""})):
        assert (done.returncode, "empty" in done.stderr) == (2, True)


@pytest.mark.parametrize("flag", ["--tls-key", "--compute-tokens", "--weights-tokens"])
def test_a_secret_in_place_of_its_path_is_not_repeated(flag):
    certificate = ["--tls-cert", __file__] if flag == "--tls-key" else []
    done = fp4serve("serve", *certificate, flag, "0123456789abcdef")
    assert f"cannot read the file that {flag} names" in done.stderr
    assert "0123456789abcdef" not in done.stderr
