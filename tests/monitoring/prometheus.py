"""Reads metrics as Prometheus does, and runs the real one."""

import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

DEPLOY = Path(__file__).parents[2] / "deploy"


def program(name):
    if path := shutil.which(name):
        return path
    reason = f"{name} is not installed: it comes with Debian's and conda-forge's prometheus package"
    return pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)


def promtool(*arguments, text=""):
    command = [program("promtool"), *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


def get(url, **params):
    # Without `verify`, each request would load every root certificate.
    return httpx.get(url, params=params, timeout=30, trust_env=False, verify=False)


class Scrape:
    def __init__(self, url):
        self.text = get(f"{url}/metrics").raise_for_status().text
        self._families = list(text_string_to_metric_families(self.text))
        self.names = {family.name for family in self._families}

    def values(self, name, **labels):
        return [
            sample.value
            for family in self._families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def total(self, name, **labels):
        values = self.values(name, **labels)
        assert values, f"there is no {name} with {labels}"
        return sum(values)
