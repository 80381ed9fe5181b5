// The address decides what the inspector shows: #turn=ID, or the list's filters. #chat=ID opens a conversation.
import { askForToken, kept, needsToken } from "./api.js";
import { $, address } from "./dom.js";
import { readFilters, showFilters, showList } from "./list.js";

const here = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const hasChat = document.body.dataset.mode === "chat";
let shown = {}, started;

const replace = (fields) => history.replaceState(null, "", location.pathname + address(fields).replace(/#$/, ""));

/** Remove a field from the address, and return it. */
function take(name) {
  const { [name]: value, ...rest } = here();
  if (value !== undefined) replace(rest);
  return value;
}

/** Move a token from the address to the tab's storage. Returns whether there was one. */
function takeToken() {
  const token = take("token");
  if (token !== undefined) kept.set("token", token.replaceAll(" ", "+"));  // URLSearchParams reads a plus as a space
  return token !== undefined;
}

/** Follow a link to a conversation. The inspector stays as it is. */
async function openChat(id) {
  replace(shown);
  pane("chat");
  await (await started).openChat(id);
  $("#log").focus();
}

function pane(name) {
  document.body.dataset.pane = name;
  for (const each of ["chat", "inspector"]) $(`#to-${each}`).ariaCurrent = each === name;
}

// Only the list's own modules are loaded before it is shown.
const refresh = async () => (shown.turn ? (await import("./turn.js")).showTurn(shown.turn, shown.step) : showList(shown));
const heading = () => $(shown.turn ? "#turn h2" : "#list h2");

async function route(byUser) {
  const left = shown.turn;
  shown = here();
  $("#list").hidden = Boolean(shown.turn);
  $("#turn").hidden = !shown.turn;
  document.title = `${shown.turn ? `Turn ${shown.turn}` : "Turns"} · toolaware`;
  if (!shown.turn) {
    showFilters(shown);
    $("#back").href = address(shown);
  }
  pane("inspector");
  if (byUser && (shown.turn || !$("#filters").contains(document.activeElement))) heading().focus();
  await refresh();
  if (left && !shown.turn) [...$("#rows").querySelectorAll("a")].find((a) => a.hash === address({ turn: left }))?.focus();
}

function go(event, hash) {
  event.preventDefault();
  if (hash === address(shown)) route(true);
  else location.hash = hash;
}

$("#gate").onsubmit = (event) => {
  event.preventDefault();
  kept.set("token", $("#gate input").value.trim());
  location.reload();
};
$("#filters").onsubmit = (event) => go(event, address(readFilters()));
$("#lookup").onsubmit = (event) => go(event, address({ turn: $("#lookup input").value.trim() }));
$("#log").onclick = (event) => {
  if (event.target.hash === address(shown)) route(true);  // the address stays, but its pane may be out of sight
};
$("#to-chat").onclick = () => (pane("chat"), $("#composer textarea").focus());
$("#to-inspector").onclick = () => (pane("inspector"), heading().focus());
addEventListener("hashchange", () => (takeToken() ? location.reload() : started && here().chat ? openChat(here().chat) : route(true)));

takeToken();
if (needsToken && !kept.get("token")) askForToken();
else {
  $("main").hidden = false;
  const wanted = take("chat"), callback = take("signed_in"), routed = route(false);
  if (hasChat) {
    if (wanted) kept.set("chat", wanted);
    if (wanted || !location.hash) pane("chat");
    started = routed.then(async () => {
      const chat = await import("./chat.js");
      await chat.startChat(async (id) => (!shown.turn || shown.turn === id) && refresh());
      if (callback) chat.finishSignIn(callback);
      return chat;
    });
  }
}
