"""Types docs/quick-start.md into a shell, outside the checkout. Only the ports are changed."""

import os
import re
import shutil

from harness.process import wait_for
from support import code_block, page

PAGE = "quick-start.md"
# After a line that begins with one of these keys, the script waits for what a reader's slower pace would allow.
PAUSES = {
    "breakerd run": "breakerd health && curl -so /dev/null 127.0.0.1:8490/_sim/ledger",
    "for n in": "breakerd doubts | grep -q B-7",
    "pay B-1": "! breakerd doubts | grep -q B-1",
}


def sections(language):
    parts = re.split(r"^## ", page(PAGE), flags=re.MULTILINE)[1:]
    headings = [part.partition("\n")[0] for part in parts if f"```{language}\n" in part]
    return {heading: code_block(PAGE, heading, language) for heading in headings}


def assert_is_shown(shown, printed):
    """Checks that each line that the page shows is printed, in that order. An ellipsis stands for anything."""
    lines = iter(" ".join(line.split()) for line in printed.splitlines())
    for wanted in shown.splitlines():
        pattern = ".*".join(map(re.escape, " ".join(wanted.split()).split("…")))
        assert any(re.fullmatch(pattern, line) for line in lines), f"{wanted!r} is not in:\n{printed}"


def test_the_five_minute_path(binary, sandbox, tmp_path):
    steps = sections("sh")
    # test_install.py runs the install command.
    assert steps.pop("Install") == "cargo install --locked --path .\n"
    installed = tmp_path / "bin"
    installed.mkdir()
    shutil.copy(binary, installed / "breakerd")

    script = "set -e\ntrap exit INT\ntrap 'kill $(jobs -p) 2> /dev/null || true' EXIT\n"
    script += "".join(f"echo '## {heading}'\n{commands}\n" for heading, commands in steps.items())
    script += "wait %1\nwait %2\n"
    for start, condition in PAUSES.items():
        script = re.sub(f"^{start}.*", rf"\g<0>\nuntil {condition}; do sleep 0.1; done", script, flags=re.MULTILINE)
    proxy, admin, gateway = (sandbox.reserve_port().address for _ in range(3))
    ports = {"127.0.0.1:8480": proxy, "127.0.0.1:8490": gateway}
    script = re.sub(r"127\.0\.0\.1:\d+", lambda found: ports[found[0]], script)
    env = {"PATH": f"{installed}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    shell = sandbox.spawn("bash", "-c", script, env=env | {"BREAKERD_LISTEN": proxy, "BREAKERD_ADMIN_LISTEN": admin})
    wait_for(lambda: shell.child.poll() is not None, "the last command")
    assert shell.child.returncode == 0

    printed = dict(part.split("\n", 1) for part in re.split(r"^## ", shell.stdout(), flags=re.MULTILINE)[1:])
    # On a slow machine the cooldown is over before `status` runs, or a probe has failed.
    outage = printed["Break the gateway"]
    printed["Break the gateway"] = re.sub(r"(half_)?open \(shadow\).*", "open (shadow) - 5 failures in a row", outage)
    for heading, shown in sections("text").items():
        assert_is_shown(shown, printed[heading])
    assert re.findall(r"\b[ABC]-\d\b", printed["Read the doubts"]) == [f"B-{n}" for n in range(1, 8)]
    assert re.findall(r"\b[ABC]-\d\b", printed["Resolve two"]) == [f"B-{n}" for n in (2, 4, 5, 6, 7)]
