// The cards of steps that wait for approval, with their previews, edits and "remember".
import { parse } from "./api.js";
import { block, fill, fold, h, json, spelt, trying } from "./dom.js";

const READING_MS = 1000;

/** `answer(fields)` is called once each step is approved or declined. Without it, the cards have no controls.
 *  `begun()` gives the fields that a typed yes stands for, if the user has changed anything on the cards. */
export function approvals(pending, answer) {
  const chosen = new Map(), problem = h("div");

  function fields() {
    const approved = cards.filter((each) => chosen.get(each) !== false);
    return {
      approve: approved.map((each) => each.step.id),
      edit: Object.fromEntries(approved.map((each) => [each.step.id, each.changes()]).filter(([, args]) => Object.keys(args).length)),
      remember: approved.filter((each) => each.remember?.checked).map((each) => each.step.id),
    };
  }

  async function choose(card, isApproved) {
    chosen.set(card, isApproved);
    const next = cards.find((each) => !chosen.has(each));
    if (next) return next.element.focus();
    await trying(problem, cards.map((each) => each.element), () => answer(fields()));
    // If the cards are still here, the server has taken no answer.
    chosen.clear();
    for (const each of cards) each.press(null);
  }

  const cards = pending.map((step) => new Card(step, answer && choose, pending.length > 1));
  const isBegun = () => chosen.size > 0 || cards.some((card) => card.isChanged());
  return { elements: [cards.map((card) => card.element), problem], begun: () => isBegun() && fields() };
}

/** The user's own view of steps that wait for a role. With `answer(fields)`, they can withdraw them. */
export function waitingForRole(pending, answer) {
  const problem = h("div"), withdraw = () => trying(problem, [element], () => answer({ approve: [] }));
  const element = h("fieldset.ask", { "aria-label": "Request for somebody else", tabindex: -1 },
    pending.map((step) => [heading(step), h("p", step.reason)]),
    answer && [
      h("p", "This waits for somebody else, who has the role ", h("code", spelt(pending[0].by)), ". You can go on chatting."),
      h("div.choices", h("button", { onclick: withdraw }, "Withdraw")),
    ], problem);
  return { elements: [element] };
}

/** A card has come to be where another was, so a click that was meant for that one must not answer it. */
export function holdBack(cards) {
  const buttons = cards.flatMap((card) => [...card.querySelectorAll(".choices > button")]);
  buttons.forEach((button) => (button.disabled = true));
  setTimeout(() => buttons.forEach((button) => (button.disabled = false)), READING_MS);
}

const heading = (step) => h("p", step.title && [h("b", spelt(step.title)), " "], h("code", step.tool_id));

class Card {
  #fields = [];

  constructor(step, choose, isOneOfMany) {
    const args = () => block("Arguments", step.args);
    const details = h("div.cards", step.preview ? [h("pre", spelt(step.preview)), fold("details.card", "Arguments", args)] : args());
    const choice = (name, label, isApproved) => {
      const onclick = ({ target, detail }) => {
        if (detail > 1) return;  // a double click's second half, under which the next card may have moved
        this.press(target);
        choose(this, isApproved);
      };
      return h(name, { "aria-pressed": false, onclick }, label);
    };
    const edit = ({ target }) => {
      target.remove();
      this.#fields = editable.map(([name, value]) => field(name, value));
      const hidden = Object.fromEntries(step.secret_args.map((name) => [name, step.args[name]]));
      // The preview goes, since it tells of the arguments as they were.
      fill(details, this.#fields.map((each) => each.element), step.secret_args.length && block("Not editable", hidden));
      this.element.scrollIntoView({ block: "nearest" });
      details.querySelector("textarea").focus();
    };
    const editable = Object.entries(step.args).filter(([name]) => !step.by && !step.secret_args.includes(name));
    this.step = step;
    this.remember = choose && step.may_remember ? h("input", { type: "checkbox" }) : null;
    this.element = h("fieldset.ask", { "aria-label": `Approval of ${step.tool_id} (${step.id})`, tabindex: -1 },
      heading(step), h("p", step.reason), details,
      step.secret_args.length && h("p", `A secret is hidden in: ${step.secret_args.join(", ")}.`),
      this.remember && h("label.check", this.remember, "Do not ask about this tool again in this chat"),
      choose && isOneOfMany && h("p.muted", "Nothing runs until you have answered each step."),
      choose && h("div.choices", choice("button.primary", "Approve", true), choice("button", "Decline", false),
        editable.length && h("button.quiet", { onclick: edit }, "Edit")));
  }

  press(pressed) {
    for (const button of this.element.querySelectorAll("[aria-pressed]")) button.ariaPressed = button === pressed;
  }

  isChanged = () => this.remember?.checked || this.#fields.some((each) => each.isChanged());
  changes = () => Object.fromEntries(this.#fields.filter((each) => each.isChanged()).map((each) => [each.name, each.read()]));
}

/** Text is edited as it is. Anything else is edited as JSON, and so is text in which a character must be spelt out. */
function field(name, value) {
  const isText = typeof value === "string" && spelt(value) === value, before = isText ? value : json(value);
  const input = h("textarea", { rows: Math.min(before.split("\n").length, 8), spellcheck: false }, before);
  const read = () => {
    try {
      return isText ? input.value : parse(input.value);
    } catch (error) {
      throw new Error(`${name} must be JSON, with text in double quotes. ${error.message}`);
    }
  };
  return { name, read, isChanged: () => input.value !== before, element: h("label", h("span", spelt(name), !isText && " (JSON)"), input) };
}
