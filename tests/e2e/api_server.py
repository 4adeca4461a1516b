"""This module runs a real Kubernetes API server on loopback. It validates and admits objects, and no pod runs."""

import json
import secrets

from harness.process import attempt, run, wait_for

RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def sidecar_of(workload):
    return pod_spec(workload)["initContainers"][0]


def names(items):
    return [item["name"] for item in items]


def by_name(objects):
    return {f"{found['kind']}/{found['metadata']['name']}": found for found in objects}


def mounted_at(workload, path):
    (mount,) = (mount for mount in sidecar_of(workload)["volumeMounts"] if mount["mountPath"] == path)
    (volume,) = (volume for volume in pod_spec(workload)["volumes"] if volume["name"] == mount["name"])
    return volume, mount


class ApiServer:
    def __init__(self, sandbox):
        folder = sandbox.folder
        etcd, peer = (f"http://{sandbox.reserve_port().address}" for _ in range(2))
        sandbox.spawn(
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        )
        port, token, key = sandbox.reserve_port(), secrets.token_hex(), folder / "accounts.key"
        run("openssl", "genrsa", "-out", key, "2048")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = sandbox.spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port.port}",
            "--permit-address-sharing",  # The socket that reserves the port is still bound.
            "--endpoint-reconciler-type=none",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--service-account-issuer=https://kubernetes.test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--disable-admission-plugins=ServiceAccount",  # No controller is here to make a namespace's account.
        )
        access = {"server": f"https://{port.address}", "certificate-authority": str(folder / "apiserver.crt")}
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(
            json.dumps(
                {
                    "clusters": [{"name": "test", "cluster": access}],
                    "users": [{"name": "test", "user": {"token": token}}],
                    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                    "current-context": "test",
                }
            )
        )
        self._kubectl = (
            "kubectl",
            f"--kubeconfig={self.kubeconfig}",
            f"--cache-dir={folder / 'cache'}",
            "--warnings-as-errors",
        )
        server.wait_for(lambda: self.attempt("get", "--raw=/readyz").returncode == 0, "the API server's start")
        for kind in ("PodMonitor", "PrometheusRule"):
            self._add_operator_kind(kind)

    def attempt(self, *arguments, stdin=""):
        return attempt(*self._kubectl, *arguments, input=stdin)

    def kubectl(self, *arguments, stdin=""):
        """Returns the objects that a command made or read. Any warning fails it."""
        result = self.attempt(*arguments, "--output=json", stdin=stdin)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def admit_pod_of(self, workload):
        """Tries to create a workload's pod. Pod Security only warns about a workload, and refuses only the pod."""
        template = workload["spec"]["template"]
        metadata = template["metadata"] | {"name": "pod", "namespace": workload["metadata"]["namespace"]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        return self.attempt("create", "--dry-run=server", "--filename=-", stdin=json.dumps(pod))

    def _add_operator_kind(self, kind):
        """Defines one of the Prometheus Operator's kinds, without its schema."""
        plural = f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.monitoring.coreos.com"},
            "spec": {
                "group": "monitoring.coreos.com",
                "names": {"kind": kind, "plural": plural},
                "scope": "Namespaced",
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
        self.kubectl("apply", "--filename=-", stdin=json.dumps(definition))
        wait_for(lambda: self.attempt("get", plural).returncode == 0, "the new kind")
