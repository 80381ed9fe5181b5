// One reply in the chat: its text, tool cards and approvals.
import { address, badge, block, duration, fill, fold, h } from "./dom.js";

// The reply goes on to list the pending steps in Markdown. Here they are cards instead.
const ASKING = /(?<=I need your approval before I go on\.)\n\n`.*/s;
const DOING = {
  broker: "Reading the conversation", router: "Deciding", selector: "Planning", runner: "Running tools",
  summarizer: "Reading the results", composer: "Writing",
};

export class Reply {
  cards = h("div.cards");
  text = h("p.text");
  asks = h("div.cards");
  foot = h("div.foot");
  element = h("article.reply", { "aria-label": "Reply", tabindex: -1 }, this.cards, this.text, this.asks, this.foot);
  steps = new Map();

  /** `resume(reply, ids)` is called once each pending step is approved or declined. */
  constructor(resume) {
    this.resume = resume;
  }

  begin() {
    [this.text, this.asks].forEach((part) => fill(part));
    fill(this.foot, h("span.working", "Sending"));
  }

  hear(event) {
    this.id = event.correlation_id;
    if (event.type === "phase_started") fill(this.foot, h("span.working", DOING[event.phase] ?? event.phase));
    if (event.type === "text") this.text.append(event.delta);
    if (event.type === "tool_started") this.card(event, "running");
    if (event.type === "tool_finished") this.card(event.step);
    if (event.type === "tool_progress") {
      const share = event.total && ` ${event.progress ?? 0} of ${event.total}`;
      fill(this.steps.get(event.step_id).querySelector(".figure"), event.message, share);
    }
    if (event.type === "done") this.end(event.result);
  }

  card(step, outcome = step.error_code ?? "ok") {
    const figure = h("span.figure.muted", step.attempts && duration(step.elapsed_ms));
    const card = fold("details.card", [h("code", step.tool_id), badge(outcome), figure], () => [
      block("Arguments", step.args), step.success && block("Result", step.result), step.error && block("Error", step.error),
    ]);
    const old = this.steps.get(step.step_id);
    if (old?.dataset.outcome === outcome) return;  // the reader may have opened it
    card.dataset.outcome = outcome;
    card.open = Boolean(old?.open);
    this.steps.set(step.step_id, card);
    if (old) old.replaceWith(card);
    else this.cards.append(card);
  }

  end(turn) {
    Object.assign(this, { id: turn.correlation_id, turn });
    const ended = turn.tool_results.filter((step) => step.error_code !== "awaiting_approval");
    ended.forEach((step) => this.card(step));
    fill(this.cards, ended.map((step) => this.steps.get(step.step_id)));  // now in the plan's order
    fill(this.text, turn.pending.length ? turn.reply.replace(ASKING, "") : turn.reply);
    const answers = new Map();
    fill(this.asks,
      turn.pending.map((step) => this.ask(step, answers)),
      turn.inputs_needed.map((need) => h("p.muted", "Waiting for ", h("code", need.arg), " of ", h("code", need.tool_id))),
      turn.citations.map((source) => h("p.muted", "Source: ", [source.title, source.url].filter(Boolean).join(", "))));
    fill(this.foot, badge(turn.status), turn.error && h("code", turn.error.code), this.link());
  }

  ask(step, answers) {
    const choice = (name, label, approved) => h(name, {
      "aria-pressed": false,
      onclick: ({ target }) => {
        answers.set(step.id, approved);
        for (const button of target.parentElement.children) button.ariaPressed = button === target;
        const next = this.turn.pending.findIndex((each) => !answers.has(each.id));
        if (next >= 0) this.asks.children[next].focus();
        else this.resume(this, [...answers.keys()].filter((id) => answers.get(id)));
      },
    }, label);
    return h("div.ask", { role: "group", "aria-label": `Approval of ${step.tool_id} (${step.id})`, tabindex: -1 },
      h("code", step.tool_id), h("p", step.reason), block("Arguments", step.args),
      step.secret_args.length && h("p", `A secret is hidden in: ${step.secret_args.join(", ")}.`),
      this.turn.pending.length > 1 && h("p.muted", "Nothing runs until you have answered each step."),
      h("div.choices", choice("button.primary", "Approve", true), choice("button", "Decline", false)));
  }

  /** The request failed. A question that was being answered is asked again. */
  fail(error) {
    if (this.turn) this.end(this.turn);
    else fill(this.foot, this.id && this.link());
    this.asks.append(h("p.problem", { role: "alert" }, error.message));
  }

  link = () => h("a", { href: address({ turn: this.id }) }, "Inspect turn");
}
