// The chat pane: which conversation is open, and what follows when the server has news of it.
import { kept, newId, request } from "./api.js";
import { showChats } from "./chats.js";
import { composeIn, offerChoices, showComposer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { $, announce, fill, h, trying, words } from "./dom.js";
import { showInbox } from "./inbox.js";
import { showLog } from "./log.js";
import { keepingEnd, toEnd } from "./scrolling.js";

const message = $("#composer textarea"), toChats = $("#to-chats");
let chat, onTurn, lastEnd, listed, isListWanted = false;

/** `changed(id)` hears of each turn that ends or pauses. */
export function startChat(changed) {
  onTurn = changed;
  $("#new-chat").onclick = () => (openChat(), message.focus());
  toChats.onclick = () => {
    isListWanted = !isListWanted;
    show();
  };
  $("#new-chat").disabled = toChats.disabled = false;
  addEventListener("online", () => chat.sync());
  document.addEventListener("visibilitychange", () => document.hidden || chat.sync());
  return openChat(kept.get("chat"));
}

/** With no id, a new conversation. Its id is made here, so that a reload finds it from its first moment. */
export function openChat(id) {
  chat?.close();
  chat = new Conversation(id || newId(), show);
  kept.set("chat", chat.id);
  [lastEnd, listed, isListWanted] = [undefined, undefined, false];
  composeIn(chat, !id);
  show();
  return chat.sync().then(toEnd);
}

/** Hand the server the address that a sign-in ended at. The turn that asked for it then goes on. */
export const finishSignIn = (url) => trying($("#unsent"), [], async () => {
  const { state } = await (await request("chat/sign-in/", { url })).json();
  await chat.sync();
  if (state === "failed") throw new Error("The sign-in did not work. Try it again.");
  if (state === "unknown") throw new Error("This sign-in has expired, or somebody else began it. Ask again.");
});

async function answer(fields) {
  const from = chat;
  await from.send("answer", fields);
  if (from === chat && !document.activeElement.closest(".ask")) message.focus();
}

const show = () => keepingEnd(draw);

function draw() {
  const last = showLog(chat, answer), isAnswered = (each) => each.chat === chat.id && chat.running?.correlation_id;
  const paused = chat.approvals.filter((each) => each.state === "waiting" && !isAnswered(each));
  const waiting = paused.filter((each) => !each.pending[0]?.by);
  if (chat.inbox) showInbox(chat.inbox);
  showComposer();
  if (chat.isKnown && !chat.problem) offerChoices();
  const stale = chat.problem ? `${chat.problem.message} What is shown here may be out of date.` : "";
  if ($("#stale").textContent !== stale) fill($("#stale"), stale && h("p.problem", { role: "alert" }, stale));
  if (toChats.dataset.waiting !== `${waiting.length}`) fill(toChats, "Chats", waiting.length && [" ", h("span.badge.wait", `${waiting.length} waiting`)]);
  toChats.dataset.waiting = waiting.length;

  // An empty chat shows the list, so that a new tab leads to what waits.
  const showsList = isListWanted || (!last && Boolean(chat.isKnown));
  $("#log").hidden = showsList;
  $("#chats").hidden = !showsList;
  $("#composer").hidden = isListWanted && Boolean(last);
  toChats.ariaExpanded = showsList;
  const listing = showsList && paused.map((each) => [each.correlation_id, each.pending[0]?.by]).join();
  if (showsList && listing !== listed) showChats();
  listed = listing;
  if (chat.isKnown) noteEnd(last);
}

/** Tell of a turn that has ended or paused since the last look. */
function noteEnd(last) {
  const { correlation_id, status, isRunning, seq } = last?.message ?? {};
  const end = last && !isRunning ? `${correlation_id} ${status} ${seq}` : null, before = lastEnd;
  lastEnd = end;
  if (isRunning && before !== null) announce("Working");
  if (!end || before === undefined || end === before) return;
  onTurn(correlation_id).then(() => announce(`${last.part.text.textContent} (${words(status ?? "failed")})`));
}
