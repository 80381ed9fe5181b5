// One conversation as the server knows it. Nothing here changes because of what the page sent.
import { get, newId, request } from "./api.js";

const RUNNING_MS = 100, IDLE_MS = 2000;

export class Conversation {
  /** Stored messages, exchanges that the store lacks, the turn that runs, and all of the user's approvals. */
  messages = [];
  unsaved = [];
  running = null;
  approvals = [];
  /** Other users' requests that wait for one of this user's roles, once that is known. */
  inbox = null;
  /** Why what is shown may be out of date. */
  problem = null;
  #asking = Promise.resolve();
  #timer;

  /** `changed()` is called after each answer of the server, until the conversation is closed. */
  constructor(id, changed) {
    Object.assign(this, { id, changed });
  }

  close() {
    this.changed = null;
    clearTimeout(this.#timer);
  }

  /** Ask the server now, and then from time to time. */
  sync = () => (this.#asking = this.#asking.then(async () => {
    clearTimeout(this.#timer);
    if (!this.changed) return;
    const wasUnreachable = this.problem?.code === "unreachable";
    await this.#ask().catch((error) => (this.problem = error));
    if (wasUnreachable && this.problem?.code !== "unreachable") dispatchEvent(new Event("reachable"));
    if (this.problem?.code !== "unauthenticated") {
      const delay = this.running && !this.problem ? RUNNING_MS : IDLE_MS;
      this.#timer = setTimeout(() => document.hidden || this.sync(), delay);
    }
    this.changed?.();
  }).catch(reportError));

  /** Post to the server, and then ask it what came of that, also if no answer came. */
  async send(route, fields, key = newId()) {
    try {
      await request(`chats/${route}/`, { chat: this.id, key, after: this.messages.at(-1)?.seq ?? 0, ...fields });
    } finally {
      await this.sync();
    }
  }

  async #ask() {
    const last = this.messages.at(-1), { key: run = "", heard = 0 } = this.running ?? {};
    const state = await get(`chats/state/?${new URLSearchParams({ chat: this.id, after: last?.seq ?? 0, run, heard })}`);
    if (last && state.messages && state.messages.shift()?.id !== last.id) {  // it was erased or rewound
      this.messages = [];
      return this.#ask();
    }
    this.messages = this.messages.concat(state.messages ?? []);
    this.approvals = state.approvals ?? this.approvals;
    this.inbox = state.inbox ?? this.inbox;
    this.running = state.running && advanced(state.running.key === run ? this.running : {}, state.running);
    this.problem = state.messages && (state.approvals || state.running) ? null
      : { message: "The store is not available. Check the database." };
    Object.assign(this, { unsaved: state.unsaved, received: state.received, model: state.model_id, isKnown: true });
  }
}

/** A running turn with more of its events, in the shape of a reply. */
function advanced({ heard = 0, markdown = "", tool_results = [], phase }, { events, ...run }) {
  const steps = new Map(tool_results.map((step) => [step.step_id, step]));
  for (const event of events) {
    const { type, step_id, message, progress, total } = event;
    if (type === "phase_started") phase = event.phase;
    if (type === "text") markdown += event.delta;
    if (type === "tool_started") steps.set(step_id, { ...event, isRunning: true });
    if (type === "tool_finished") steps.set(step_id, event.step);
    if (type === "tool_progress" && steps.get(step_id)?.isRunning) {
      const share = total ? `${progress ?? 0} of ${total}` : "";
      steps.set(step_id, { ...steps.get(step_id), note: [message, share].filter(Boolean).join(" ") });
    }
  }
  return { ...run, role: "assistant", isRunning: true, heard: heard + events.length, phase, markdown, tool_results: [...steps.values()] };
}
