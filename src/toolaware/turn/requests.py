"""From a template to a request: its instructions and then the transcript, or the whole of it as it lays that out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from toolaware._support import threads
from toolaware._support.json_values import is_small
from toolaware.config import Config
from toolaware.dto import Item
from toolaware.llm.port import FIND_TOOLS, LLM, READ_RESULT, REPLAN, LLMRequest
from toolaware.llm.text_view import TextView
from toolaware.models import reads_attachments
from toolaware.prompts import Template
from toolaware.tools.tool import Tool
from toolaware.turn import template_values
from toolaware.turn.attachments import attach, labelled
from toolaware.turn.budget import shortened
from toolaware.turn.effects import Effects
from toolaware.turn.journal import Journal
from toolaware.turn.lookups import SPECS
from toolaware.turn.privacy import Privacy
from toolaware.turn.recorder import Recorder
from toolaware.turn.toolbox import Toolbox
from toolaware.turn.transcript import time_note
from toolaware.turn.window import Shown, Window


@dataclass(frozen=True)
class Offer:
    """The tools for a planner, and which of the library's own it gets where they can help."""

    tools: Sequence[Tool]
    own: Sequence[str]


@dataclass(frozen=True)
class Requests:
    config: Config
    journal: Journal
    recorder: Recorder
    privacy: Privacy
    effects: Effects
    toolbox: Toolbox
    window: Window

    async def build(
        self,
        prompt: str,
        values: Mapping[str, Any],
        pinned: str | LLM | None,
        offer: Offer | None = None,
        **options: Any,
    ) -> tuple[LLMRequest, LLM]:
        """The request, and the model that is to answer it."""
        purpose = self.config.prompts.get(prompt).purpose
        phase = purpose.phase or self.recorder.phase or "composer"
        llm = self.effects.model(purpose.model_of or phase, pinned)
        template = self.config.prompts.get(prompt, self.config.prompt_set(llm).templates)
        values = {**self._common(llm, is_inline=not template.name), **values}
        shown = await self._shown(template, values, offer)
        if template.is_whole:
            system, items = template.lay_out(await self._filled(template, values, shown))
            items += _unshown(template, shown.own) if offer else ()
        else:
            system, items = template.render(values).strip(), template_values.transcript(values, shown)
        system = self._instructions(template, system, values)
        said = "" if phase in ("broker", "cross_check") else self.journal.inputs.message
        view = TextView.of(attach(items, self.journal, phase, reads_attachments(llm)))
        options |= await self._offered(offer, shown) if offer else {}
        return LLMRequest(phase, system, **view.fields, user_message=said, **options), llm

    def user_message(self) -> str:
        inputs, context = self.journal.inputs, self.journal.context
        text = shortened((context and context.user_message) or inputs.message, self.toolbox.message_chars)
        return labelled(text, inputs.attachments)

    def _common(self, llm: LLM, is_inline: bool) -> dict[str, Any]:
        inputs, context, agent = self.journal.inputs, self.journal.context, self.journal.inputs.agent
        return {
            "user_message": inputs.message if is_inline else self.user_message(),
            "today": inputs.today,
            "agent_instructions": inputs.instructions,
            "agent_prefs": context.agent_prefs if context else dict(agent.prefs) if agent else {},
            "by_schema": getattr(llm, "tool_calling", None) == "schema",
            "first_step": f"s{len(self.journal.steps) + 1}",
            "steps_left": self.steps_left,
            "rounds_left": self.rounds_left,
        }

    @property
    def steps_left(self) -> int:
        return max(self.config.step_limiter.max_steps - len(self.journal.steps), 0)

    @property
    def rounds_left(self) -> int:
        return self.config.max_rounds - len(self.journal.plans)

    async def _shown(self, template: Template, values: Mapping[str, Any], offer: Offer | None) -> Shown:
        said = [Item(kind="user", text=values["user_message"]), time_note(self.journal.inputs)]
        if not (template.purpose.sees_conversation or offer):
            return Shown("", [], said, [])
        room = await self.toolbox.room(offer.tools if offer else ()) + self.toolbox.message_size
        return await self.window.shown(said, room - len(template_values.closing_note(values)))

    async def _filled(self, template: Template, values: dict[str, Any], shown: Shown) -> dict[str, Any]:
        """`values` with what else a template that lays out its request may use."""
        inputs, decision = self.journal.inputs, self.journal.decision
        known: dict[str, Any] = {}
        if template.purpose.sees_conversation:
            known = template_values.of(shown, template.purpose.has_history_in_summary)
            known["goal"] = decision.high_level_goal if decision else ""
            room = await self.toolbox.room()
            known["waiting"] = (
                [] if self.journal.plans else template_values.waiting(inputs.open_steps, room // 8)
            )
            if "previous" in template.variables:
                previous = list(map(self.privacy.for_phases, inputs.recalled.results))
                known["previous"] = await template_values.fitted(previous, room // 4)
        values = known | values
        asked = [each["content"] for each in values.get("history", ()) if each["role"] == "user"][-5:]
        wanted = template.variables - values.keys() if template.name else set()
        for name in wanted & self.config.date_values.keys():
            work = partial(self.config.date_values[name], inputs.message, inputs.now.date(), asked)
            values[name] = await threads.work_if(not is_small([inputs.message, asked]), work)
        return values

    def _instructions(self, template: Template, system: str, values: Mapping[str, Any]) -> str:
        """The loop's also holds what the host tells the phases that it stands for. The agent's come last."""
        joined = self.config.prompts.joining(template.name)
        parts = [system, *(each.render(values).strip() for each in joined)]
        if template.is_whole or not template.purpose.follows_agent:
            return "\n\n".join(filter(None, parts))
        used = {name for each in (template, *joined) for name in each.variables}
        if "agent_instructions" not in used:
            parts.append(values["agent_instructions"])
        if "agent_prefs" not in used:
            parts.append("\n".join(f"Preference {name}: {v}" for name, v in values["agent_prefs"].items()))
        return "\n\n".join(filter(None, parts))

    async def _offered(self, offer: Offer, shown: Shown) -> dict[str, Any]:
        """A request's fields for a planner."""
        offered = await self.toolbox.offer(offer.tools)
        helps = {
            FIND_TOOLS: len(offered) < len(await self.toolbox.open()),
            READ_RESULT: shown.has_cuts or any(tool.untrusted for tool in offer.tools),
            REPLAN: self.rounds_left > 1,
        }
        return {
            "tools": (*offered, *[SPECS[name] for name in offer.own if helps.get(name, True)]),
            "called": tuple([step.plan.tool_id for step in self.journal.steps if step.succeeded]),
            "rounds": tuple(shown.own),
        }


def _unshown(template: Template, own: list[Item]) -> list[Item]:
    """What a planner must see of this turn and its template leaves out: else it would make the same calls again."""
    if "results" not in template.variables:
        return [item for item in own if item.status != "goal"]
    used = [at for at, item in enumerate(own, 1) if item.status != "rejected"]
    return own[max(used, default=0) :]
