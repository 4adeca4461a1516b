"""A real Kubernetes API server on loopback. It validates and admits objects; with no kubelet, no pod runs."""

import json
import secrets
import subprocess

from support import run


class ApiServer:
    def __init__(self, spawn, reserve_port, folder):
        etcd, peer = (f"http://{reserve_port().address}" for _ in range(2))
        spawn(
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        )
        port, token, key = reserve_port(), secrets.token_hex(), folder / "accounts.key"
        run("openssl", "genrsa", "-out", key, "2048")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port.port}",
            "--permit-address-sharing",  # with the socket that reserves the port
            "--endpoint-reconciler-type=none",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--service-account-issuer=https://kubernetes.test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--disable-admission-plugins=ServiceAccount",  # no controller is here to make a namespace's account
        )
        self._kubectl = (
            "kubectl",
            "--kubeconfig=/dev/null",
            f"--cache-dir={folder / 'cache'}",
            f"--server=https://{port.address}",
            f"--certificate-authority={folder / 'apiserver.crt'}",
            f"--token={token}",
            "--warnings-as-errors",
        )
        server.wait_for(lambda: self.attempt("get", "--raw=/readyz").returncode == 0, "the API server's start")

    def attempt(self, *arguments, stdin=""):
        return subprocess.run([*self._kubectl, *arguments], input=stdin, capture_output=True, text=True, check=False)

    def kubectl(self, *arguments, stdin=""):
        """Returns the objects that a command made or read. Any warning fails it."""
        result = self.attempt(*arguments, "--output=json", stdin=stdin)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def admit_pod_of(self, deployment):
        """Pod Security only warns about a Deployment. It is the pod that gets refused."""
        template = deployment["spec"]["template"]
        metadata = template["metadata"] | {"name": "pod", "namespace": deployment["metadata"]["namespace"]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        return self.attempt("create", "--dry-run=server", "--filename=-", stdin=json.dumps(pod))
