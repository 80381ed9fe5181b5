// Elements and formats. Text reaches the page only through `append` and `textContent`, so it stays text.

export const $ = (selector) => document.querySelector(selector);

/** An element from "tag.class", optional attributes or `on…` listeners, and children. Empty ones are left out. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

export const announce = (text) => fill($("#announcer"), h("span", text));
export const address = (fields) => `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`;
export const words = (code) => code.replaceAll("_", " ");

const TONES = {
  good: ["completed", "ok", "allow", "approved"],
  wait: ["needs_input", "needs_approval", "awaiting_approval", "awaiting_answer", "pause", "pending", "running"],
  warn: ["degraded", "flag", "declined", "cancelled", "stopped", "not_run", "unfinished"],
};
export const tone = (code) => Object.keys(TONES).find((name) => TONES[name].includes(code)) ?? "bad";
export const badge = (code) => h(`span.badge.${tone(code)}`, words(code));

// Arguments are approved by eye, so a character that is invisible, or reorders others, is spelt out.
const UNSEEN = /[\p{Default_Ignorable_Code_Point}\x7f-\x9f\u2028\u2029\ufff9-\ufffb]/gu;
const spell = (found) => found.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join("");
export const json = (value, indent = 2) => JSON.stringify(value ?? null, null, indent).replace(UNSEEN, spell);
export const spelt = (text) => text.replace(UNSEEN, spell).replace(/[\0-\x08\v-\x1f]/g, spell);

export const block = (title, value) =>
  h("div.block", h("span.caption", title), h("pre", typeof value === "string" ? value : json(value)));

/** If `error` is that the server could not be reached, call `then` once it can be again. */
export const whenReachable = (error, then) => error.code === "unreachable" && addEventListener("reachable", then, { once: true });

/** Run `action` with `controls` disabled. If it fails, say why in `place`. */
export async function trying(place, controls, action) {
  const focused = document.activeElement;
  fill(place);
  controls.forEach((control) => (control.disabled = true));
  try {
    await action();
  } catch (error) {
    const notice = h("p.problem", { role: "alert" }, error.message);
    fill(place, notice).scrollIntoView({ block: "nearest" });
    whenReachable(error, () => notice.remove());
  }
  controls.forEach((control) => (control.disabled = false));
  if (document.activeElement === document.body) focused.focus();
}

/** A disclosure whose body is built when it is first opened: a result may be large. */
export function fold(name, summary, body) {
  const element = h(name, h("summary", summary));
  element.addEventListener("toggle", () => element.append(h("div.body", body())), { once: true });
  return element;
}

/** A heading that starts with "#" marks a column of figures. */
export function table(label, headings, rows) {
  const cell = (tag, content, at) => h(headings[at].startsWith("#") ? `${tag}.figure` : tag, content);
  return h("div.panel.scroll", h("table", { "aria-label": label },
    h("thead", h("tr", headings.map((text, at) => cell("th", text.replace("#", ""), at)))),
    h("tbody", rows.map((row) => h("tr", row.map((content, at) => cell("td", content, at)))))));
}

const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" }), HOUR = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
export const time = (iso) =>
  h("time", { datetime: iso, title: iso }, h("span", DAY.format(new Date(iso))), " ", h("span", HOUR.format(new Date(iso))));
export const count = new Intl.NumberFormat().format;
export const duration = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(2)} s`);
export const cost = (usd) => (usd == null ? "unknown" : usd && usd < 0.0001 ? "< $0.0001" : `$${usd.toFixed(4)}`);
