"""Who may use the API, and where its traces go."""

from dataclasses import dataclass
from typing import Literal

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class AccessSettings:
    """Access"""

    api_key: tuple[str, ...] = setting(
        (),
        "The API keys. Clients must send one, as a Bearer token or x-api-key; by default, none is asked for.",
        variables=("VLLM_API_KEY",),
        secret=True,
    )
    keys_file: str | None = setting(
        None,
        "A YAML file of named keys, each with its own limits, weight and rights. It is read again when it changes.",
    )
    allowed_origins: tuple[str, ...] = setting(
        (), "The sites whose pages may call the API from a browser, or * for all.", flags=("--cors-allow-origin",)
    )
    allowed_hosts: tuple[str, ...] = setting(
        (), "With no key on loopback, the names beside localhost by which clients may call this port, or * for all."
    )
    ssl_certfile: str | None = setting(None, "Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: str | None = setting(None, "The certificate's private key, unless its own file holds that too.")
    ssl_ca_certs: str | None = setting(
        None, "A PEM file of the certificate authorities that clients' certificates are checked against."
    )
    ssl_cert_reqs: Literal["0", "1", "2"] = setting(
        "0", "Whether clients must show a certificate: 0 does not ask, 1 makes it optional and 2 requires it."
    )


@dataclass(frozen=True)
class TracingSettings:
    """Tracing"""

    otlp_traces_endpoint: str | None = setting(
        None, "The OpenTelemetry collector to send spans to; needs the tracing extra.", flags=("--otlp-endpoint",)
    )
    otlp_service_name: str = setting("baton", "The service's name in traces.", variables=("OTEL_SERVICE_NAME",))
