"""Rule matching, on generated conditions and values."""

from contextlib import suppress
from fractions import Fraction
from unicodedata import normalize

from hypothesis import example, given, settings
from hypothesis import strategies as st

from agent_reach.core.config.rule_matching import matches_conditions, validate_condition

deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=150)
PATH = "payload.x"
EDGE_CASE_STRINGS = [
    "",
    "NaN",
    "sNaN",
    "-inf",
    "1e999999999999999999999",
    "1e-999999",
    "１２",
    "1_0",
    "ß",
    "İ",
    "\0",
    "{{ steps }}",
]
numbers = st.integers(-3, 3) | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
scalars = numbers | st.booleans() | st.sampled_from(EDGE_CASE_STRINGS) | st.text("aB1. ", max_size=3)
scalars_or_lists = scalars | st.lists(scalars, min_size=1, max_size=3)
any_json = st.recursive(
    scalars | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("x0"), inner),
    max_leaves=4,
)
comparisons = st.dictionaries(st.sampled_from(["gt", "gte", "lt", "lte"]), numbers, min_size=1)
conditions = (
    scalars_or_lists | comparisons | st.dictionaries(st.sampled_from(["not", "contains"]), scalars_or_lists, min_size=1)
)


def matches_value(condition, value, match_if_undecidable=False):
    validate_condition(PATH, condition)
    return matches_conditions({PATH: condition}, {"payload": {"x": value}}, match_if_undecidable)


@deterministic
@given(
    st.sampled_from([PATH, "payload.x.0", "payload.x.²", "payload.", "steps.0.payload", "to", "priority"]),
    any_json | st.dictionaries(st.sampled_from(["gt", "not", "contains", "exists", "is"]), any_json),
    any_json,
    st.booleans(),
)
def test_valid_condition_evaluates_for_any_request(path, condition, value, match_if_undecidable):
    is_valid = False
    with suppress(ValueError):
        is_valid = validate_condition(path, condition) is None
    fields = {"payload": {"x": value}, "steps": [{"payload": value}], "to": value, "priority": "P2"}
    assert not is_valid or matches_conditions({path: condition}, fields, match_if_undecidable) in (True, False)


@deterministic
@given(numbers, numbers)
def test_quoted_and_unquoted_numbers_compare_exactly(value, bound):
    difference = Fraction(str(value)) - Fraction(str(bound))
    expected = {"gt": difference > 0, "gte": difference >= 0, "lt": difference < 0, "lte": difference <= 0}
    for spelling in (value, str(value), f" {value} "):
        assert {operator: matches_value({operator: bound}, spelling) for operator in expected} == expected
        assert matches_value(bound, spelling) == (difference == 0)


@deterministic
@given(st.lists(scalars, min_size=1, max_size=3), scalars | st.none())
def test_list_matches_any_value_and_not_matches_none(operands, value):
    assert matches_value(operands, value) == any(matches_value(operand, value) for operand in operands)
    assert matches_value({"not": operands}, value) != matches_value(operands, value)


@deterministic
@given(conditions, st.lists(scalars, min_size=1, max_size=3))
@example({"gt": 10, "lt": 20}, [5, 25])
def test_one_matching_list_element_suffices(condition, values):
    assert matches_value(condition, values) == any(matches_value(condition, value) for value in values)


@deterministic
@given(conditions, any_json, conditions, any_json)
def test_all_conditions_must_match(x_condition, x_value, y_condition, y_value):
    conditions_by_path = {PATH: x_condition, "payload.y": y_condition}
    is_match = matches_conditions(conditions_by_path, {"payload": {"x": x_value, "y": y_value}})
    assert is_match == (matches_value(x_condition, x_value) and matches_value(y_condition, y_value))


@deterministic
@given(st.text("aZé长 ", min_size=1), st.text("b.长", max_size=3), st.sampled_from(["NFC", "NFD"]))
def test_matching_ignores_case_and_unicode_form(text, padding, form):
    variant = normalize(form, text.upper()).replace(" ", "\xa0").replace("Z", "Ｚ")
    assert matches_value(text, variant) and matches_value({"contains": text}, padding + variant + padding)


@deterministic
@given(conditions, any_json)
def test_match_if_undecidable_only_adds_matches(condition, value):
    assert matches_value(condition, value, match_if_undecidable=True) >= matches_value(condition, value)


@deterministic
@given(comparisons, st.sampled_from(["10,000", "ten", "NaN", "", True, {"value": 1}]))
def test_non_number_passes_comparison_only_with_match_if_undecidable(condition, value):
    assert (matches_value(condition, value), matches_value(condition, value, match_if_undecidable=True)) == (
        False,
        True,
    )
