"""A real JSON Schema validator agrees with `breakerd check`."""

import json
import tomllib

import pytest
from harness.process import attempt
from jsonschema import Draft7Validator
from support import ROOT

UPSTREAM = "[upstreams.gateway]\nurl = 'http://127.0.0.1:8490'\n"

VARIED = f"""
workers = 2
max_buffered = "64 MB"
access_log = "stdout"
state_dir = "off"
keep_keys = "2h"
fleet = {{ url = "redis+sentinel://127.0.0.1/primary", name = "payments", timeout = "50ms", sentinel_password = "x" }}
{UPSTREAM}
connect_timeout = "1.5s"
[defaults]
timeout = "1m30s"
tenant = {{ header = "Stripe-Account" }}
retry.max_attempts = 2
breaker = {{ mode = "shadow", failure_rate = "off", slow_call = "500 ms", cooldown = "2s", max_cooldown = "1m" }}
[routes."cobrança"]
path = "/v1/charges"
methods = "post"
exact = true
reference = {{ json = "/order/id" }}
tenant = "off"
repeats = "relay"
breaker = {{ consecutive_failures = 3, failure_rate = 0.5, slow_call = "off", failure_statuses = ["5xx", 408] }}
retry = {{ resend_writes_with_header = "Idempotency-Key", statuses = 503 }}
[[holds]]
upstream = "gateway"
from = 2027-03-07T02:00:00-03:00
until = "2027-03-07T07:00:00Z"
"""

WITH_VARIABLES = """
workers = "${UNSET:-2}"
[upstreams.gateway]
url = "${UNSET:-http://127.0.0.1:8490}"
[defaults]
timeout = "${UNSET:-5s}"
breaker = { mode = "${UNSET:-shadow}", failure_rate = "${UNSET:-off}", failure_statuses = [408, "${UNSET:-5xx}"] }
"""

MISTAKES = {
    "no upstream": "workers = 1",
    "no url": "[upstreams.gateway]\nconnect_timeout = '1s'",
    "an unknown key": f"wrokers = 1\n{UPSTREAM}",
    "an unknown key in a route": f"{UPSTREAM}[routes.charge]\npath = '/a'\nbreaker.cool_down = '1s'",
    "no workers": f"workers = 0\n{UPSTREAM}",
    "a bare number for a duration": f"{UPSTREAM}[defaults]\ntimeout = 30",
    "a duration with no unit": f"{UPSTREAM}[defaults]\ntimeout = '30'",
    "an unknown mode": f"{UPSTREAM}[defaults.breaker]\nmode = 'shade'",
    "a share above one": f"{UPSTREAM}[defaults.breaker]\nfailure_rate = 80",
    "an unknown word": f"{UPSTREAM}[defaults.breaker]\nconsecutive_failures = 'off'",
    "no such status": f"{UPSTREAM}[defaults.retry]\nstatuses = [999]",
    "a field of two kinds": f"{UPSTREAM}[defaults]\nreference = {{ json = '/id', form = 'id' }}",
    "a field of no kind": f"{UPSTREAM}[defaults]\nreference = 'id'",
    "a hold of nothing": f"{UPSTREAM}[[holds]]\nfrom = 2027-03-07T02:00:00Z\nuntil = 2027-03-08T02:00:00Z",
    "no offset": f"{UPSTREAM}[[holds]]\nroutes = 'gateway'\nfrom = 2027-03-07T02:00:00\nuntil = 2027-03-08T02:00:00Z",
    "a default path": f"{UPSTREAM}[defaults]\npath = '/v1'",
    "reading by default": f"{UPSTREAM}[defaults]\nread_only = true",
    "resending by default": f"{UPSTREAM}[defaults.retry]\nresend_writes_with_header = 'Idempotency-Key'",
}


@pytest.fixture(scope="module")
def complaints():
    schema = json.loads((ROOT / "proxy.schema.json").read_text())
    Draft7Validator.check_schema(schema)

    def complain(toml):
        # Editors give the schema a date-time as text.
        document = json.loads(json.dumps(tomllib.loads(toml), default=str))
        return [error.message for error in Draft7Validator(schema).iter_errors(document)]

    return complain


@pytest.fixture
def check(binary, tmp_path):
    def run(toml):
        (tmp_path / "proxy.toml").write_text(toml)
        return attempt(binary, "check", cwd=tmp_path)

    return run


@pytest.mark.parametrize(
    "toml", [(ROOT / "proxy.toml").read_text(), VARIED, WITH_VARIABLES], ids=["shipped", "varied", "variables"]
)
def test_a_good_file_passes_and_so_does_what_check_prints(toml, complaints, check):
    checked = check(toml)
    assert checked.returncode == 0, checked.stderr
    assert complaints(toml) == []
    assert complaints(checked.stdout) == []


@pytest.mark.parametrize("toml", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_fails_both(toml, complaints, check):
    assert check(toml).returncode == 2
    assert complaints(toml)
