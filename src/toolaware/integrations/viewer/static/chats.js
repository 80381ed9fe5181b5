// The list of the user's conversations, under the requests that wait for them.
import { load } from "./api.js";
import { $, address, badge, h, time } from "./dom.js";

/** One page of the list. `trail` holds the offsets of the pages before it. */
export const showChats = (offset = 0, trail = []) => load($("#chats"), `chats/?offset=${offset}`, ({ chats, next, approvals }) => {
  const waiting = approvals.filter((each) => each.state === "waiting");
  const titles = new Map(chats.map((each) => [each.chat, each.title]));
  const row = (chat, title, ...facts) => h("li", h("a.message", { href: address({ chat }) }, title), h("span.muted", facts));
  const asked = ({ chat, pending, expires_at }) =>
    row(chat, [...new Set(pending.map((step) => step.request?.source ?? step.title ?? step.tool_id))].join(", "),
      titles.has(chat) && h("span.tools", `In “${titles.get(chat)}”`), h("span", "until ", time(expires_at)));
  const list = (title, rows) => rows.length && h("section", { "aria-label": title }, h("h3", title), h("ul.panel", rows));
  const turnTo = (label, ...page) => h("button", { onclick: () => ($("#chat-title").focus(), showChats(...page)) }, label);
  return [
    !(waiting.length || chats.length) && h("p.empty", "Send a message. Each reply links to its turn."),
    list("Waiting for you", waiting.filter((each) => !each.pending[0]?.by).map(asked)),
    list("Waiting for somebody else", waiting.filter((each) => each.pending[0]?.by).map(asked)),
    list("Conversations", chats.map(({ chat, title, updated_at, running }) =>
      row(chat, title.trim() || "(no text)", time(updated_at), running && badge("running")))),
    h("nav.pages", { "aria-label": "Pages of conversations" },
      trail.length && turnTo("Newer chats", trail.at(-1), trail.slice(0, -1)), next && turnTo("Older chats", next, [...trail, offset])),
  ];
});
