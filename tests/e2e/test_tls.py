"""Tests breakerd with the files that OpenSSL makes, and with OpenSSL servers that breakerd can't talk to."""

import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.certificates import make_certificate
from harness.process import attempt, run, wait_for
from support import http

PASSWORD = "pass:a-test"


@pytest.fixture
def folder(tmp_path):
    """Returns a folder that holds own.pem and own.key, made as the manual's readers would make them."""
    make_certificate(tmp_path / "own.pem", rsa=True)
    return tmp_path


def openssl(folder, command):
    run("openssl", *shlex.split(command), cwd=folder)


@pytest.fixture
def start(folder, sandbox, start_sidecar):
    """Returns OpenSSL's server, which takes its commands from the pipe `commands`, and a sidecar in front of it."""

    def start_with(server_options, keys=""):
        address = sandbox.reserve_port().address
        os.mkfifo(folder / "commands")
        with_pipe = ("sh", "-c", 'exec "$@" <>"$0"', folder / "commands")
        files = ("-cert", folder / "own.pem", "-key", folder / "own.key", "-CAfile", folder / "own.pem")
        server = sandbox.spawn(*with_pipe, "openssl", "s_server", "-accept", address, *files, *server_options.split())
        server.wait_for_output("ACCEPT")
        toml = f'[upstreams.gateway]\nurl = "https://{address}"\nca_file = "{folder}/own.pem"\n{keys}'
        return server, start_sidecar(f'{toml}connect_timeout = "20s"')

    return start_with


def likely_cause(sidecar):
    [first, *_] = wait_for(lambda: [line for line in sidecar.log() if line.keys() >= {"upstream", "cause"}], "a cause")
    return first.get("likely_cause", "")


@pytest.mark.parametrize("version", ["-tls1_2", "-tls1_3"])
def test_a_gateways_own_certificate_is_trusted_from_ca_file(start, version):
    _, sidecar = start(f"-www {version}")
    assert http("GET", sidecar.url).status_code == 200


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-tls1_2 -cipher ECDHE-RSA-AES128-SHA256", "CBC ciphers"),
        ("-tls1_2 -cipher AES128-GCM-SHA256", "RSA or DHE key exchange"),
        ("-tls1_1 -cipher DEFAULT@SECLEVEL=0", "TLS 1.1"),
        ("-tls1_2 -Verify 1", "wants a client certificate"),
    ],
)
def test_a_handshake_that_cannot_succeed_is_put_in_words(start, options, words):
    _, sidecar = start(options)
    assert http("POST", sidecar.url).headers["breakerd-error"] == "connect_failed"
    assert words in likely_cause(sidecar)


def test_a_renegotiation_leaves_the_write_unknown_and_is_put_in_words(start, folder):
    server, sidecar = start("-tls1_2")
    with ThreadPoolExecutor() as caller:
        reply = caller.submit(http, "POST", f"{sidecar.url}/pay")
        server.wait_for(lambda: "POST /pay" in server.stdout(), "the request")
        (folder / "commands").write_text("R\n")  # R makes the server renegotiate, and ask for a client certificate.
        assert reply.result().headers["breakerd-delivery"] == "unknown"
    assert "renegotiate" in likely_cause(sidecar)


@pytest.mark.parametrize(
    ("make", "key", "name"),
    [
        (f"pkcs12 -export -in own.pem -inkey own.key -passout {PASSWORD}", "client_cert", "bank.p12"),
        ("x509 -in own.pem -outform der", "client_cert", "bank.cer"),
        ("crl2pkcs7 -nocrl -certfile own.pem", "client_cert", "bank.p7b"),
        ("pkey -in own.key -outform der", "client_key", "bank.der"),
        (f"pkey -in own.key -aes128 -passout {PASSWORD}", "client_key", "bank.key"),
        (f"rsa -in own.key -traditional -aes128 -passout {PASSWORD}", "client_key", "bank.key"),
    ],
)
def test_check_names_a_command_that_converts_the_file(binary, folder, start, make, key, name):
    def keys(file):
        files = {"client_cert": "own.pem", "client_key": "own.key", key: file}
        return "".join(f'{setting} = "{folder / path}"\n' for setting, path in files.items())

    openssl(folder, f"{make} -out {name}")
    (folder / "proxy.toml").write_text(f'[upstreams.gateway]\nurl = "https://127.0.0.1"\n{keys(name)}')
    check = attempt(binary, "check", cwd=folder)
    assert check.returncode == 2
    [command, *_] = re.findall("`openssl (.*?)`", check.stderr)
    openssl(folder, command.replace("FILE", name) + (f" -passin {PASSWORD}" if PASSWORD in make else ""))

    _, sidecar = start("-www -Verify 1 -verify_return_error", keys(command.split()[-1]))
    assert http("GET", sidecar.url).status_code == 200
