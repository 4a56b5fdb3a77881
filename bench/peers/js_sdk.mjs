// The agent of bench/probe.py on @a2a-js/sdk and express: node js_sdk.mjs --port N [--push]

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";

import { AgentCard, Role, TaskState } from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { UserBuilder, agentCardHandler, jsonRpcHandler } from "@a2a-js/sdk/server/express";
import express from "express";

const { values: options } = parseArgs({
  options: {
    port: { type: "string" },
    store: { type: "string", default: "memory" },
    push: { type: "boolean", default: false },
  },
});
if (options.store !== "memory") throw new Error("this peer has only the memory store");

const textPart = (value) => ({ content: { $case: "text", value }, filename: "", mediaType: "" });
const unixMicroseconds = () => Math.round((performance.timeOrigin + performance.now()) * 1000);
const statusOf = (state, message) => ({ state, message, timestamp: new Date().toISOString() });

async function execute({ taskId, contextId, task, userMessage }, bus) {
  const artifactId = randomUUID();
  const report = (state, message) =>
    bus.publish(AgentEvent.statusUpdate({ taskId, contextId, status: statusOf(state, message) }));
  const write = (parts, append, lastChunk) => {
    const artifact = { artifactId, name: "", description: "", parts };
    bus.publish(AgentEvent.artifactUpdate({ taskId, contextId, artifact, append, lastChunk }));
  };

  // The SDK wants every turn to open with the task.
  const status = statusOf(TaskState.TASK_STATE_SUBMITTED);
  bus.publish(AgentEvent.task({ id: taskId, contextId, artifacts: [], history: [userMessage], ...task, status }));

  const line = userMessage.parts.find((part) => part.content?.$case === "text")?.content.value ?? "";
  const [command, ...words] = line.split(" ");
  switch (command) {
    case "echo":
      write([textPart(words.join(" "))], false, true);
      break;
    case "stream": {
      const [chunks, gap = 0, delay = 0, pad = 0] = words.map(Number);
      const padding = "x".repeat(pad);
      report(TaskState.TASK_STATE_WORKING);
      if (delay) await sleep(delay);
      for (let index = 0; index < chunks; index++) {
        write([textPart(`#${index}@${unixMicroseconds()} ${padding}`)], index > 0, index === chunks - 1);
        if (gap) await sleep(gap);
      }
      break;
    }
    case "sleep":
      report(TaskState.TASK_STATE_WORKING);
      await sleep(Number(words[0]));
      break;
    case "ask": {
      const parts = [textPart("next?")];
      const question = { messageId: randomUUID(), taskId, contextId, role: Role.ROLE_AGENT, parts };
      report(TaskState.TASK_STATE_INPUT_REQUIRED, question);
      return;
    }
    case "mirror":
      write(userMessage.parts, false, true);
      break;
    case "quit":
      report(TaskState.TASK_STATE_WORKING);
      break;
    case "crash":
      throw new Error("secret-detail");
    default:
      throw new Error(`unknown command ${JSON.stringify(command)}`);
  }
  report(TaskState.TASK_STATE_COMPLETED);
}

async function cancelTask(taskId, bus) {
  bus.publish(AgentEvent.statusUpdate({ taskId, contextId: "", status: statusOf(TaskState.TASK_STATE_CANCELED) }));
}

const card = AgentCard.fromJSON({
  name: "Probe",
  description: "Does what each message commands",
  version: "1",
  supportedInterfaces: [
    { url: `http://127.0.0.1:${options.port}/`, protocolBinding: "JSONRPC", protocolVersion: "1.0" },
  ],
  capabilities: { streaming: true, pushNotifications: options.push },
  defaultInputModes: ["*/*"],
  defaultOutputModes: ["text/plain"],
  skills: [{ id: "probe", name: "Probe", description: "Runs a command", tags: ["benchmark"] }],
});
const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), { execute, cancelTask });

const app = express().disable("etag").disable("x-powered-by");
app.use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }));
// The SDK's own body parser stops at express's default of 100 kB, and leaves a parsed body alone.
app.use(express.json({ limit: "16mb" }));
app.use(jsonRpcHandler({ requestHandler, userBuilder: UserBuilder.noAuthentication }));
app.listen({ host: "127.0.0.1", port: Number(options.port), backlog: 4096 }).keepAliveTimeout = 75_000;
