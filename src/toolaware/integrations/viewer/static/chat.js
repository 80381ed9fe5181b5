// The conversation: sending, stopping, and finding it again after a reload.
import { get, kept, request, stream } from "./api.js";
import { $, announce, fill, h, words } from "./dom.js";
import { Reply } from "./reply.js";

const log = $("#log"), form = $("#composer"), { message, agent_id, model_id, send, stop } = form.elements;
let last = null, busy = true, onTurn;

/** `changed(id)` hears of each turn that ends or pauses. */
export async function startChat(changed) {
  onTurn = changed;
  form.onsubmit = (event) => (event.preventDefault(), say());
  message.onkeydown = (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) form.onsubmit(event);
  };
  stop.onclick = () => {
    message.focus();
    request("chat/cancel/", { correlation_id: last.id }).catch((error) => announce(error.message));
  };
  $("#new-chat").onclick = () => {
    kept.set("conversation", "");
    fill(log);
    message.focus();
  };
  await Promise.all([offer(agent_id, "agents"), offer(model_id, "models"), restore()]).catch((error) => {
    if (error.code === "unknown_conversation") kept.set("conversation", "");
    else log.append(h("p.problem", { role: "alert" }, error.message));
  });
  setBusy(false);
}

async function offer(select, list) {
  select.append(...(await get(`chat/${list}/`)).map(({ id }) => new Option(id, id)));
  select.hidden = select.length < 2;
}

async function restore() {
  if (!kept.get("conversation")) return;
  for (const stored of (await get(`chat/poll/${kept.get("conversation")}/`)).messages) {
    if (stored.role === "user") exchange(stored.content);
    else (last ?? exchange()).end({ ...stored, reply: stored.content });
  }
  log.scrollTop = log.scrollHeight;
}

function exchange(text) {
  // A new message answers whatever was pending, so its buttons would now mislead.
  log.querySelectorAll(".choices").forEach((choices) => choices.replaceWith(h("p.muted", "Answered by the next message.")));
  last = new Reply(resume);
  if (text) log.append(h("p.said", h("span.unseen", "You: "), text));
  log.append(last.element);
  return last;
}

async function say() {
  const text = message.value;
  if (busy || !text.trim()) return;
  message.value = "";
  message.focus();
  const ids = { conversation_id: kept.get("conversation") || null, agent_id: agent_id.value || null, model_id: model_id.value || null };
  await follow(exchange(text), "chat/stream/", { message: text, ...ids });
  if (!last.id) message.value ||= text;  // it never became a turn
}

function resume(reply, approve) {
  message.focus();
  return follow(reply, "chat/approve/stream/", { correlation_id: reply.id, approve });
}

async function follow(reply, path, body) {
  setBusy(true);
  reply.begin();
  announce("Working");
  log.scrollTop = log.scrollHeight;
  try {
    for await (const event of stream(path, body)) {
      const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      reply.hear(event);
      stop.hidden = false;
      if (atEnd) log.scrollTop = log.scrollHeight;
    }
    // A turn that a screen blocked has stored nothing, so a conversation that it began does not exist.
    if (reply.turn.status !== "blocked") kept.set("conversation", reply.turn.conversation_id);
    onTurn(reply.id).then(() => announce(`${reply.text.textContent} (${words(reply.turn.status)})`));
  } catch (error) {
    reply.fail(error);
    log.scrollTop = log.scrollHeight;
  }
  if (document.activeElement === stop) message.focus();
  setBusy(false);
  // To the card and not its button, so that a second Enter approves nothing.
  if (document.activeElement === message && !message.value) reply.element.querySelector(".ask")?.focus();
}

function setBusy(value) {
  busy = send.disabled = $("#new-chat").disabled = value;
  stop.hidden = true;
}
