// The list of turns and its filters. The address holds the filters, with times in UTC.
import { load } from "./api.js";
import { $, address, announce, badge, cost, count, duration, h, table, time, words } from "./dom.js";

const STATUSES = ["completed", "degraded", "needs_input", "needs_approval", "blocked", "failed", "cancelled"];
const fields = [...$("#filters").elements].filter((field) => field.name);
const isTime = (field) => field.type === "datetime-local";

$("#filters select").append(...STATUSES.map((status) => new Option(words(status), status)));

export const readFilters = () =>
  Object.fromEntries(fields.map((field) =>
    [field.name, isTime(field) && field.value ? new Date(field.value).toISOString() : field.value.trim()]));

export function showFilters(query) {
  for (const field of fields) {
    const at = new Date(query[field.name]);
    const local = new Date(at - at.getTimezoneOffset() * 60_000).toJSON()?.slice(0, 16);
    field.value = (isTime(field) ? local : query[field.name]) ?? "";
  }
}

export const showList = (query) =>
  load($("#rows"), `turns/?${address(query).slice(1)}`, ({ turns, cursor }) => {
    announce(`${turns.length} ${turns.length === 1 ? "turn" : "turns"} listed`);
    const clear = address(query) !== "#" && h("a", { href: "#" }, "Clear the filters");
    if (!turns.length) {
      return h("p.empty", clear
        ? ["No turn matches. A user or a tool must be named in full. ", clear]
        : "No turns yet. Run one with the audit on, then press Search.");
    }
    return [
      table("Turns", ["Message", "Status", "User", "Started", "#Time", "#Tokens", "#Cost"], turns.map(row)),
      h("nav.pages", { "aria-label": "Pages" }, clear,
        query.cursor && h("a", { href: address({ ...query, cursor: "" }) }, "Newest"),
        cursor && h("a", { href: address({ ...query, cursor }) }, "Older")),
    ];
  });

function row(turn) {
  const total = (name) => turn.models.reduce((sum, model) => sum + model[name], 0);
  return [
    [
      h("a.message", { href: address({ turn: turn.correlation_id }) }, turn.message.trim() || "(no message)"),
      h("span.tools.muted", Object.keys(turn.tools).join(", ")),
    ],
    badge(turn.status),
    h("span.user", turn.user_id),
    time(turn.started_at),
    duration(turn.elapsed_ms),
    count(total("input_tokens") + total("output_tokens")),
    cost(turn.models.some((model) => model.cost_usd === null) ? null : total("cost_usd")),
  ];
}
