"""`DeliveryRetryPolicy`, which is pure and needs no workflow."""

import pytest

from agent_reach.core.delivery import Kind, Outcome
from agent_reach.core.plan import DeliveryTarget
from agent_reach.workflows.request.retry_policy import DeliveryRetryPolicy

TARGET = DeliveryTarget("hook", retry_delays_seconds=[1, 5, 30], dedup_window_seconds=60)


@pytest.mark.parametrize("kind", [Kind.RETRY, Kind.UNKNOWN])
def test_backoff_follows_retry_schedule_until_exhausted(kind):
    policy = DeliveryRetryPolicy()
    assert [policy.take_backoff(TARGET, Outcome(kind)) for _ in range(4)] == [(1, 0), (5, 0), (30, 0), None]


def test_refusal_is_not_retried():
    assert DeliveryRetryPolicy().take_backoff(TARGET, Outcome(Kind.REFUSED, retry_after=5)) is None


def test_throttling_backs_off_exponentially_for_300_attempts_without_consuming_retries():
    policy = DeliveryRetryPolicy()
    backoffs = [policy.take_backoff(TARGET, Outcome(Kind.THROTTLED)) for _ in range(301)]
    assert [backoff.seconds for backoff in backoffs[:3]] == pytest.approx([0.65, 0.845, 1.0985])
    assert backoffs[299:] == [(600, 0), None]
    assert policy.take_backoff(TARGET, Outcome(Kind.RETRY)) == (1, 0)


@pytest.mark.parametrize("kind", [Kind.RETRY, Kind.THROTTLED])
@pytest.mark.parametrize(("retry_after", "expected_seconds"), [(None, 0), (120, 120), (86_401, 86_400)])
def test_retry_after_sets_minimum_delay_up_to_one_day(kind, retry_after, expected_seconds):
    backoff = DeliveryRetryPolicy().take_backoff(TARGET, Outcome(kind, retry_after=retry_after))
    assert backoff.minimum_seconds == expected_seconds


def test_attempts_have_no_deadline_without_unknown_outcome():
    policy = DeliveryRetryPolicy()
    assert policy.get_repeat_deadline(TARGET) is None
    assert policy.may_attempt_at(DeliveryTarget("mail"), 1000)


def test_unknown_outcome_is_repeated_only_within_dedup_window():
    policy = DeliveryRetryPolicy(outcome_unknown_since=1000)
    assert policy.get_repeat_deadline(TARGET) == 1060
    assert policy.may_attempt_at(TARGET, 1059.9)
    assert not policy.may_attempt_at(TARGET, 1060)
    assert not policy.may_attempt_at(DeliveryTarget("mail"), 1000)


def test_authorized_repeat_ignores_dedup_window():
    policy = DeliveryRetryPolicy(outcome_unknown_since=1000, is_repeat_authorized=True)
    assert policy.get_repeat_deadline(TARGET) is None
    assert policy.may_attempt_at(TARGET, 5000)


def test_extra_repeat_is_granted_once_and_only_if_enabled():
    policy = DeliveryRetryPolicy(has_extra_repeat=True, outcome_unknown_since=1000)
    assert not policy.may_attempt_at(TARGET, 5000)
    assert policy.take_extra_repeat() and policy.may_attempt_at(TARGET, 5000)
    assert not policy.take_extra_repeat() and not policy.may_attempt_at(TARGET, 5000)
    assert not DeliveryRetryPolicy(outcome_unknown_since=1000).take_extra_repeat()


@pytest.mark.parametrize(
    ("delays_seconds", "retry_count", "expected_seconds"),
    [
        ([1, 5, 30, 600], 0, [1, 5, 30]),
        ([1, 5, 30, 600], 2, [30]),
        ([1, 5, 30, 600], 3, []),
        ([9, 20, 600], 0, []),
        ([60, 120, 1], 0, [60, 120]),
        ([60, 121], 0, [60]),
    ],
)
def test_outage_skips_upcoming_delays_that_total_30_to_180_seconds(delays_seconds, retry_count, expected_seconds):
    target = DeliveryTarget("hook", retry_delays_seconds=delays_seconds)
    assert DeliveryRetryPolicy(retry_count=retry_count).list_skippable_delays(target) == expected_seconds
