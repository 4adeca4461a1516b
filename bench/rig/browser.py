"""This module drives headless Chromium with playwright. Both are optional, so it imports playwright only when used."""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import TYPE_CHECKING

from harness import TIMEOUT
from harness.process import installed, program

if TYPE_CHECKING:
    from playwright.sync_api import Page


def has_browser() -> bool:
    return bool(installed("chromium") and importlib.util.find_spec("playwright"))


@contextlib.contextmanager
def browser_tab() -> Iterator["Page"]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program("chromium")) as browser:
        yield browser.new_page()


def wait_until(tab: "Page", expression: str) -> None:
    """Waits until a JavaScript expression is true. It looks at each frame, whereas a locator looks ever more seldom."""
    tab.evaluate(f"""async () => {{
        const deadline = performance.now() + {TIMEOUT * 1000};
        do {{
            if (performance.now() > deadline) throw new Error("gave up waiting for the page");
            await new Promise(requestAnimationFrame);
        }} while (!({expression}));
    }}""")
