"""Tests the example payment service, between Kafka and breakerd."""

import re
import signal
import time
from collections import Counter

import pytest
from harness import TIMEOUT
from harness.process import wait_for
from harness.servers import Valkey
from payment_stack import SERVICE, Kafka
from support import http

pytestmark = pytest.mark.example

VERDICT = re.compile(r"^\S+ +\w+ (?:approved|declined|not charged|rejected|may have been charged)\b", re.MULTILINE)
REFUSING = """
breaker = { consecutive_failures = 50, failure_rate = "off" }
[routes.charge]
path = "/v1/charges"
methods = ["POST"]
reference = { json = "/order_id" }
repeats = "refuse"
"""


def order(number, **changes):
    source = "tok_chargeDeclined" if number % 10 == 0 else "tok_visa"
    return {"order_id": f"A-{number}", "amount_cents": 100 + number, "source": source} | changes


class Shop:
    def __init__(self, sandbox, simulator, start_sidecar):
        self._sandbox, self._start_sidecar = sandbox, start_sidecar
        self.kafka = Kafka(sandbox)
        self.gateway = simulator
        self._handler = {}

    def start_sidecar(self, settings=""):
        self.sidecar = self._start_sidecar(f'upstreams.gateway.url = "{self.gateway.url}"\n[defaults]\n{settings}')

    def start_reconciling_sidecar(self, not_made_after="2s", tables=""):
        """The route refuses repeats, and the service will run its handler."""
        self._handler = {"RECONCILE_LISTEN": self._sandbox.reserve_port().address, "RECONCILE_TOKEN": "secret"}
        self.handler_url = f"http://{self._handler['RECONCILE_LISTEN']}/reconcile"
        table = f'url = "{self.handler_url}", token = "secret", not_made_after = "{not_made_after}"'
        self.start_sidecar(f"{REFUSING}reconcile = {{ {table} }}\n{tables}")

    def command(self, *arguments):
        addresses = {"SIDECAR_URL": self.sidecar.url, "SIDECAR_ADMIN_URL": self.sidecar.admin_url}
        return self._sandbox.spawn(SERVICE, *arguments, env=self.kafka.env | addresses | self._handler)

    def start_service(self, *options):
        self.service = self.command(*options, "run")

    def handle(self, *messages):
        """Publishes the messages, and waits until the service has a verdict on each."""
        expected = len(VERDICT.findall(self.service.stderr())) + len(messages)
        self.kafka.publish(*messages)
        self.service.wait_for(lambda: len(VERDICT.findall(self.service.stderr())) >= expected, "the verdicts")

    def stop_service(self):
        self.service.child.terminate()
        assert self.service.child.wait(TIMEOUT) == 0

    def replay(self, *options):
        process = self.command("replay", *options)
        return process.child.wait(2 * TIMEOUT), process.stderr()

    def wait_until_calls_are_admitted(self):
        wait_for(lambda: self.sidecar.state("gateway") != "open", "the cooldown's end")


@pytest.fixture
def shop(sandbox, simulator, start_sidecar):
    return Shop(sandbox, simulator, start_sidecar)


def test_a_thousand_orders_cross_an_outage_with_none_lost_and_none_charged_twice(shop):
    orders = [order(number) for number in range(1000)]
    kafka, gateway = shop.kafka, shop.gateway
    shop.start_sidecar('timeout = "3s"\nbreaker = { consecutive_failures = 5, cooldown = "1s" }')
    shop.start_service()

    # The gateway ignores keys throughout, so any order that is sent twice is charged twice.
    gateway.set_faults(ignore_keys=True)
    shop.handle(*orders[:200])
    outage = [
        {"errors": 1, "after_charging": True},
        {"errors": 1, "status": 503},
        {"resets": 1, "after_charging": True},
        {"hang": 1, "after_charging": True},
    ]
    for first, faults in zip(range(200, 600, 100), outage, strict=True):
        gateway.set_faults(ignore_keys=True, **faults)
        shop.wait_until_calls_are_admitted()
        shop.handle(*orders[first : first + 100])
    gateway.set_faults(ignore_keys=True)
    shop.handle(*orders[600:800])
    shop.wait_until_calls_are_admitted()
    shop.handle(*orders[800:])
    shop.stop_service()

    dead_letters = dict(kafka.reasons("dead-letters"))
    assert set(dead_letters.values()) == {"circuit_open"}
    assert not dead_letters.keys() & {entry["order_id"] for entry in gateway.ledger()["entries"]}
    assert shop.replay()[0] == 0
    calls = gateway.calls()
    assert shop.replay()[0] == 0
    assert gateway.calls() == calls == 1000

    results, doubts = kafka.results(), kafka.reasons("reconciliation")
    print(Counter(result["status"] for result in results), Counter(why for _, why in doubts), len(dead_letters))
    assert gateway.charged_twice() == []
    placed = {each["order_id"]: each["amount_cents"] for each in orders}
    assert sorted([result["order_id"] for result in results] + [id_ for id_, _ in doubts]) == sorted(placed)
    assert kafka.read("rejected") == []

    charges = {entry["order_id"]: entry for entry in gateway.booked("succeeded")}
    declines = {entry["order_id"] for entry in gateway.booked("failed")}
    for result in results:
        if result["status"] == "approved":
            charge = charges[result["order_id"]]
            assert (charge["id"], charge["amount"]) == (result["charge"], placed[result["order_id"]])
        else:
            assert result["order_id"] in declines - charges.keys()
    assert {result["status"] for result in results} == {"approved", "declined"}
    assert {why for _, why in doubts} == {"gateway_500", "gateway_503", "connection_lost", "timeout"}
    assert all(id_ in charges.keys() | declines for id_, why in doubts if why != "gateway_503")


def test_the_ledger_shows_a_duplicate_when_there_is_one(shop):
    shop.start_sidecar()
    shop.start_service()
    shop.handle(order(1), order(1))
    assert shop.gateway.charged_twice() == []

    shop.gateway.set_faults(ignore_keys=True)
    shop.handle(order(2), order(2))
    assert shop.gateway.charged_twice() == ["A-2"]


def start_a_slow_charge(shop):
    shop.start_sidecar()
    shop.gateway.set_faults(latency="3s", after_charging=True)
    shop.start_service()
    shop.kafka.publish(order(1))
    shop.service.wait_for(shop.gateway.times_charged, "the charge")


def test_after_a_crash_the_order_is_delivered_again_and_charged_once(shop):
    start_a_slow_charge(shop)
    shop.service.child.kill()
    shop.gateway.set_faults()
    wait_for(lambda: shop.gateway.ledger()["calls"]["in_flight"] == 0, "the first call's end")
    assert shop.kafka.results() == []

    shop.start_service()
    (result,) = shop.service.wait_for(shop.kafka.results, "the result")
    assert shop.gateway.calls() == 2
    assert [entry["id"] for entry in shop.gateway.booked("succeeded")] == [result["charge"]]


def test_sigterm_finishes_and_commits_the_order_in_hand(shop):
    start_a_slow_charge(shop)
    shop.stop_service()
    assert [result["status"] for result in shop.kafka.results()] == ["approved"]

    # These orders reach every partition, so a redelivery would come before the last of them.
    shop.gateway.set_faults()
    shop.start_service()
    shop.handle(*map(order, range(2, 42)))
    shop.stop_service()
    assert sorted(result["amount_cents"] for result in shop.kafka.results()) == list(range(101, 142))


def test_a_stop_that_runs_out_of_time_leaves_the_order_to_be_delivered_again(shop):
    shop.start_sidecar('timeout = "25s"')
    shop.gateway.set_faults(hang=1, after_charging=True)
    shop.start_service("--stop-seconds", "1")
    shop.kafka.publish(order(1))
    shop.service.wait_for(shop.gateway.times_charged, "the charge")
    shop.service.child.terminate()
    assert shop.service.child.wait(TIMEOUT) == 1
    assert "out of time to stop" in shop.service.stderr()

    shop.sidecar.process.child.kill()  # The kill ends the hung call.
    wait_for(lambda: shop.gateway.ledger()["calls"]["in_flight"] == 0, "the first call's end")
    shop.gateway.set_faults()
    shop.start_sidecar()
    shop.start_service()
    (result,) = shop.service.wait_for(shop.kafka.results, "the result")
    assert [entry["id"] for entry in shop.gateway.booked("succeeded")] == [result["charge"]]


def test_orders_are_read_in_each_of_kafkas_codecs(shop):
    shop.start_sidecar()
    shop.start_service()
    codecs = ["gzip", "snappy", "lz4", "zstd"]
    for codec in codecs:
        shop.kafka.publish_compressed(codec, order(1, order_id=codec))

    shop.service.wait_for(lambda: shop.gateway.times_charged() == dict.fromkeys(codecs, 1), "a charge for each")


def test_a_sidecar_that_dies_leaves_the_order_in_hand_unknown_and_the_next_unsent(shop):
    start_a_slow_charge(shop)
    shop.sidecar.process.kill()
    shop.service.wait_for(lambda: VERDICT.search(shop.service.stderr()), "the verdict")
    shop.handle(order(2))
    shop.stop_service()

    ((order_id, reason),) = shop.kafka.reasons("reconciliation")
    assert (order_id, reason.split(":")[0]) == ("A-1", "no_reply")
    assert shop.kafka.reasons("dead-letters") == [("A-2", "sidecar_down")]


def test_a_charged_order_that_comes_again_while_the_circuit_is_open_is_no_dead_letter(shop):
    shop.start_sidecar('breaker = { consecutive_failures = 1, cooldown = "10m" }')
    shop.gateway.set_faults(resets=1, after_charging=True)
    shop.start_service()
    shop.handle(order(1))
    shop.handle(order(1), order(2))
    shop.stop_service()

    assert shop.kafka.reasons("reconciliation") == [("A-1", "connection_lost"), ("A-1", "sent_before")]
    assert shop.kafka.reasons("dead-letters") == [("A-2", "circuit_open")]
    assert re.search(r'WARN not charged.*"A-2" reason="circuit_open"', shop.service.stderr())
    assert shop.kafka.results() == []


def test_bad_orders_and_refusals_are_kept_and_none_is_a_decline(shop):
    shop.start_sidecar('max_request_body = "1KiB"')
    shop.start_service()
    malformed = ["not JSON", '{"order_id": "A-1"}', '{"order_id": "a\\nb", "amount_cents": 1}', "x" * 100_000]
    shop.handle(*malformed, order(2, source="x" * 2000), order(3, currency="dollars"), order(4))
    shop.handle(order(4, amount_cents=1))
    for number, status in [(5, 401), (6, 409), (7, 429), (8, 408), (9, 423), (11, 424)]:
        shop.gateway.set_faults(errors=1, status=status)
        shop.handle(order(number))
    shop.stop_service()

    fixable = [("A-2", "body_too_large"), ("A-3", "gateway_400"), ("A-5", "gateway_401")]
    assert shop.kafka.reasons("rejected") == [("", "malformed_order")] * 4 + fixable
    assert {each["payload"] for each in shop.kafka.read("rejected") if not each["key"]} == {*malformed[:3], None}
    assert shop.kafka.reasons("reconciliation") == sorted(
        (f"A-{number}", f"gateway_{status}") for number, status in [(4, 400), (6, 409), (8, 408), (9, 423), (11, 424)]
    )
    assert shop.kafka.reasons("dead-letters") == [("A-7", "gateway_429")]
    assert [(result["order_id"], result["status"]) for result in shop.kafka.results()] == [("A-4", "approved")]

    # The replay ends, although most orders are rejected again into the topic that it reads.
    shop.gateway.set_faults()
    assert shop.replay("--rejected")[0] == 0
    assert shop.gateway.times_charged() == {"A-4": 1, "A-5": 1}
    assert len(shop.kafka.read("rejected")) == 7 + 6


def dead_letter(shop, orders):
    """Leaves these orders as dead letters, and the gateway healthy."""
    shop.start_sidecar()
    shop.gateway.set_faults(errors=1, status=429)
    shop.start_service()
    shop.handle(*orders)
    shop.stop_service()
    shop.gateway.set_faults()


def test_a_replay_waits_for_retry_after_instead_of_knocking(shop):
    shop.start_sidecar('breaker = { consecutive_failures = 1, cooldown = "10s" }')
    shop.gateway.set_faults(errors=1)
    shop.start_service()
    shop.handle(order(1), order(2))
    shop.gateway.set_faults()
    shop.stop_service()

    assert shop.replay()[0] == 0
    assert [result["status"] for result in shop.kafka.results()] == ["approved"]
    assert shop.sidecar.metric("breakerd_calls_total", outcome="blocked") == 1


def test_a_replay_that_gives_up_or_is_stopped_leaves_its_letter_for_the_next(shop):
    dead_letter(shop, [order(1)])
    shop.gateway.set_faults(errors=1, status=429)
    status, log = shop.replay("--patience-seconds", "2")
    assert status == 1
    assert "still can't be sent" in log

    stopped = shop.command("replay")
    stopped.wait_for(lambda: "waiting to try again" in stopped.stderr(), "a refusal")
    stopped.child.send_signal(signal.SIGTERM)
    assert stopped.child.wait(TIMEOUT) == 1

    shop.gateway.set_faults()
    assert shop.replay()[0] == 0
    assert shop.gateway.times_charged() == {"A-1": 1}
    assert len(shop.kafka.read("dead-letters")) == 1


def test_two_replays_at_once_both_end_and_charge_each_order_once(shop):
    orders = [order(number, source="tok_visa") for number in range(40)]
    dead_letter(shop, orders)

    replays = [shop.command("replay"), shop.command("replay")]
    assert [replay.child.wait(TIMEOUT) for replay in replays] == [0, 0]
    assert shop.gateway.times_charged() == {each["order_id"]: 1 for each in orders}


def test_a_letter_whose_key_the_gateway_may_have_forgotten_is_reconciled_and_not_sent(shop):
    dead_letter(shop, [order(1)])
    (letter,) = shop.kafka.read("dead-letters")
    assert letter["ts"] == shop.kafka.placed_at()[0]
    wait_for(lambda: time.time() > letter["ts"] / 1000 + 2, "the key's lifetime to pass")

    assert shop.command("--key-lifetime-seconds", "1", "replay").child.wait(TIMEOUT) == 0
    assert shop.kafka.reasons("reconciliation") == [("A-1", "key_expired")]
    assert shop.gateway.ledger()["entries"] == []


def test_a_replay_with_no_letters_ends(shop):
    shop.start_sidecar()
    status, log = shop.replay()
    assert status == 0
    assert "replayed=0" in log


def test_the_handler_clears_the_doubts_and_a_replay_charges_only_what_was_not_made(shop):
    shop.start_reconciling_sidecar(not_made_after="6s")
    shop.start_service()
    too_long, quoted = order(4, order_id="A" * 200), order(7, order_id="A-\"7'\\")
    outage = [
        ({"resets": 1, "after_charging": True}, [order(1), order(10), too_long, quoted]),
        ({"resets": 1, "after_charging": True, "search_lag": "4s"}, [order(5)]),
        ({"errors": 1, "late_commit": "4s"}, [order(6)]),
        ({"errors": 1}, [order(2)]),
    ]
    for faults, orders in outage:
        shop.gateway.set_faults(ignore_keys=True, **faults)
        shop.kafka.publish(*orders)
        ids = {each["order_id"] for each in orders}
        shop.service.wait_for(lambda ids=ids: ids <= dict(shop.kafka.reasons("reconciliation")).keys(), "the doubts")
    shop.gateway.set_faults(ignore_keys=True)

    shop.service.wait_for(lambda: shop.kafka.waiting() == {too_long["order_id"]}, "the handler's work")
    (left,) = shop.service.wait_for(lambda: len(doubts := shop.sidecar.doubts()) == 1 and doubts, "the answers")
    assert left["reference"].endswith("…")
    assert shop.kafka.reasons("dead-letters") == [("A-2", "not_made")]

    # The delivery comes again, to a replica that has only the topic to go by.
    shop.stop_service()
    shop.start_service()
    shop.service.wait_for_output("started")
    for token, outcome, status in [("secret", "not_made", 200), ("wrong", "made", 401)]:
        delivery = {"route": "charge", "reference": "A-2", "resolution": {"outcome": outcome}}
        reply = http("POST", shop.handler_url, json=delivery, headers={"Authorization": f"Bearer {token}"})
        assert reply.status_code == status
    assert len(shop.kafka.read("dead-letters")) == 1

    assert shop.replay()[0] == 0
    approved = ["A-1", "A-2", "A-5", "A-6", quoted["order_id"]]
    assert shop.gateway.times_charged() == dict.fromkeys([*approved, too_long["order_id"]], 1)
    charges = {entry["order_id"]: entry["id"] for entry in shop.gateway.booked("succeeded")}
    results = {(each["order_id"], each.get("charge")) for each in shop.kafka.results()}
    assert results == {(order_id, charges[order_id]) for order_id in approved} | {("A-10", None)}


def test_a_persons_resolution_gives_the_order_its_result(shop):
    shop.start_reconciling_sidecar(not_made_after="1h")
    shop.start_service()
    shop.gateway.set_faults(errors=1)
    shop.handle(order(1), order(2))
    shop.service.wait_for(lambda: len(shop.kafka.waiting()) == len(shop.sidecar.doubts()) == 2, "the doubts")

    for doubt in shop.sidecar.doubts():
        outcome = "made" if doubt["reference"] == "A-1" else "declined"
        assert http("POST", f"{shop.sidecar.admin_url}/internal/doubts/{doubt['id']}/resolve?as={outcome}").ok
    shop.service.wait_for(lambda: not shop.kafka.waiting(), "the deliveries")
    results = {(each["order_id"], each["status"]) for each in shop.kafka.results()}
    assert results == {("A-1", "approved"), ("A-2", "declined")}


def test_a_charge_whose_order_is_not_waiting_yet_still_gets_its_result(shop):
    shop.start_reconciling_sidecar()
    shop.gateway.set_faults(resets=1, after_charging=True)
    charge = {"order_id": "A-1", "amount": 101}
    assert (
        http("POST", f"{shop.sidecar.url}/v1/charges", json=charge, headers={"Idempotency-Key": "A-1"}).status_code
        == 504
    )
    shop.gateway.set_faults()
    shop.start_service()

    (result,) = shop.service.wait_for(shop.kafka.results, "the result")
    (booked,) = shop.gateway.booked("succeeded")
    assert result == {"order_id": "A-1", "amount_cents": 101, "status": "approved", "charge": booked["id"]}


def test_a_duplicate_of_an_answered_charge_is_looked_up_since_it_has_no_doubt(shop):
    shop.start_reconciling_sidecar()
    shop.start_service()
    shop.gateway.set_faults(ignore_keys=True)
    shop.handle(order(3), order(3))
    shop.handle(order(3, amount_cents=1))
    shop.gateway.set_faults(ignore_keys=True, search_lag="1h")
    shop.handle(order(4), order(4))
    shop.stop_service()

    assert shop.gateway.times_charged() == {"A-3": 1, "A-4": 1}
    charges = {entry["order_id"]: entry["id"] for entry in shop.gateway.booked("succeeded")}
    assert Counter(each["charge"] for each in shop.kafka.results()) == {charges["A-3"]: 2, charges["A-4"]: 1}
    assert shop.kafka.reasons("rejected") == [("A-3", "id_used_for_another_amount")]
    assert shop.kafka.reasons("dead-letters") == [("A-4", "not_found_yet")]


def test_an_order_whose_key_could_not_be_checked_is_charged_once_the_fleet_is_back(shop, sandbox):
    port = sandbox.reserve_port()
    shop.start_reconciling_sidecar(tables=f'[fleet]\nurl = "redis://{port.address}"\ntimeout = "5s"')
    shop.start_service()
    shop.handle(order(1))
    assert shop.service.wait_for(lambda: shop.kafka.reasons("reconciliation"), "its copy") == [("A-1", "key_unchecked")]

    Valkey(sandbox, port=port.port)
    shop.sidecar.wait_for_fleet()
    assert shop.service.wait_for(lambda: shop.kafka.reasons("dead-letters"), "the delivery") == [("A-1", "not_made")]
    assert shop.replay()[0] == 0
    assert shop.gateway.times_charged() == {"A-1": 1}
