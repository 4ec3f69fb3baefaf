from chaos.runner import run_chaos


def test_delivery_guarantees_hold_under_every_fault_type():
    report = run_chaos(seed=7, message_count=400)
    assert report.violations == []
    assert len(set(report.injected_faults)) == 10 and report.status_counts.total() >= 400


def test_invariant_checks_detect_missing_ledger_and_disabled_ordering():
    report = run_chaos(seed=7, message_count=1, has_faults=False, has_ledger=False, is_ordered=False)
    assert {violation.partition(":")[0] for violation in report.violations} == {"duplicate email", "out of order"}
