// Drives the chat class behind `useChat` against the URL given, and prints its messages after each action.
// It is read from standard input, so that packages are found from the working directory.
const [api, name] = process.argv.slice(2);
const ai = await import(name);
const headers = { "x-user": "ada" };

class State {
  status = "ready";
  constructor(messages) {
    this.messages = messages;
  }
  snapshot = structuredClone.bind(globalThis);
  pushMessage = (message) => void (this.messages = [...this.messages, structuredClone(message)]);
  popMessage = () => void (this.messages = this.messages.slice(0, -1));
  replaceMessage = (at, message) => void (this.messages = this.messages.with(at, structuredClone(message)));
}

let finished, onData;
const report = { requests: 0 };

function open(id, messages = []) {
  return new (class extends ai.AbstractChat {})({
    id,
    state: new State(messages),
    transport: new ai.DefaultChatTransport({ api, headers, fetch: (...all) => (report.requests++, fetch(...all)) }),
    sendAutomaticallyWhen: (chat) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
      ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
    onData: (part) => onData?.(part),
    onFinish: (how) => finished(how),
  });
}

async function act(label, chat, action) {
  const ending = new Promise((resolve) => (finished = resolve));
  await action();
  const { isAbort, finishReason } = await ending;
  await new Promise((resolve) => setTimeout(resolve));
  if (!isAbort) await ai.validateUIMessages({ messages: chat.messages.filter(({ parts }) => parts.length) });
  report[label] = { status: chat.status, error: chat.error?.message, isAbort, finishReason, messages: chat.messages };
}

const asked = (chat) => chat.lastMessage.parts.find((part) => part.state === "approval-requested").approval.id;
const stored = async (id) => (await fetch(`${api}${id}/`, { headers })).json();

let chat = open("mail");
await act("asked", chat, () => chat.sendMessage({ text: "Send it" }));
await act("approved", chat, () => chat.addToolApprovalResponse({ id: asked(chat), approved: true }));
await act("askedAgain", chat, () => chat.sendMessage({ text: "Send it" }));
await act("declined", chat, () => chat.addToolApprovalResponse({ id: asked(chat), approved: false }));
await act("askedLast", chat, () => chat.sendMessage({ text: "Send it" }));

chat = open("mail", await ai.validateUIMessages({ messages: await stored("mail") }));
await chat.resumeStream();
const id = asked(chat);
const options = { body: { edit: { [id]: { to: "bob" } } } };
await act("edited", chat, () => chat.addToolApprovalResponse({ id, approved: true, options }));

chat = open("talk");
const picture = { type: "file", mediaType: "image/png", filename: "cat.png", url: "data:image/png;base64,Y2F0" };
await act("drawn", chat, () => chat.sendMessage({ text: "Draw", files: [picture] }));
await act("first", chat, () => chat.sendMessage({ text: "Count" }));
await act("regenerated", chat, () => chat.regenerate());
await act("reworded", chat, () => chat.sendMessage({ text: "Count on", messageId: chat.messages[2].id }));
report.stored = await ai.validateUIMessages({ messages: await stored("talk") });
await act("failed", chat, () => chat.sendMessage({ text: "Fail" }));
await act("refused", chat, () => chat.sendMessage({ files: [{ ...picture, url: "https://example.com/cat.png" }] }));
onData = (part) => part.type === "data-progress" && void chat.stop();
await act("stopped", chat, () => chat.sendMessage({ text: "Wait" }));
console.log(JSON.stringify(report));
