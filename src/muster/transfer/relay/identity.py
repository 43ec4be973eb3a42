"""The key and certificate that the nodes of one transfer prove to each other."""

from __future__ import annotations

import re
import subprocess
from datetime import datetime

_OPENSSL = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 "
    "-pkeyopt ec_param_enc:named_curve -nodes -keyout /dev/stdout -subj /CN=muster"
)


def new_identity() -> list[str]:
    """The certificate and its key, as PEM, or nothing if this machine cannot make them."""
    try:
        return _by_library()
    except ImportError:  # as in a batch job, where the controller has no packages
        return _by_openssl()


def _by_openssl() -> list[str]:
    try:
        done = subprocess.run(
            _OPENSSL.split(), stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return []
    # Sorted by their first lines, the certificate comes before the key.
    blocks = sorted(re.findall(r"-----BEGIN .*?-----END [A-Z ]*-----\n", done.stdout, re.S))
    return blocks if len(blocks) == 2 else []


def _by_library() -> list[str]:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "muster transfer")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(1970, 1, 1),
        not_valid_after=datetime(9999, 1, 1),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return [certificate.public_bytes(pem).decode(), secret.decode()]
