// Drives AG-UI's official client against the URL given, and prints what it made of each run.
const { HttpAgent, buildResumeArray } = require("@ag-ui/client");

async function main() {
  const agent = new HttpAgent({ url: process.argv[2], threadId: "t", headers: { "x-user": "ada" } });
  const runs = [];
  async function run(content, parameters = {}) {
    if (content) agent.addMessage({ id: `m${runs.length}`, role: "user", content });
    const seen = { steps: [] };
    const { newMessages } = await agent.runAgent(parameters, {
      onStepFinishedEvent: ({ event }) => void seen.steps.push(event.stepName),
      onRunFinishedEvent: ({ outcome }) => void (seen.outcome = outcome),
      onRunErrorEvent: ({ event }) => void (seen.outcome = `error ${event.code}`),
    });
    runs.push({ ...seen, messages: newMessages });
  }
  const answer = (response) => ({
    resume: buildResumeArray(
      agent.pendingInterrupts,
      Object.fromEntries(agent.pendingInterrupts.map(({ id }) => [id, response])),
    ),
  });
  await run("Read it and send it");
  await run(null, answer({ status: "resolved", payload: { approved: true } }));
  await run("Once more");
  await run("No, do this instead", answer({ status: "cancelled" }));
  console.log(JSON.stringify({ runs, messages: agent.messages }));
}

main();
