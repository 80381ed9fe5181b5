// Other users' requests that wait for one of this user's roles. One that is answered here stays, as its outcome.
import { parse, request } from "./api.js";
import { approvals, holdBack } from "./approval.js";
import { $, announce, badge, block, fill, h, spelt, time } from "./dom.js";

const inbox = $("#inbox"), entries = new Map();

/** A new request goes last, so that it moves no button. */
export function showInbox(waiting) {
  const listed = new Map(waiting.map((each) => [JSON.stringify([each.correlation_id, each.pending]), each]));
  for (const [key, entry] of entries) {
    if (listed.has(key) || entry.isAnswering) continue;
    entries.delete(key);
    if (!entry.hasOutcome) remove(entry.element);
  }
  for (const [key, each] of listed) {
    if (entries.has(key)) continue;
    entries.set(key, new Entry(each));
    inbox.append(entries.get(key).element);
    inbox.hidden = false;
    announce(`${each.requested_by} asks for your approval.`);
  }
}

function remove(element) {
  const hadFocus = element.contains(document.activeElement);
  element.remove();
  inbox.hidden = !inbox.querySelector("article");
  holdBack([inbox]);
  if (hadFocus) $("#chat-title").focus();
}

class Entry {
  isAnswering = false;
  hasOutcome = false;

  constructor({ correlation_id, requested_by, pending, expires_at }) {
    const from = ["From ", h("b", spelt(requested_by))];
    const answer = async ({ approve }) => {
      this.isAnswering = true;
      try {
        const decline = pending.map(({ id }) => id).filter((id) => !approve.includes(id));
        const turn = parse(await (await request("chat/approve/", { correlation_id, approve, decline })).text());
        this.#show(from, turn.tool_results.filter((step) => pending.some(({ id }) => id === step.step_id)));
      } finally {
        this.isAnswering = false;
      }
    };
    this.element = h("article.cards", { "aria-label": `Request of ${requested_by}`, tabindex: -1 },
      h("p.muted", from, ", until ", time(expires_at)), approvals(pending, answer).elements);
  }

  /** Somebody else may have answered first, so this is what the server says became of the steps. */
  #show(from, steps) {
    const outcomes = steps.map((step) => h("div.ask",
      h("p", h("code", step.tool_id), " ", badge(step.error_code ?? "ok")), block("Arguments", step.args),
      step.success ? block("Result", step.result) : step.error && block("Error", step.error)));
    this.hasOutcome = true;
    fill(this.element, h("p.muted", from), outcomes, !steps.length && h("p", "Your answer was taken."),
      h("div.choices", h("button", { onclick: () => remove(this.element) }, "Dismiss")));
    holdBack([inbox]);
    this.element.focus();
  }
}
