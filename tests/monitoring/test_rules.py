"""What deploy/ gives Prometheus is valid."""

import re

from tests.monitoring.prometheus import DEPLOY, promtool


def test_the_config_and_its_rules_are_valid():
    promtool("check", "config", DEPLOY / "prometheus.yml")


def test_every_alert_fires_when_it_should_and_only_then():
    cases = DEPLOY / "prometheus-alerts.test.yml"
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "prometheus-alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r"alertname: (\w+)", cases.read_text()))
    promtool("test", "rules", cases)
