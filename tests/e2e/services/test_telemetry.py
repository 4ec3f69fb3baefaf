"""Traces and metrics, as an OTLP collector receives them and Prometheus scrapes them."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML
from support.helpers import (
    TIMEOUT_SECONDS,
    build_webhook_settings,
    get_receiver_calls,
    http_client,
    make_unique_id,
    script_receiver_responses,
    wait_for_status,
    wait_until_closed,
)

from agent_reach.core.signing import new_secret
from agent_reach.devstack.ports import find_free_port
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[3] / "deploy"
ALERT_RULES = YAML(typ="safe").load(DEPLOY_DIRECTORY / "alerts.yml")["groups"][0]["rules"]
DASHBOARD_PANELS = json.loads((DEPLOY_DIRECTORY / "grafana-dashboard.json").read_text())["panels"]
DASHBOARD_QUERIES = [
    target["expr"].replace("$__rate_interval", "5m") for panel in DASHBOARD_PANELS for target in panel["targets"]
]


@pytest.fixture(scope="module")
def collector():
    with MockReceiver() as server:
        yield server


@pytest.fixture(scope="module")
def agent_receiver():
    with MockReceiver(secrets=[new_secret()]) as server:
        yield server


@pytest.fixture(scope="module")
def stack(receiver, collector, agent_receiver):
    config = {
        "channels": {"hook": build_webhook_settings(script_receiver_responses(receiver))},
        "default_channel": "hook",
        "agents": {"bot": {"callback_url": agent_receiver.url, "secrets": agent_receiver.secrets}},
    }
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_BSP_SCHEDULE_DELAY": "100",
        "OTEL_METRIC_EXPORT_INTERVAL": "500",
        "REACH_METRICS_PORT": str(find_free_port()),
    }
    with Stack(config, env=env) as stack:
        yield stack


def get_exported_spans(collector):
    exports = [ExportTraceServiceRequest.FromString(call.body) for call in collector.calls if call.path == "/v1/traces"]
    scopes = [scope for export in exports for resource in export.resource_spans for scope in resource.scope_spans]
    return [span for scope in scopes for span in scope.spans]


def get_exported_metric_names(collector):
    bodies = [call.body for call in collector.calls if call.path == "/v1/metrics"]
    exports = map(ExportMetricsServiceRequest.FromString, bodies)
    scopes = [scope for export in exports for resource in export.resource_metrics for scope in resource.scope_metrics]
    return {metric.name for scope in scopes for metric in scope.metrics}


def scrape_metrics(stack):
    urls = (stack.url, f"http://127.0.0.1:{stack.env['REACH_METRICS_PORT']}")
    return [http_client.get(f"{url}/metrics").text for url in urls]


def scrape_samples(stack):
    families = [family for text in scrape_metrics(stack) for family in text_string_to_metric_families(text)]
    return [sample for family in families for sample in family.samples]


def test_single_trace_covers_submit_retry_callback_and_event_push(stack, receiver, collector, agent_receiver):
    key = make_unique_id()
    with TracerProvider().get_tracer("an agent").start_as_current_span("agent_step") as root_span:
        sent = stack.client().send({"answers": [500]}, key=key, thread_id="chat", expect={"type": "callback"})
    assert sent.wait(TIMEOUT_SECONDS).status == "waiting"
    http_client.post(get_receiver_calls(receiver, key)[0].json["reach"]["reply_url"], json={"ok": True})
    trace_id, root_span_id = f"{root_span.context.trace_id:032x}", f"{root_span.context.span_id:016x}"

    def get_complete_trace():
        spans = {span.span_id.hex(): span for span in get_exported_spans(collector) if span.trace_id.hex() == trace_id}
        return spans if len(spans) >= 7 else None

    trace = wait_until(get_complete_trace, TIMEOUT_SECONDS)
    span_names = {root_span_id: "agent_step"} | {span_id: span.name for span_id, span in trace.items()}
    assert sorted((span_names[span.parent_span_id.hex()], span.name) for span in trace.values()) == [
        ("agent_step", "submit"),
        ("callback", "push"),
        ("route", "push"),
        ("route", "send"),
        ("route", "send"),
        ("submit", "callback"),
        ("submit", "route"),
    ]
    for call in (*get_receiver_calls(receiver, key), *agent_receiver.calls):
        _, outgoing_trace_id, outgoing_span_id, _ = call.headers["traceparent"].split("-")
        assert outgoing_trace_id == trace_id and span_names[outgoing_span_id] in ("send", "push")


def test_every_metric_used_by_alerts_and_dashboard_is_reported(stack, receiver, collector):
    reach, key = stack.client(), make_unique_id()
    steps = [
        {"payload": {"answers": [500, 429]}, "compensate": {"payload": {}}},
        {"payload": {"answers": [400]}},
    ]
    for _ in range(2):
        reach.saga(steps, key=key)
    assert wait_until_closed(reach, key).status == "compensated"
    http_client.post(get_receiver_calls(receiver, key)[0].json["reach"]["reply_url"], json={})
    queries = [*DASHBOARD_QUERIES, *(rule["expr"] for rule in ALERT_RULES)]
    referenced_names = set(re.findall(r"reach_\w+", " ".join(queries)))
    wait_until(lambda: referenced_names <= {sample.name for sample in scrape_samples(stack)}, TIMEOUT_SECONDS)
    values = {(sample.name, *sample.labels.values()): sample.value for sample in scrape_samples(stack)}
    assert values["reach_submits_total", "deduplicated"] == values["reach_compensations_total", "hook"] == 1
    assert values["reach_throttles_total", "provider", "hook"] == 1

    expected_names = {"reach_submits", "reach_attempts", "reach_ledger_seconds"}
    wait_until(lambda: expected_names <= get_exported_metric_names(collector), TIMEOUT_SECONDS)


def test_histogram_stays_in_scrapes_without_new_measurement(stack):
    def scrape_attempt_count():
        return [sample.value for sample in scrape_samples(stack) if sample.name == "reach_attempt_seconds_count"]

    def send_message():
        assert wait_until_closed(stack.client(), stack.client().send({}).envelope_id).status == "delivered"

    send_message()
    [count] = scrape_attempt_count()
    assert scrape_attempt_count() == [count]
    send_message()
    assert scrape_attempt_count() == scrape_attempt_count() == [count + 1]


def test_personal_data_and_tokens_are_absent_from_logs_spans_and_metrics(stack, collector):
    sensitive_values = ["margaret.h@example.org", "+4915112345678", "xoxb-12345678-abcdefgh"]
    sensitive_text = " ".join(sensitive_values)
    payload = {"text": sensitive_text, "answers": [{"status": 400, "json": {"error": sensitive_text}}]}
    key = f"sensitive key {sensitive_text}"
    stack.client().send(payload, key=key, to=sensitive_values[0], thread_id=sensitive_values[1])
    wait_for_status(stack.client(), key, "dead")

    def is_push_span_exported():
        return any(span.name == "push" and "sensitive" in str(span) for span in get_exported_spans(collector))

    wait_until(is_push_span_exported, TIMEOUT_SECONDS)
    telemetry_output = stack.read_logs() + str(get_exported_spans(collector)) + "".join(scrape_metrics(stack))
    assert "mar***@example.org" in stack.read_logs()
    assert [value for value in sensitive_values if value in telemetry_output] == []


# By alert name: the input series that must fire the alert, and those that must not.
ALERT_CASES = {
    "ReachRequestsNeedAPerson": (
        {'reach_open_requests{status="dead"}': "1x60"},
        {'reach_open_requests{status="waiting"}': "9x60"},
    ),
    "ReachNothingIsSent": (
        {'reach_submits_total{outcome="accepted"}': "0+5x60"},
        {'reach_submits_total{outcome="accepted"}': "0+5x60", "reach_accepted_total": "0+5x60"},
    ),
    "ReachBacklog": (
        {
            'reach_open_requests{status="pending"}': "600x60",
            'reach_open_requests{status="retrying"}': "600x60",
        },
        {
            'reach_open_requests{status="pending",job="a"}': "600x60",
            'reach_open_requests{status="pending",job="b"}': "600x60",
        },
    ),
    "ReachChannelFailing": tuple(
        {
            'reach_attempts_total{channel="a",outcome="retry"}': retry_values,
            'reach_attempts_total{channel="a",outcome="sent"}': "0+5x60",
        }
        for retry_values in ("0+9x60", "0+1x60")
    ),
    "ReachLedgerSlow": tuple(
        {
            f'reach_ledger_seconds_bucket{{le="{upper_bound}"}}': values
            for upper_bound, values in (("0.05", fast_values), ("1", "0+100x60"), ("+Inf", "0+100x60"))
        }
        for fast_values in ("0+90x60", "0+100x60")
    ),
    "ReachRedisDown": tuple({'reach_faults_total{kind="redis_down"}': values} for values in ("0+30x60", "4x60")),
    "ReachPayloadKeyMissing": tuple(
        {'reach_faults_total{kind="payload_key_missing"}': values} for values in ("_x55 3x5", "3x60")
    ),
    "ReachManyCompensations": tuple(
        {"reach_compensations_total": compensation_values, 'reach_accepted_total{form="saga"}': "0+10x60"}
        for compensation_values in ("0+5x60", "0+1x60")
    ),
    "ReachManyDuplicates": tuple(
        {
            'reach_submits_total{outcome="deduplicated"}': duplicate_values,
            'reach_submits_total{outcome="accepted"}': "0+5x60",
        }
        for duplicate_values in ("0+50x60", "0+1x60")
    ),
}


def test_alerts_fire_only_on_matching_series_and_dashboard_queries_parse(tmp_path):
    def build_alert_test(alert, series, should_fire):
        firing_query = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
        expected = [{"labels": "{}", "value": 1}] if should_fire else []
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": firing_query, "eval_time": "60m", "exp_samples": expected}],
        }

    tests = [
        build_alert_test(rule["alert"], series, should_fire)
        for rule in ALERT_RULES
        for series, should_fire in zip(ALERT_CASES[rule["alert"]], (True, False), strict=True)
    ]
    query_tests = [{"expr": query, "eval_time": "1m", "exp_samples": []} for query in DASHBOARD_QUERIES]
    tests.append({"interval": "1m", "input_series": [], "promql_expr_test": query_tests})
    suite_path = tmp_path / "suite.yml"
    suite_path.write_text(json.dumps({"rule_files": [str(DEPLOY_DIRECTORY / "alerts.yml")], "tests": tests}))
    result = subprocess.run(["promtool", "test", "rules", suite_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
