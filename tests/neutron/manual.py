"""The examples in the manual's neutron pages."""

import re

from tests.support import ROOT

CAPTURING = (ROOT / "docs" / "neutron.md").read_text()
TABLES = (ROOT / "docs" / "neutron-tables.md").read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.S)


PER_CHARGE, BY_TEMPERATURE, IMAGE, SUMMED_HISTOGRAMS = blocks(TABLES, "sql")[0].split(";")[:-1]
