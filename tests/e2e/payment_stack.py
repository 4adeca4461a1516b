"""The tests of the example service and of the Compose stack share this Kafka and the service's binary."""

import json
import os
import re
import subprocess
import uuid
from pathlib import Path

from harness import TIMEOUT
from harness.process import run
from support import ROOT

SERVICE = Path(os.environ.get("PAYMENT_SERVICE_BINARY", ROOT / "examples/payment-service/target/debug/payment-service"))
SERVICE_GRACE = 30  # Kubernetes gives a pod this many seconds to stop by default.


class Kafka:
    """Each instance has its own topics, on the broker in KAFKA_BROKERS or else on a new librdkafka mock cluster."""

    def __init__(self, sandbox):
        self.brokers = os.environ.get("KAFKA_BROKERS") or self._start_mock(sandbox)
        self.orders = f"orders-{uuid.uuid4().hex[:12]}"
        self.env = {"KAFKA_BROKERS": self.brokers, "ORDERS_TOPIC": self.orders}

    @staticmethod
    def _start_mock(sandbox):
        # The cluster lives as long as this idle consumer, which ignores the address that it is given.
        mock = sandbox.spawn("kcat", "-C", "-t", "idle", "-b", "127.0.0.1:1", "-X", "test.mock.num.brokers=1")
        return mock.wait_for_output(r"replaced with (\S+)\n")[1]

    def _kcat(self, *arguments, **options):
        return run("kcat", "-b", self.brokers, "-q", *arguments, timeout=TIMEOUT, errors="replace", **options)

    def publish(self, *messages):
        lines = (message if isinstance(message, str) else json.dumps(message) for message in messages)
        self._kcat("-P", "-t", self.orders, "-X", "sticky.partitioning.linger.ms=0", input="\n".join(lines) + "\n")

    def publish_compressed(self, codec, message):
        command = ["kcat", "-b", self.brokers, "-P", "-t", self.orders, "-X", f"compression.codec={codec}", "-d", "msg"]
        # librdkafka silently sends a batch uncompressed if the broker lacks the codec, or if it doesn't shrink.
        padded = json.dumps(message) + " " * 1000
        done = subprocess.run(command, input=padded, capture_output=True, text=True, timeout=TIMEOUT, check=True)
        assert re.search(rf"Produce MessageSet .*, {codec}\)", done.stderr), done.stderr

    def read(self, suffix):
        """Returns every message of one of the service's topics, with its headers as a dict. A tombstone has none."""
        topic = f"{self.orders}.{suffix}"
        self._kcat("-L", "-t", topic, "-X", "allow.auto.create.topics=true")
        lines = self._kcat("-C", "-t", topic, "-e", "-J", "-X", "fetch.wait.max.ms=10").splitlines()
        messages = [json.loads(line) for line in lines]
        return [each | {"headers": dict(zip(*[iter(each.get("headers", []))] * 2, strict=True))} for each in messages]

    def placed_at(self):
        return [int(line) for line in self._kcat("-C", "-t", self.orders, "-e", "-f", "%T\n").split()]

    def reasons(self, suffix):
        return sorted((each["key"] or "", each["headers"]["reason"]) for each in self.read(suffix) if each["headers"])

    def waiting(self):
        """Returns the ids of the orders whose latest message in the reconciliation topic is no tombstone."""
        latest = {message["key"]: message["payload"] for message in self.read("reconciliation")}
        return {order_id for order_id, payload in latest.items() if payload}

    def results(self):
        return [json.loads(message["payload"]) for message in self.read("results")]
