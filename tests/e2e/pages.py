"""The pages under docs/, as input to tests."""

import re

from support import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def code_block(name, heading, language):
    """The only block in that language between that heading and the next."""
    (section,) = (part for part in re.split("\n##+ ", page(name)) if part.startswith(f"{heading}\n"))
    (block,) = re.findall(rf"^```{language}\n(.*?)^```$", section, re.MULTILINE | re.DOTALL)
    return block
