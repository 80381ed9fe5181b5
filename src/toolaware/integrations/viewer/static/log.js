// The messages of a conversation. An element stays while its message does, so what the reader opened or typed stays too.
import { $, h } from "./dom.js";
import { attached } from "./files.js";
import { Reply } from "./reply.js";

const log = $("#log");
let parts = new Map();

/** Returns the last reply, and its message. `answer(fields)` sends the user's answer to a turn that waits. */
export function showLog(conversation, answer) {
  const shown = new Map(), latest = new Map();
  let said = 0, last;
  for (const message of inOrder(conversation)) {
    const isReply = message.role === "assistant";
    // A turn that goes on after its pause takes the place of its question, unless the user spoke in between.
    const key = `${conversation.id} ${isReply ? said : ++said} ${isReply ? message.correlation_id : message.id}`;
    const earlier = shown.get(key)?.message.tool_results ?? [];
    const part = shown.get(key)?.part ?? parts.get(key)?.part ?? (isReply ? new Reply(answer) : bubble(message));
    shown.set(key, last = { part, message, earlier });
    latest.set(message.correlation_id, message);
  }
  for (const { part, message, earlier } of shown.values()) {
    part.show?.(message, earlier, waitOf(conversation, message, latest.get(message.correlation_id) === message));
  }
  parts = shown;
  const elements = [...shown.values()].map(({ part }) => part.element);
  [...log.children].filter((child) => !elements.includes(child)).forEach((child) => child.remove());
  elements.forEach((element, at) => log.children[at] === element || log.insertBefore(element, log.children[at] ?? null));
  return last;
}

/** What the user has chosen on the cards of the conversation's last request, and not yet sent. */
export function begunAnswer({ messages }) {
  const { correlation_id } = messages.at(-1) ?? {};
  const fields = [...parts.values()].findLast(({ message }) => message.correlation_id === correlation_id)?.part.begun?.();
  return fields ? { correlation_id, ...fields } : null;
}

function inOrder({ id, messages, unsaved, running, approvals }) {
  const place = (message) => message.seq ?? message.after + 0.5;
  const ended = [...messages, ...unsaved].sort((a, b) => place(a) - place(b));
  // A turn may wait that is in no stored message: it has no conversation, or the store was down.
  const loose = approvals
    .filter((each) => each.chat === id && (each.state !== "expired" || !each.conversation_id))
    .filter((each) => !ended.some((message) => message.correlation_id === each.correlation_id))
    .map((each) => ({ ...each, role: "assistant", status: "needs_approval" }));
  return [...ended, ...loose, ...(running?.correlation_id ? [...running.said, running] : [])];
}

/** For a reply that paused: its approval as the server lists it, or what became of it. */
function waitOf({ approvals, running }, message, isLatest) {
  if (message.status !== "needs_approval") return null;
  if (!isLatest) return { state: "answered" };
  const listed = approvals.find((each) => each.correlation_id === message.correlation_id) ?? { state: "gone" };
  // While a turn runs here the list is not read, and that turn's message may have answered this one.
  return running?.correlation_id && listed.state === "waiting" ? { state: "held" } : listed;
}

const bubble = ({ content, attachments }) => ({
  element: h("div.said", h("span.unseen", "You: "), content, attached(attachments)),
});
