"""This module runs the image under test with podman, as a hardened deployment would."""

import json
import os
import subprocess
import uuid

from harness.process import run

IMAGE = os.environ.get("BREAKERD_IMAGE", "localhost/breakerd")
PODMAN = ("podman", "--runtime", "runc")
HARDENED = ("--read-only", "--cap-drop=all", "--security-opt=no-new-privileges")
# podman's default limits are above what some machines allow.
LIMITS = ("--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096")


def inspect_image():
    return json.loads(run(*PODMAN, "image", "inspect", IMAGE))[0]


class Container:
    def __init__(self, *options, command=()):
        self.name = f"breakerd-test-{uuid.uuid4().hex[:12]}"
        run(*PODMAN, "create", "--pull=never", "--name", self.name, *HARDENED, *LIMITS, *options, IMAGE, *command)
        self.start_command = (*PODMAN, "start", "--attach", "--sig-proxy", self.name)

    def is_healthy(self):
        """Runs the image's own HEALTHCHECK."""
        return subprocess.run([*PODMAN, "healthcheck", "run", self.name], check=False).returncode == 0

    def inspect(self):
        return json.loads(run(*PODMAN, "container", "inspect", self.name))[0]

    def close(self):
        run(*PODMAN, "rm", "--force", "--volumes", "--time=0", self.name)
