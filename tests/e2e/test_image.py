"""Tests the image that the Dockerfile builds."""

import json
import os
import tarfile
from pathlib import Path

import pytest
from containers import PODMAN, Container, inspect_image
from harness import TIMEOUT
from harness.certificates import make_certificate
from harness.gateway import Playback, listen
from harness.process import run, wait_for
from harness.sidecar import Sidecar
from name_server import NameServer
from support import ROOT, http, in_network

pytestmark = pytest.mark.image


@pytest.fixture
def create(sandbox):
    return lambda *options, **keywords: sandbox.own(Container(*options, **keywords))


def mounted_config(folder, toml):
    config = folder / "proxy.toml"
    config.write_text(toml)
    config.chmod(0o644)
    return f"--volume={config}:/etc/breakerd/proxy.toml:ro"


def test_it_is_under_20_mb():
    assert inspect_image()["Size"] < 20_000_000


def test_it_holds_only_the_binary_and_ca_roots_so_no_shell(create, tmp_path):
    run(*PODMAN, "export", "--output", tmp_path / "image.tar", create("--network=none").name)
    with tarfile.open(tmp_path / "image.tar") as image:
        files = {entry.name for entry in image if not entry.isdir()}
    assert files == {"usr/local/bin/breakerd", "etc/ssl/certs/ca-certificates.crt"}


def test_with_only_an_https_upstream_it_runs_healthy_and_not_as_root(create, sandbox):
    # breakerd refuses to start with an https upstream unless it finds CA roots.
    container = create("--network=none", "--env=BREAKERD_UPSTREAM=https://gateway.test")
    Sidecar(sandbox.spawn(*container.start_command))

    assert container.is_healthy()
    assert inspect_image()["Config"]["User"] == "65532:65532"
    assert Path(f"/proc/{container.inspect()['State']['Pid']}").stat().st_uid == 65532


def test_with_no_setting_a_hold_outlasts_a_kill_in_its_volume(create, sandbox):
    container = create("--network=none", "--env=BREAKERD_UPSTREAM=https://gateway.test")
    killed = Sidecar(sandbox.spawn(*container.start_command))
    run(*PODMAN, "exec", container.name, "breakerd", "force-open", "--all", "--reason", "maintenance")
    run(*PODMAN, "kill", container.name)
    killed.process.child.wait(TIMEOUT)
    Sidecar(sandbox.spawn(*container.start_command))

    assert [mount["Destination"] for mount in container.inspect()["Mounts"]] == ["/var/lib/breakerd"]
    state = json.loads(run(*PODMAN, "exec", container.name, "breakerd", "status", "--json"))
    assert [route["hold_reason"] for route in state["routes"].values()] == ["maintenance"]


def test_on_a_read_only_root_with_no_volume_it_runs_in_memory_and_says_so(create, sandbox):
    container = create("--network=none", "--image-volume=ignore", "--env=BREAKERD_UPSTREAM=https://gateway.test")
    Sidecar(sandbox.spawn(*container.start_command))

    assert container.is_healthy()
    journal = json.loads(run(*PODMAN, "exec", container.name, "breakerd", "status", "--json"))["journal"]
    assert not journal["on_disk"]
    assert "Read-only file system" in journal["fallback"]


def test_the_health_check_fails_where_no_sidecar_runs(create, sandbox):
    container = create("--network=none", command=["simulate"])
    process = sandbox.spawn(*container.start_command)
    process.wait_for(lambda: container.inspect()["State"]["Running"], "the container's start")

    assert not container.is_healthy()
    assert container.inspect()["State"]["Running"]


def test_with_a_mounted_file_it_is_healthy_and_relays_to_a_gateway_found_by_dns(create, sandbox, localstripe, tmp_path):
    dns = sandbox.own(NameServer("gateway.test"))
    config = f"""
        listen = "127.0.0.1:0"
        admin.listen = "{sandbox.reserve_port().address}"
        upstreams.gateway.url = "http://gateway.test:{localstripe.port}"
    """
    container = create("--network=host", f"--dns={dns.ip}", mounted_config(tmp_path, config))
    sidecar = Sidecar(sandbox.spawn(*container.start_command))

    assert container.is_healthy()
    reply = http("POST", f"{sidecar.url}/v1/customers", data={"name": "a shop"}, auth=(localstripe.KEY, ""))
    assert reply.status_code == 200, reply.text
    assert [customer["id"] for customer in localstripe.ledger("customers")] == [reply.json()["id"]]
    assert dns.answered > 0


def test_as_a_sidecar_it_reaches_an_https_gateway_by_name_and_drains_a_call_on_stop(create, sandbox, tmp_path):
    # The pod is a container whose network has only loopback. The gateway and the caller enter that network too.
    service = create("--network=none", command=["simulate"])
    pod = sandbox.spawn(*service.start_command)
    pid = pod.wait_for(lambda: service.inspect()["State"]["Pid"], "the container's start")
    in_pod = ("nsenter", f"--net=/proc/{pid}/ns/net")
    certificate = make_certificate(tmp_path / "gateway.pem", "DNS:api.gateway.example", is_ca=False, rsa=True)
    certificate.file.chmod(0o644)
    with in_network(pid):
        listener = listen(443)
    gateway = sandbox.own(Playback(listener, certificate))
    gateway.script, gateway.is_paused = [(200, "charged")], True
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.1 api.gateway.example\n")
    hosts.chmod(0o644)

    container = create(
        f"--network=container:{service.name}",
        "--env=BREAKERD_ADMIN_LISTEN=0.0.0.0:8481",
        "--no-hosts",  # podman ignores --add-host for a container that joins another's network
        f"--volume={hosts}:/etc/hosts:ro",
        f"--volume={certificate.file}:/etc/ssl/certs/ca-certificates.crt:ro",
        mounted_config(tmp_path, (ROOT / "deploy/kubernetes/base/proxy.toml").read_text()),
    )
    sidecar = Sidecar(sandbox.spawn(*container.start_command))

    assert container.is_healthy()
    process = Path(f"/proc/{container.inspect()['State']['Pid']}")
    status = dict(line.split(":\t", 1) for line in (process / "status").read_text().splitlines())
    assert set(status["Uid"].split()) == {"65532"}
    assert (int(status["CapBnd"], 16), status["NoNewPrivs"]) == (0, "1")
    assert os.statvfs(process / "root").f_flag & os.ST_RDONLY

    curl = (*in_pod, "curl", "--silent", "--noproxy", "*")
    caller = sandbox.spawn(*curl, "--data", "amount=1200", f"{sidecar.url}/v1/charges")
    (call,) = wait_for(lambda: gateway.requests, "the call")
    assert (call.method, call.headers["Host"]) == ("POST", "api.gateway.example")
    assert (call.path, call.body) == ("/v1/charges", b"amount=1200")
    stop = sandbox.spawn(*PODMAN, "stop", f"--time={TIMEOUT}", container.name)
    caller.wait_for(lambda: not run(*in_pod, "ss", "--no-header", "--listening", "--tcp", "sport = 8480"), "the drain")
    gateway.is_paused = False

    assert (caller.child.wait(TIMEOUT), caller.stdout()) == (0, "charged")
    assert stop.child.wait(TIMEOUT) == 0
    assert container.inspect()["State"]["ExitCode"] == 0
