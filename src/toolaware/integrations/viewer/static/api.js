// Requests, the token, and what to say when a request fails.
import { $, announce, fill, h } from "./dom.js";

export const needsToken = document.body.dataset.mode !== "host";
export const kept = {
  get: (name) => sessionStorage.getItem(`${location.pathname} ${name}`),
  set: (name, value) => sessionStorage.setItem(`${location.pathname} ${name}`, value),
};

const ADVICE = {
  unreachable: "The server cannot be reached. Check that it is still running, then try again.",
  unauthenticated: "You are not signed in. Sign in to the application, then try again.",
  store_unavailable: "The store is not available. Check the database, then try again.",
  unknown_turn: "No such turn. Check the id: the turn may be still running, expired, pruned or somebody else's.",
  unknown_conversation: "This conversation no longer exists. Start a new chat.",
  server_error: "The server failed. Its log says why.",
};

function failure(code, message) {
  return Object.assign(new Error(ADVICE[code] ?? message), { code });
}

// A 64-bit id would otherwise be shown, and approved, with other last digits.
const exact = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value;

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
  const response = await fetch(`api/${path}`, options).catch(() => Promise.reject(failure("unreachable")));
  if (response.ok) return response;
  if (response.status === 401 && needsToken) askForToken();
  // A host's login answers with its own refusal, or with a redirect to its form.
  if ([401, 403].includes(response.status) || response.type === "opaqueredirect") throw failure("unauthenticated");
  const { error } = await response.json().catch(() => ({}));
  throw failure(error?.code ?? "server_error", error?.message);
}

export const get = async (path) => JSON.parse(await (await request(path)).text(), exact);

/** A turn's server-sent events, with `done` last. It throws if the stream ends in any other way. */
export async function* stream(path, body) {
  const reader = (await request(path, body)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw failure("unreachable");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const event = JSON.parse(line.slice(6), exact);
      if (event.type === "error") throw failure(event.error.code, event.error.message);
      yield event;
      if (event.type === "done") return;
    }
  }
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
  }
}
