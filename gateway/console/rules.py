"""The rule editor. The draft is kept in a hidden form field, so nothing is active until it is saved."""

from dataclasses import dataclass, field
from typing import Any

from fastapi import Response

from ...core.config.models import Config
from ...core.config.rules import Rule, RuleSet
from ...core.errors import Conflict, InvalidRequest
from ...core.validation import parse_json
from ...services.route_explanation import build_route_explanation
from . import rule_form
from .page_context import MAX_FORM_BYTES, Form, PageContext, PageContextDependency, create_page_router

router = create_page_router()


def _parse_integer(text: str | None) -> int:
    if not text or not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InvalidRequest("this form is malformed; load the page again")
    return int(text)


@dataclass
class RulesDraft:
    """Unsaved `rules`, derived from `base_version`, and the state of the form for one rule."""

    base_version: int
    rules: list[dict[str, Any]]
    editing_index: int | None = None  # `len(rules)` for a new rule
    edited_rule: dict[str, Any] = field(default_factory=dict)
    conditions: list[rule_form.ConditionRow] = field(default_factory=list)

    def open_rule(self, index: int) -> None:
        """Open the form for the rule at `index`, or for a new rule if `index` is past the end."""
        self.editing_index = min(index, len(self.rules))
        self.edited_rule = self.rules[index] if index < len(self.rules) else {}
        self.conditions = rule_form.list_rule_conditions(self.edited_rule)

    def move_rule(self, command: str, index: int) -> None:
        """Apply `command`, which is `up`, `down` or `remove`, to the rule at `index`, if there is one."""
        if index < len(self.rules):
            rule = self.rules.pop(index)
            if command != "remove":
                self.rules.insert(max(index - 1, 0) if command == "up" else index + 1, rule)

    def apply_form(self, form: Form, config: Config, keep_open: bool) -> None:
        """Read the edited rule from `form`. Unless `keep_open`, validate it against `config` and put it in `rules`.

        Raises `InvalidRequest`. The form then stays open with the submitted values.
        """
        index = _parse_integer(form.get("editing"))
        self.open_rule(index)
        old_rule, self.conditions = self.edited_rule, rule_form.list_form_conditions(form)
        self.edited_rule = old_rule | rule_form.parse_actions(form)
        if not keep_open:
            match = rule_form.parse_match(self.conditions, old_rule)
            rule = Rule.parse(self.edited_rule | {"match": match}, InvalidRequest)
            if errors := config.get_rule_errors([rule]):
                raise InvalidRequest("\n".join(error.partition(": ")[2] for error in errors))
            self.rules[index : index + 1], self.editing_index = [rule.to_config_dict()], None


def _parse_draft(form: Form) -> RulesDraft:
    data = parse_json(form.get("draft", "").encode(), "the draft", MAX_FORM_BYTES)
    rules = RuleSet.parse({"rules": data}, InvalidRequest).rules
    return RulesDraft(_parse_integer(form.get("version")), [rule.to_config_dict() for rule in rules])


async def _explain_routes(context: PageContext, draft: RulesDraft) -> list[dict[str, Any]]:
    """Return the routing of the dry run's message with `draft`, and with the active rules."""
    fields = rule_form.get_stripped_fields(context.form, *rule_form.FIELD_LABELS, prefix="try_")
    text = context.form.get("try_payload", "").strip()
    fields["payload"] = parse_json(text.encode(), "the message", MAX_FORM_BYTES) if text[:1] == "{" else {"text": text}
    planning, health = context.container.planning, context.container.health
    return [await build_route_explanation(planning, health, fields, rules) for rules in (draft.rules, None)]


async def _render_editor(
    context: PageContext, draft: RulesDraft | None = None, status_code: int = 200, **variables: Any
) -> Response:
    active, versions = await context.container.admin.get_rules(), await context.container.admin.list_rule_versions()
    draft = draft or RulesDraft(active["version"], active["rules"])
    variables = {"error": None, "dry_run": None, "rule_form": rule_form} | variables
    return context.render_page("rules", status_code, draft=draft, active=active, versions=versions, **variables)


@router.get("/rules")
async def show_rules(context: PageContextDependency) -> Response:
    """Render the editor, with the active rules as the draft."""
    return await _render_editor(context)


@router.post("/rules")
async def edit_rules(context: PageContextDependency) -> Response:
    """Apply the command in the form's field `step` to the draft, and render the editor with the result or the error."""
    form, container, draft, dry_run = context.form, context.container, _parse_draft(context.form), None
    command, _, index = form.get("step", "").partition(" ")
    try:
        if "editing" in form and command != "cancel":
            draft.apply_form(form, container.config, keep_open=command == "more")
        if command == "edit":
            draft.open_rule(_parse_integer(index))
        elif command in ("up", "down", "remove"):
            draft.move_rule(command, _parse_integer(index))
        elif command == "try":
            dry_run = await _explain_routes(context, draft)
        elif command == "save":
            await container.admin.save_rules(context.person, draft.rules, draft.base_version, form.get("comment", ""))
            return context.redirect_to("rules")
    except (InvalidRequest, Conflict) as error:
        return await _render_editor(context, draft, error.http_status, error=error)
    return await _render_editor(context, draft, dry_run=dry_run)


@router.post("/rules/roll-back")
async def roll_back_rules(context: PageContextDependency) -> Response:
    """Activate the version in the form's field `to`, and redirect to the editor."""
    target_version, active_version = (_parse_integer(context.form.get(name)) for name in ("to", "version"))
    await context.container.admin.roll_back_rules(context.person, target_version, active_version)
    return context.redirect_to("rules")
