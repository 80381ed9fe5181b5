// The message box. A message leaves it only once the server says that it has it.
import { get, kept, newId, request } from "./api.js";
import { $, fill, trying } from "./dom.js";
import { Picked, encoded } from "./files.js";
import { begunAnswer } from "./log.js";
import { toEnd } from "./scrolling.js";

const form = $("#composer"), { message, agent_id, model_id, send, stop } = form.elements;
const picked = new Picked(form, $("#picked")), problem = $("#unsent");
let chat, sent = null, isSending = false, stopping = null, choices;
// While a message is on its way, what is typed after its end is the start of the next one.
let isTypingOn = false;

export const offerChoices = () => (choices ??= Promise.all([offer(agent_id, "agents"), offer(model_id, "models")])
  .then(() => choose(), () => (choices = null)));

async function offer(select, list) {
  const options = (await get(`chat/${list}/`)).map(({ id }) => new Option(id, id));
  fill(select, select.options[0], options).hidden = !options.length;
}

/** What was picked for this chat in this tab, or else what the chat last used. */
function choose() {
  const used = { agent_id: chat.messages.at(-1)?.agent_id, model_id: chat.model };
  for (const select of [agent_id, model_id]) {
    const wanted = kept.get(`${chat.id} ${select.name}`) ?? used[select.name] ?? "";
    if (select.value !== wanted && [...select.options].some((option) => option.value === wanted)) select.value = wanted;
  }
}

/** From now on the box belongs to this conversation. A new one takes over the choices of the last. */
export function composeIn(conversation, isNew) {
  if (isNew && chat) [agent_id, model_id].forEach((select) => kept.set(`${conversation.id} ${select.name}`, select.value));
  chat = conversation;
  message.value = kept.get(`${chat.id} draft`) ?? "";
  sent = JSON.parse(kept.get(`${chat.id} sent`));
  isTypingOn = false;
  picked.set([]);
  fill(problem);
}

/** Bring the box into line with what the server has said. */
export function showComposer() {
  const { running, received, isKnown, messages } = chat;
  if (sent && sent.key === received) {
    if (isTypingOn || message.value === sent.text) write(message.value.slice(sent.text.length));
    picked.set(picked.files.filter((file) => !sent.names.split("/").includes(file.name)));
    noteSent(null);
    fill(problem);
    toEnd();
  }
  if (!running && problem.dataset.about === "stop") fill(problem);
  if (document.activeElement === stop && !running) message.focus();
  choose();
  send.disabled = isSending || Boolean(running) || !isKnown;
  stop.hidden = !running?.correlation_id;
  const isStopping = running && (running.stopping || stopping === running.key);
  const busy = running?.tool_results.filter((step) => step.isRunning).map((step) => step.tool_id).join(", ");
  const remembered = messages.findLast((each) => each.remembered)?.remembered.join(", ");
  const note = isStopping ? `Stopping…${busy && ` Waiting for ${busy}: a write that has begun is not cut off.`}`
    : isSending ? "Sending…"
    : sent?.text === message.value && !problem.hasChildNodes() ? "This message has not been sent."
    : remembered ? `No longer asked about in this chat: ${remembered}` : "";
  if ($("#note").textContent !== note) $("#note").textContent = note;
}

const write = (text) => kept.set(`${chat.id} draft`, (message.value = text));
const reworded = (lead, { message, code }) => Object.assign(new Error(`${lead} ${message}`), { code });
const noteSent = (value) => kept.set(`${chat.id} sent`, JSON.stringify((sent = value)));

async function say(event) {
  event.preventDefault();
  const text = message.value, { files } = picked, to = chat;
  if (send.disabled || !(text.trim() || files.length)) return;
  // The same message under the same key is taken once, even if it had arrived and only the answer was lost.
  const names = files.map((file) => file.name).join("/");
  const ids = { agent_id: agent_id.value || null, model_id: model_id.value || null }, picks = JSON.stringify(ids);
  if (sent?.text !== text || sent.names !== names || sent.picks !== picks) noteSent({ text, names, picks, key: newId() });
  const { key } = sent;
  isSending = isTypingOn = true;
  problem.dataset.about = "message";
  message.focus();
  showComposer();
  await trying(problem, [], async () => {
    const attachments = await Promise.all(files.map(encoded));
    await to.send("message", { message: text, attachments, on_cards: begunAnswer(to), ...ids }, key).catch((error) => {
      const lead = error.code === "unreachable" ? "The server has not confirmed this message." : "Not sent.";
      if (to.received !== key) throw reworded(lead, error);
    });
  });
  isSending = isTypingOn = false;
  showComposer();
}

stop.onclick = async () => {
  const { key, correlation_id } = chat.running;
  stopping = key;
  problem.dataset.about = "stop";
  message.focus();
  showComposer();
  await trying(problem, [], () => request("chats/stop/", { chat: chat.id, correlation_id }).catch((error) => {
    throw reworded("Not stopped, so the turn may still be running.", error);
  }));
  await chat.sync();
  stopping = null;
  showComposer();
};
form.onsubmit = say;
message.onbeforeinput = () => {
  isTypingOn &&= message.selectionStart >= sent?.text.length;
};
message.oninput = () => {
  isTypingOn &&= message.value.startsWith(sent?.text);
  kept.set(`${chat.id} draft`, message.value);
};
message.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) say(event);
};
for (const select of [agent_id, model_id]) select.onchange = () => kept.set(`${chat.id} ${select.name}`, select.value);
