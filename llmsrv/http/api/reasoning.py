"""A chat's reasoning budget: the fields that ask for one, and the rules that the engine gets."""

import threading
from typing import Annotated, Any

from msgspec import Meta, Struct

from llmsrv.chat.conversation import Prepared, effort_variables
from llmsrv.chat.variables import EFFORT_NAMES
from llmsrv.engine.reasoning import ReasoningRules
from llmsrv.http.api.fields import Budget, GenerationFields
from llmsrv.runtime.loaded_model import LoadedModel

# For templates that do not read an effort. Any greater effort leaves the model to reason as it does unasked.
_EFFORT_BUDGETS = {"minimal": 512, "low": 2048}


class ReasoningOptions(Struct):
    effort: str | None = None
    max_tokens: Budget | None = None
    enabled: bool | None = None


class ReasoningFields(GenerationFields, kw_only=True):
    reasoning: ReasoningOptions | None = None
    thinking_budget_tokens: Budget = -1
    thinking_token_budget: Budget = -1
    reasoning_budget_message: Annotated[str, Meta(max_length=4096)] | None = None
    reasoning_control: bool = False

    @property
    def asked_budget(self) -> int | None:
        nested = self.reasoning.max_tokens if self.reasoning else None
        given = (self.reasoning_budget_tokens, self.thinking_budget_tokens, self.thinking_token_budget, nested)
        return next((budget for budget in given if budget is not None and budget >= 0), None)

    @property
    def reasoning_variables(self) -> dict[str, Any]:
        """Gives the template's variables that `reasoning` asks for."""
        options = self.reasoning or ReasoningOptions()
        switch = {} if options.enabled is None else {"enable_thinking": options.enabled}
        return switch | effort_variables(options.effort)


def budget_of(fields: ReasoningFields, variables: dict[str, Any], model: LoadedModel) -> int | None:
    """Gives the most tokens of reasoning. `variables` are those that the request gives the template."""
    if fields.asked_budget is not None:
        return fields.asked_budget
    usual = model.reasoning_defaults
    budgets = []
    if usual.budget is not None and not (usual.budget == 0 and variables.get("enable_thinking") is True):
        budgets.append(usual.budget)
    effort = str(variables.get("reasoning_effort", usual.effort))
    if effort in _EFFORT_BUDGETS and not any(name in model.card.chat_template for name in EFFORT_NAMES):
        budgets.append(_EFFORT_BUDGETS[effort])
    return min(budgets, default=None)


def reasoning_rules(
    fields: ReasoningFields, budget: int | None, prepared: Prepared, model: LoadedModel
) -> ReasoningRules:
    message = fields.reasoning_budget_message
    if message is None:
        message = model.reasoning_defaults.message
    encode = model.tokenizer.encode
    return ReasoningRules(
        prepared.parser,
        budget,
        message=tuple(encode(message, add_special=False, parse_special=False)) if message else (),
        closer=tuple(encode(prepared.reasoning_end, add_special=False, parse_special=True)),
        end_now=threading.Event() if fields.reasoning_control else None,
    )
