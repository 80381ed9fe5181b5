// Requests, the token, and what to say when a request fails.
import { $, announce, fill, h, whenReachable } from "./dom.js";

export const needsToken = document.body.dataset.mode !== "host";
export const kept = {
  get: (name) => sessionStorage.getItem(`${location.pathname} ${name}`),
  set: (name, value) => sessionStorage.setItem(`${location.pathname} ${name}`, value),
};

const PATIENCE_MS = 30_000;
const ADVICE = {
  unreachable: "The server cannot be reached. Check that it is still running, then try again.",
  unauthenticated: "You are not signed in. Sign in to the application, then try again.",
  store_unavailable: "The store is not available. Check the database, then try again.",
  unknown_turn: "No such turn. Check the id: the turn may be still running, expired, pruned or somebody else's.",
  unknown_conversation: "This conversation is somebody else's. Start a new chat.",
  server_error: "The server failed. Its log says why.",
};

function failure(code, message) {
  return Object.assign(new Error(ADVICE[code] ?? message), { code });
}

// A 64-bit id would otherwise be shown, and approved, with other last digits.
const exact = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value;
export const parse = (text) => JSON.parse(text, exact);

// `randomUUID` exists only on loopback and HTTPS.
export const newId = () => [...crypto.getRandomValues(new Uint8Array(16))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

export function askForToken() {
  $("main").hidden = true;
  $("#gate").hidden = false;
  $("#refused").hidden = !kept.get("token");
  $("#gate input").focus();
}

export async function request(path, body) {
  const headers = { "Content-Type": "application/json" };
  if (needsToken) headers.Authorization = `Bearer ${encodeURI(kept.get("token"))}`;
  const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), redirect: "manual" };
  // A POST may wait for a write, but a look that hangs must not leave the page seeming up to date.
  if (!body) options.signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(`api/${path}`, options).catch(() => Promise.reject(failure("unreachable")));
  if (response.ok) return response;
  if (response.status === 401 && needsToken) askForToken();
  // A host's login answers with its own refusal, or with a redirect to its form.
  if ([401, 403].includes(response.status) || response.type === "opaqueredirect") throw failure("unauthenticated");
  const { error } = await response.json().catch(() => ({}));
  throw failure(error?.code ?? "server_error", error?.message);
}

export async function get(path) {
  const response = await request(path);
  return parse(await response.text().catch(() => Promise.reject(failure("unreachable"))));
}

const latest = new Map();

/** Fill `place` with `render(data)`, or with what went wrong. An answer that was overtaken is dropped. */
export async function load(place, path, render) {
  const mine = get(path);
  latest.set(place, mine);
  fill(place, h("p.empty", "Loading…"));
  try {
    const data = await mine;
    if (latest.get(place) === mine) fill(place, render(data));
  } catch (error) {
    const again = () => {
      place.parentElement.querySelector("h2").focus();
      announce("Loading");
      load(place, path, render);
    };
    const notice = h("div.problem", { role: "alert" }, h("p", error.message), h("button", { onclick: again }, "Try again"));
    if (latest.get(place) === mine) fill(place, notice);
    whenReachable(error, () => notice.isConnected && load(place, path, render));
  }
}
