"""The image that the Dockerfile builds."""

import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from containers import PODMAN, Container, inspect_image
from name_server import NameServer
from support import Sidecar, http, run

pytestmark = pytest.mark.image


@pytest.fixture
def create(cleanup):
    return lambda *options, **keywords: cleanup.enter_context(closing(Container(*options, **keywords)))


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


def test_with_only_an_https_upstream_it_runs_healthy_and_not_as_root(create, spawn):
    # breakerd refuses to start with an https upstream unless it finds CA roots.
    container = create("--network=none", "--env=BREAKERD_UPSTREAM=https://gateway.test")
    Sidecar(spawn(*container.start_command))

    assert container.is_healthy()
    assert inspect_image()["Config"]["User"] == "65532:65532"
    assert Path(f"/proc/{container.inspect()['State']['Pid']}").stat().st_uid == 65532


def test_the_health_check_fails_where_no_sidecar_runs(create, spawn):
    container = create("--network=none", command=["simulate"])
    process = spawn(*container.start_command)
    process.wait_for(lambda: container.inspect()["State"]["Running"], "the container's start")

    assert not container.is_healthy()
    assert container.inspect()["State"]["Running"]


def test_with_a_mounted_file_it_is_healthy_and_relays_to_a_gateway_found_by_dns(
    create, spawn, cleanup, reserve_port, localstripe, tmp_path
):
    dns = cleanup.enter_context(closing(NameServer("gateway.test")))
    config = f"""
        listen = "127.0.0.1:0"
        admin.listen = "{reserve_port().address}"
        upstreams.gateway.url = "http://gateway.test:{localstripe.port}"
    """
    container = create("--network=host", f"--dns={dns.ip}", mounted_config(tmp_path, config))
    sidecar = Sidecar(spawn(*container.start_command))

    assert container.is_healthy()
    reply = http("POST", f"{sidecar.url}/v1/customers", data={"name": "a shop"}, auth=(localstripe.KEY, ""))
    assert reply.status_code == 200, reply.text
    assert [customer["id"] for customer in localstripe.ledger("customers")] == [reply.json()["id"]]
    assert dns.answered > 0
