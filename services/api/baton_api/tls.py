"""Loads the server's certificate, or says what is wrong with its files."""

import ssl
from pathlib import Path
from typing import NoReturn

from baton_shared.errors import StartupError
from baton_shared.settings.access import AccessSettings


def load_tls(settings: AccessSettings) -> ssl.SSLContext | None:
    files = {
        "--ssl-certfile": settings.ssl_certfile,
        "--ssl-keyfile": settings.ssl_keyfile,
        "--ssl-ca-certs": settings.ssl_ca_certs,
    }
    given = {flag: path for flag, path in files.items() if path}
    verify_mode = ssl.VerifyMode(int(settings.ssl_cert_reqs))
    if verify_mode and not settings.ssl_ca_certs:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against.")
    if not given:
        return None
    if not settings.ssl_certfile:
        raise StartupError(f"{next(iter(given))} needs --ssl-certfile.")
    for flag, path in given.items():
        try:
            Path(path).read_bytes()
        except OSError as error:
            shown = "(the PEM text itself, where a file's name belongs)" if "-----" in path else path
            raise StartupError(f"{flag} {shown} cannot be read: {error.strerror}.") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = verify_mode
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password=_refuse_passphrase)
        if settings.ssl_ca_certs:
            context.load_verify_locations(settings.ssl_ca_certs)
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise StartupError("--ssl-keyfile is not the key of the certificate in --ssl-certfile.") from None
        problem = f"{', '.join(given)}: there is no certificate with its private key in PEM form."
        advice = "Are the two files swapped?" if settings.ssl_keyfile else "Give the key's own file as --ssl-keyfile."
        raise StartupError(f"{problem} {advice}") from None
    return context


def _refuse_passphrase() -> NoReturn:
    raise StartupError("--ssl-keyfile has a passphrase. Write it out without one: openssl pkey -in KEY -out NEW.")
