"""This module makes TLS certificates with OpenSSL."""

from pathlib import Path
from typing import NamedTuple

from .process import Argument, attempt, program


class Certificate(NamedTuple):
    file: Path
    key: Path


def make_certificate(
    file: Path,
    names: str = "IP:127.0.0.1",
    *,
    issuer: Certificate | None = None,
    is_ca: bool = True,
    rsa: bool = False,
    days: int = 30,
) -> Certificate:
    """Writes a certificate for `names` to `file`, and its key beside it. With no issuer, it is self-signed."""
    key = file.with_suffix(".key")
    options: list[Argument] = ["-newkey", *(["rsa:2048"] if rsa else ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"])]
    options += ["-subj", f"/CN={file.stem}", "-addext", f"subjectAltName={names}", "-days", str(days)]
    if not is_ca:
        options += ["-addext", "basicConstraints=critical,CA:FALSE"]
    if issuer:
        options += ["-CA", issuer.file, "-CAkey", issuer.key]
    made = attempt(program("openssl"), "req", "-x509", "-nodes", *options, "-keyout", key, "-out", file)
    if made.returncode:
        raise RuntimeError(f"openssl made no certificate:\n{made.stderr}")
    return Certificate(file, key)
