// The list of turns and its filters. The address holds the filters, with times in UTC.
import { load } from "./api.js";
import { $, address, announce, badge, cost, count, duration, h, table, time, words } from "./dom.js";

const STATUSES = ["completed", "degraded", "needs_input", "needs_approval", "blocked", "failed", "cancelled"];
const fields = [...$("#filters").elements].filter((field) => field.name);
const isTime = (field) => field.className === "when";
const WHEN = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d)?))?$/;

/** A date, with or without a time, in the browser's zone and as UTC; `null` for anything else. */
function inUtc(text) {
  const [, day, hour = "00:00"] = WHEN.exec(text) ?? [], at = new Date(`${day}T${hour}`);
  return day && inLocalTime(at)?.startsWith(day) ? at.toISOString() : null;  // a browser takes 31 February for March
}
const inLocalTime = (at) =>
  new Date(at - at.getTimezoneOffset() * 60_000).toJSON()?.slice(0, 19).replace(/:00$/, "").replace(/T00:00$/, "");

$("#filters select").append(...STATUSES.map((status) => new Option(words(status), status)));
for (const field of fields.filter(isTime)) {
  field.title = "A date such as 2027-01-31, or with a time 2027-01-31 14:30";
  field.oninput = () => field.setCustomValidity(!field.value.trim() || inUtc(field.value.trim()) ? "" : field.title);
}

export const readFilters = () =>
  Object.fromEntries(fields.map((field) => [field.name, isTime(field) ? inUtc(field.value.trim()) : field.value.trim()]));

/** An address that was written by hand may hold a date as the fields do. */
const withTimes = ({ since, until, ...query }) => ({ ...query, since: inUtc(since) ?? since, until: inUtc(until) ?? until });

export function showFilters(query) {
  for (const field of fields) {
    const value = withTimes(query)[field.name];
    field.value = (isTime(field) ? inLocalTime(new Date(value)) : value) ?? "";
    field.setCustomValidity("");
  }
}

/** The store pages only towards older turns, so `newer` holds the cursors of the pages on the way here. */
function pages(query, next) {
  const trail = query.newer?.split("\n") ?? [], to = (label, cursor, newer) => h("a", { href: address({ ...query, cursor, newer: newer.join("\n") }) }, label);
  return [
    query.cursor && [trail.length && to("Newest", "", []), to("Newer", trail.at(-1), trail.slice(0, -1))],
    next && to("Older", next, query.cursor ? [...trail, query.cursor] : []),
  ];
}

export const showList = (query) =>
  load($("#rows"), `turns/?${address({ ...withTimes(query), newer: "" }).slice(1)}`, ({ turns, cursor }) => {
    announce(`${turns.length} ${turns.length === 1 ? "turn" : "turns"} listed`);
    const clear = fields.some((field) => query[field.name]) && h("a", { href: "#" }, "Clear the filters");
    if (!turns.length && !query.cursor) {
      return h("p.empty", clear
        ? ["No turn matches. A user, a tool or a conversation must be named in full. ", clear]
        : "No turns yet. Run one with the audit on, then press Search.");
    }
    return [
      query.cursor && h("nav.pages", { "aria-label": "Newer pages" }, pages(query)),
      table("Turns", ["Message", "Status", "User", "Started", "#Time", "#Tokens", "#Cost"], turns.map(row)),
      h("nav.pages", { "aria-label": "Pages" }, clear, pages(query, cursor)),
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
