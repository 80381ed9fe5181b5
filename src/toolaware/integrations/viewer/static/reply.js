// One reply in the chat: its tool cards, its text, what it waits for, and how it ended.
import { approvals, holdBack, waitingForRole } from "./approval.js";
import { address, badge, block, duration, fill, fold, h } from "./dom.js";
import { attached } from "./files.js";
import { markdown } from "./markdown.js";
import { requests } from "./request.js";

const DOING = {
  broker: "Reading the conversation", router: "Deciding", selector: "Planning", runner: "Running tools",
  summarizer: "Reading the results", composer: "Writing",
};
const NOT_WAITING = {
  answered: "Answered below.",
  held: "A later message is being handled.",
  expired: "This request has expired, and nothing was run. Ask again.",
  unreadable: "No key of this server opens this request. Start the server with the key that it had, or ask again.",
  gone: "This request no longer waits.",
};

export class Reply {
  cards = h("div.cards");
  text = h("div.text");
  extras = h("div.cards");
  asks = h("div.cards");
  foot = h("div.foot");
  element = h("article.reply", { "aria-label": "Reply", tabindex: -1 }, this.cards, this.text, this.extras, this.asks, this.foot);
  #steps = new Map();
  #drawn = new Map();
  #isRaw = false;
  #shown;
  #wasAnswered = false;
  /** What the user has chosen on its approval cards, if it has any. */
  begun = null;

  constructor(answer) {
    this.answer = answer;
  }

  /** `earlier` are the turn's steps before its pause, and `wait` is what the server says of this reply's pause. */
  show(message, earlier, wait) {
    if (message === this.#shown?.[0] && !wait) return;
    this.#shown = [message, earlier, wait];
    this.#redraw(...this.#shown);
  }

  #redraw(message, earlier, wait) {
    const { markdown: source, content = source, links, isRunning, status } = message;
    const steps = new Map([...(isRunning ? earlier : []), ...(message.tool_results ?? [])].map((step) => [step.step_id, step]));
    const cards = [...steps.values()].filter((step) => step.error_code !== "awaiting_approval").map((step) => this.#card(step));
    if (cards.length !== this.cards.children.length || cards.some((card, at) => card !== this.cards.children[at])) fill(this.cards, cards);
    // With no `markdown`, no guard has judged the text.
    this.#draw(this.text, [content, source, links, this.#isRaw], () =>
      (this.#isRaw || source === undefined ? content && h("p.raw", content) : markdown(source, links)));
    this.#draw(this.extras, [message.id, status, message.failure], () => extras(message));
    if (!wait) this.begun = null;
    this.#draw(this.asks, wait, () => wait && this.#asks(message, wait));
    this.#draw(this.foot, [status, isRunning, message.phase, wait?.state, Boolean(source)], () => this.#foot(message, wait));
  }

  /** Fill `place` only if `facts` have changed, so that the focus and a selection outlast a poll. */
  #draw(place, facts, render) {
    const key = JSON.stringify(facts);
    if (this.#drawn.get(place) !== key) fill(place, render());
    this.#drawn.set(place, key);
  }

  #card(step) {
    const outcome = step.isRunning ? "running" : (step.error_code ?? "ok");
    let card = this.#steps.get(step.step_id);
    if (card?.dataset.outcome !== outcome) {
      const open = Boolean(card?.open);
      card = fold("details.card", [h("code", step.tool_id), badge(outcome), h("span.figure.muted")], () => [
        block("Arguments", step.args), step.success && block("Result", step.result), step.error && block("Error", step.error),
      ]);
      Object.assign(card, { open }).dataset.outcome = outcome;
      this.#steps.set(step.step_id, card);
    }
    card.querySelector(".figure").textContent = step.note ?? (step.attempts ? duration(step.elapsed_ms) : "");
    return card;
  }

  #asks(message, wait) {
    const isOpen = wait.state === "waiting", pending = isOpen ? wait.pending : message.pending;
    const answer = (fields) => {
      this.#wasAnswered = true;
      return this.answer({ correlation_id: message.correlation_id, ...fields });
    };
    const cardsOf = pending[0]?.by ? waitingForRole : pending[0]?.request ? requests : approvals;
    const { elements, begun } = cardsOf(pending, isOpen && answer);
    this.begun = begun;
    if (this.#wasAnswered) holdBack(elements.flat());
    return [elements, !isOpen && h("p.muted", NOT_WAITING[wait.state])];
  }

  #foot({ correlation_id, isRunning, phase, status, after, markdown: source }, wait) {
    if (isRunning) return h("span.working", DOING[phase] ?? phase ?? "Working");
    const toggle = ({ target }) => {
      target.ariaPressed = this.#isRaw = !this.#isRaw;
      this.#redraw(...this.#shown);
    };
    return [
      (!wait || wait.state === "waiting") && badge(wait?.pending[0]?.request ? "awaiting_answer" : (status ?? "failed")),
      h("a", { href: address({ turn: correlation_id }) }, "Inspect turn"),
      source && h("button.quiet", { "aria-pressed": this.#isRaw, onclick: toggle }, "Plain text"),
      after !== undefined && h("span", "Not stored in a conversation"),
    ];
  }
}

const extras = ({ attachments, inputs_needed = [], citations = [], failure }) => [
  attached(attachments),
  inputs_needed.filter((need) => need.arg).map((need) => h("p.muted", "Waiting for ", h("code", need.arg), " of ", h("code", need.tool_id))),
  citations.map((source) => h("p.muted", "Source: ", [source.title, source.url].filter(Boolean).join(", "))),
  failure && h("p.problem", { role: "alert" }, failure),
];
