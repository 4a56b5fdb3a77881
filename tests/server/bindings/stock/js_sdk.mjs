// Runs where @a2a-js/sdk is installed, with URL TOKEN TRANSPORT. Prints what its stock client saw, as JSON.

import { Message, TaskState } from "@a2a-js/sdk";
import { ClientFactory, ClientFactoryOptions } from "@a2a-js/sdk/client";

const [url, token, transport] = process.argv.slice(-3);
const factory = new ClientFactory(
  ClientFactoryOptions.createFrom(ClientFactoryOptions.default, { preferredTransports: [transport] }),
);
const client = await factory.createFromUrl(url);
const options = { serviceParameters: { Authorization: `Bearer ${token}` } };
const nameOf = (state) => TaskState[state].replace("TASK_STATE_", "").replace("_", "-").toLowerCase();

async function say(text, taskId) {
  const message = Message.fromJSON({ messageId: text, role: "ROLE_USER", parts: [{ text }], taskId });
  const seen = { text: "" };
  for await (const { payload } of client.sendMessageStream({ message }, options)) {
    if (payload.$case === "task") seen.id = payload.value.id;
    if (payload.$case === "statusUpdate") seen.state = nameOf(payload.value.status.state);
    if (payload.$case === "artifactUpdate") seen.text += payload.value.artifact.parts[0].content.value;
  }
  return seen;
}

const asked = await say("ask");
const done = await say("stream 3", asked.id);
const canceled = await client.cancelTask({ id: (await say("ask")).id }, options);
const states = [asked.state, done.state, nameOf(canceled.status.state)];
console.log(JSON.stringify({ states, text: done.text, transport: client.transport.protocolName }));
