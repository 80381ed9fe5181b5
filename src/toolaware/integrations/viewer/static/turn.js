// One turn, from its audit events.
import { load } from "./api.js";
import { $, address, announce, badge, block, cost, count, duration, fold, h, json, table, time, tone, words } from "./dom.js";

export async function showTurn(id, step) {
  $("#turn h2 code").textContent = id;
  $("#to-its-chat").hidden = true;
  await load($("#record"), `turn/?${new URLSearchParams({ correlation_id: id })}`, render);
  if (step) openStep(step);
}

function openStep(id) {
  const row = [...$("#record").querySelectorAll("details.step")].findLast((each) => each.dataset.step === id);
  if (!row) return;
  row.open = true;
  row.querySelector("summary").focus();
}

function render({ events, spans, causes, asked, chat }) {
  const of = (...kinds) => events.filter((event) => kinds.includes(event.kind));
  const start = of("turn_started")[0]?.data ?? {};
  const end = of("turn_paused", "turn_resumed", "turn_recovered", "turn_finished").at(-1)?.data ?? {};
  const rating = of("rating").at(-1)?.data;
  const facts = {
    Status: badge(end.status ?? "unfinished"),
    User: events[0].user_id,
    Agent: start.agent?.id,
    Conversation: start.conversation_id && h("a", { href: address({ conversation_id: start.conversation_id }) }, start.conversation_id),
    Started: time(events[0].at),
    Time: end.usage && duration(end.elapsed_ms),
    Tokens: end.usage && `${count(end.usage.input_tokens)} in, ${count(end.usage.output_tokens)} out`,
    Cost: end.usage && cost(end.usage.cost_usd),
    Rating: rating && `${rating.rating} ${rating.comment}`,
  };
  Object.assign($("#to-its-chat"), { hidden: !chat, href: address({ chat, turn: events[0].correlation_id }) });
  announce(`Turn loaded: ${words(end.status ?? "unfinished")}`);
  return [
    asked.length && h("section.problem.wait", { "aria-label": "Why it asked" }, asked.map((ask) => why(ask, events[0].correlation_id))),
    causes.length && h(`section.problem.${end.status === "completed" ? "warn" : tone(end.status)}`, { "aria-label": "What went wrong" },
      causes.map(({ subject, code, reason }) => h("p", h("code", subject), " ", h(`span.badge.${tone(code)}`, code), " ", reason))),
    h("div.panel",
      h("dl.facts", Object.entries(facts).map(([name, value]) => value && h("div", h("dt", name), h("dd", value)))),
      h("dl.exchange", h("dt", "Message"), h("dd", start.message),
        h("dt", "Reply"), h("dd", end.reply ?? "None yet. The turn is still running, or its process ended."))),
    section("Waterfall", spans.length && waterfall(spans, events), "Open a row for its prompt, response or result."),
    section("Plan", plan(of("phase_finished"))),
    section("Verdicts", verdicts(of("guard", "validation"))),
    section("Tokens and cost", usage(Object.entries(end.usage?.phases ?? {}))),
    section("Audit", h("div.panel", events.map((event) =>
      fold("details.event", [h("span.muted", `${event.seq}`), event.kind, h("span.muted", event.phase)],
        () => block(event.at, event.data))))),
  ];
}

const why = ({ step_id, tool_id, reason, by, sources }, turn) => h("div",
  h("p", h("code", `${step_id} ${tool_id}`), " ", h("span.badge.wait", by ? `asked the role ${by}` : "asked the user"), " ", reason),
  sources.length && h("ul", sources.map((each) => source(each, turn))));

function source({ name, step_id, turn, is_earlier, arguments: names, advice }, own) {
  const where = is_earlier ? turn : step_id && own, text = is_earlier ? `${name}, in an earlier turn` : name;
  const href = address({ turn: where, step: step_id });
  const onclick = () => location.hash === href && openStep(step_id);  // the address stays, but the row may be closed
  return h("li", "Source: ", where ? h("a", { href, onclick }, text) : text,
    names.length && [", referred to by ", names.map((each, at) => [at && ", ", h("code", each)])],
    advice && h("p", advice));
}

const distrust = (untrusted) =>
  untrusted && h("span.badge.warn", { title: untrusted === true ? "All of this result" : untrusted.join(", ") },
    untrusted === true ? "untrusted" : "untrusted fields");

const section = (title, content, hint) =>
  content && h("section", { "aria-label": title }, h("div.bar", h("h3", title), h("span.muted", hint)), content);

function waterfall(spans, events) {
  const whole = Math.max(...spans.map((span) => span.end)) || 1;
  return h("div.panel", spans.map((span) => {
    const bar = h("i");
    bar.style.left = `${(100 * span.start) / whole}%`;
    bar.style.width = `${(100 * (span.end - span.start)) / whole}%`;
    const own = events.filter((event) => span.seqs.includes(event.seq));
    const row = fold(`details.span.${span.kind}.${tone(span.outcome)}`, [
      h("span.name", span.kind === "model" && h("span.muted", "model "), span.name, " ",
        span.outcome !== "ok" && badge(span.outcome), distrust(span.untrusted)),
      h("span.track", bar),
      h("span.figure", span.kind === "pause" ? time(own[0].at) : duration(span.end - span.start)),
    ], () => own.map(({ kind, data }) => DETAILS[kind]?.(data) ?? block(words(kind), data)));
    if (span.result_of) row.dataset.step = span.result_of;
    return row;
  }));
}

const DETAILS = {
  phase_finished: (data) => (data.output ? block("Output", data.output) : h("p.muted", "It records no output.")),
  model_request: ({ system, messages }) => {
    const blocks = messages.map((message) => block(`Prompt: ${message.role}`, message.content));
    const last = blocks.pop();
    const earlier = blocks.length && fold("details.card", `Prompt: earlier messages (${blocks.length})`, () => blocks);
    return [system && block("Prompt: system", system), earlier, last];
  },
  model_response: (data) => [
    data.text && block("Response", data.text),
    data.tool_calls.map((call) => block(`Response: call of ${call.name}`, call.arguments)),
    h("p.muted", `${data.model}: ${count(data.input_tokens)} tokens in, ${count(data.output_tokens)} out, `,
      `cost ${cost(data.cost_usd)}, finish ${data.finish}`),
  ],
  tool_started: (data) => block("Arguments", data.args),
  tool_finished: (data) => [
    !data.attempts && block("Planned arguments", data.args),
    data.success ? block(data.result_cut ? "Result, cut" : "Result", data.result) : block("Error", data.error),
    !data.untrusted && data.untrusted_fields?.length && block("Untrusted fields", data.untrusted_fields.join(", ")),
    data.detail && block("Cause", data.detail),
  ],
};

function plan(phases) {
  const outputs = (phase) => phases.filter((e) => e.phase === phase && e.data.output).map((e) => e.data.output);
  const [decision] = outputs("router");
  const steps = outputs("selector").flatMap((round) => round.plan_steps);
  return decision && [
    h("p", h("b", decision.needs_tools ? "Tools needed. " : "No tools needed. "), decision.high_level_goal,
      decision.rationale && h("span.muted", ` (${decision.rationale})`)),
    steps.length && table("Steps", ["Step", "Tool", "Arguments", "Why"],
      steps.map((step) => [step.id, h("code", step.tool_id), h("code", json(step.args, 1)), step.why])),
    outputs("selector").flatMap((round) => round.inputs_needed).map((need) =>
      h("p", badge("needs_input"), " ", h("code", `${need.tool_id}: ${need.arg}`), " ", need.question)),
  ];
}

const verdicts = (events) => events.length && table("Verdicts", ["Check", "Of", "Verdict", "Reason"],
  events.map(({ phase, data: { guard, verdict, step_id, tool_id, screen, sources, ...rest } }) => [
    words(guard ?? "model output"),
    h("code", step_id ? `${step_id} ${tool_id ?? ""}` : (screen ?? phase ?? "turn")),
    badge(verdict),
    guard === "check" && verdict === "refuse" && !rest.error ? "the gate's check did not pass these arguments" :
    Object.entries(rest).filter(([, value]) => value !== null && value?.length !== 0).map(([name, value]) =>
      h("div", name !== "reason" && h("span.muted", `${words(name)}: `),
        [value].flat().map((item) => (typeof item === "string" ? item : json(item, 0))).join("; "))),
  ]));

const usage = (phases) => phases.length && table("Usage", ["Phase", "Model", "#Calls", "#In", "#Out", "#Cost"],
  phases.map(([phase, used]) =>
    [phase, used.model, ...[used.calls, used.input_tokens, used.output_tokens].map(count), cost(used.cost_usd)]));
