"""This module starts each peer with one worker, pooled connections, verified TLS, and no access log."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.process import Process, Sandbox, program
from harness.servers import Nginx

Json = dict[str, object]


@dataclass(frozen=True)
class Job:
    upstream_port: int
    # If a CA file is given, the upstream speaks HTTPS.
    ca_file: Path | None = None
    timeout: int = 10
    # A peer's limits and pool have room for this many calls at once. Needless room would cost the peer memory.
    room: int = 256
    # This gives a peer the nearest thing it has to "open after 5 failures, try again after 2 s". breakerd's breaker is
    # always on.
    breaker: bool = False
    # This makes nginx, HAProxy and Envoy speak HTTP/2 to the upstream. breakerd follows its caller's version.
    http2: bool = False
    # This makes nginx expect HTTP/2 from its callers. The other proxies accept both versions on one port.
    http2_callers: bool = False

    @property
    def scheme(self) -> str:
        return "https" if self.ca_file else "http"


def nginx(sandbox: Sandbox, port: int, job: Job) -> Process:
    """Starts nginx, which has no breaker for a lone server: it ignores max_fails."""
    # Only nginx's gRPC module speaks HTTP/2 to an upstream, and it relays plain HTTP too.
    module, scheme = ("grpc", job.scheme.replace("http", "grpc")) if job.http2 else ("proxy", job.scheme)
    tls = f"""{module}_ssl_verify on; {module}_ssl_trusted_certificate {job.ca_file}; {module}_ssl_name localhost;
        {module}_ssl_server_name on; {module}_ssl_protocols TLSv1.2 TLSv1.3;"""
    http = f"""
        upstream gateway {{ server 127.0.0.1:{job.upstream_port}; keepalive {job.room}; keepalive_requests 100000000; }}
        server {{
            listen 127.0.0.1:{port} {"http2" * job.http2_callers} backlog=4096; client_max_body_size 0;
            location / {{
                {module}_pass {scheme}://gateway; proxy_set_header Connection ""; {module}_read_timeout {job.timeout}s;
                {tls if job.ca_file else ""}
            }}
        }}"""
    return Nginx(sandbox, port, http, connections=5 * job.room).process


def haproxy(sandbox: Sandbox, port: int, job: Job) -> Process:
    # `sni` is left out, because before version 3 it costs HAProxy a hash and a look-up on each reuse of a connection.
    tls = f"ssl verify required ca-file {job.ca_file} verifyhost localhost" if job.ca_file else ""
    breaker = "check inter 2s rise 1 observe layer7 error-limit 5 on-error mark-down" if job.breaker else ""
    conf = f"""
        global
            nbthread 1
            maxconn {2 * job.room}
        defaults
            mode http
            timeout connect 3s
            timeout client 60s
            timeout server {job.timeout}s
            http-reuse always
        listen gateway
            bind 127.0.0.1:{port}
            server one 127.0.0.1:{job.upstream_port} {tls} {"alpn h2" * job.http2} {breaker}\n"""
    return sandbox.spawn(program("haproxy"), "-db", "-f", sandbox.write("haproxy.cfg", conf))


def envoy(sandbox: Sandbox, port: int, job: Job, preconnect: bool = False) -> Process:
    def address(number: int) -> Json:
        return {"socket_address": {"address": "127.0.0.1", "port_value": number}}

    def extension(name: str, kind: str, **fields: object) -> Json:
        return {"name": name, "typed_config": {"@type": f"type.googleapis.com/envoy.extensions.{kind}", **fields}}

    endpoints = [{"lb_endpoints": [{"endpoint": {"address": address(job.upstream_port)}}]}]
    limits = dict.fromkeys(("max_connections", "max_pending_requests", "max_requests"), 2 * job.room)
    cluster: Json = {
        "name": "gateway",
        "connect_timeout": "3s",
        "load_assignment": {"cluster_name": "gateway", "endpoints": endpoints},
        "circuit_breakers": {"thresholds": [limits]},
    }
    if preconnect:
        # Envoy accepts no ratio above 3.
        cluster["preconnect_policy"] = {"per_upstream_preconnect_ratio": 3, "predictive_preconnect_ratio": 3}
    if job.breaker:
        # Envoy keeps using a lone failing host unless both the ejection cap and panic mode are lifted.
        cluster["common_lb_config"] = {"healthy_panic_threshold": {"value": 0}}
        cluster["outlier_detection"] = {
            "consecutive_5xx": 5,
            "interval": "0.1s",
            "base_ejection_time": "2s",
            "max_ejection_time": "2s",
            "max_ejection_percent": 100,
        }
    if job.ca_file:
        trust: Json = {"validation_context": {"trusted_ca": {"filename": str(job.ca_file)}}}
        # By default Envoy offers an upstream only TLS 1.2, whose full handshake takes one more round trip.
        trust["tls_params"] = {"tls_maximum_protocol_version": "TLSv1_3"}
        if job.http2:
            trust["alpn_protocols"] = ["h2"]
            cluster["http2_protocol_options"] = {}
        kind = "transport_sockets.tls.v3.UpstreamTlsContext"
        cluster["transport_socket"] = extension("tls", kind, sni="localhost", common_tls_context=trust)
    route = {"match": {"prefix": "/"}, "route": {"cluster": "gateway", "timeout": f"{job.timeout}s"}}
    manager = extension(
        "http",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="in",
        generate_request_id=False,
        route_config={"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        http_filters=[extension("router", "filters.http.router.v3.Router", dynamic_stats=False)],
    )
    listener = {"address": address(port), "filter_chains": [{"filters": [manager]}]}
    resources = {"clusters": [cluster], "listeners": [listener]}
    conf = sandbox.write("envoy.json", json.dumps({"static_resources": resources}))
    return sandbox.spawn(program("envoy"), "--concurrency", "1", "--disable-hot-restart", "-l", "error", "-c", conf)


def traefik(sandbox: Sandbox, port: int, job: Job) -> Process:
    """Starts Traefik.

    It has no rule for failures in a row, so its breaker opens when half of the last ten seconds' calls have failed.
    """
    pool: Json = {"maxIdleConnsPerHost": job.room, "forwardingTimeouts": {"responseHeaderTimeout": f"{job.timeout}s"}}
    if job.ca_file:
        pool |= {"rootCAs": [str(job.ca_file)], "serverName": "localhost"}
    rule = "ResponseCodeRatio(500, 600, 0, 600) > 0.5"
    breaker = {"expression": rule, "fallbackDuration": "2s", "recoveryDuration": "2s"}
    router: Json = {"rule": "PathPrefix(`/`)", "service": "gateway"}
    servers = [{"url": f"{job.scheme}://127.0.0.1:{job.upstream_port}"}]
    http = {
        "routers": {"all": router | ({"middlewares": ["breaker"]} if job.breaker else {})},
        "middlewares": {"breaker": {"circuitBreaker": breaker}},
        "serversTransports": {"pool": pool},
        "services": {"gateway": {"loadBalancer": {"serversTransport": "pool", "servers": servers}}},
    }
    return sandbox.spawn(
        program("traefik"),
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
        f"--entrypoints.in.address=127.0.0.1:{port}",
        f"--providers.file.filename={sandbox.write('routes.yaml', json.dumps({'http': http}))}",
    )


def caddy(sandbox: Sandbox, port: int, job: Job) -> Process:
    breaker = "fail_duration 2s\n max_fails 5\n unhealthy_status 5xx" if job.breaker else ""
    tls = f"tls_trust_pool file {job.ca_file}\n tls_server_name localhost" if job.ca_file else ""
    conf = f"""{{
            admin off
            auto_https off
            persist_config off
            log {{
                output discard
            }}
        }}
        :{port} {{
            bind 127.0.0.1
            reverse_proxy 127.0.0.1:{job.upstream_port} {{
                {breaker}
                transport http {{
                    response_header_timeout {job.timeout}s
                    keepalive_idle_conns_per_host {job.room}
                    {tls}
                }}
            }}
        }}\n"""
    return sandbox.spawn(program("caddy"), "run", "--config", sandbox.write("Caddyfile", conf))


PEERS: dict[str, Callable[[Sandbox, int, Job], Process]] = {
    "nginx": nginx,
    "haproxy": haproxy,
    "envoy": envoy,
    "envoy-preconnect": partial(envoy, preconnect=True),
    "traefik": traefik,
    "caddy": caddy,
}


def program_name(peer: str) -> str:
    """Returns the name of the program that a peer runs. What follows a hyphen names a variant of its settings."""
    return peer.partition("-")[0]
