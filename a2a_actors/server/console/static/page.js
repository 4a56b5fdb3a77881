// Ties the page together: one conversation with one agent, one watched task, and the polled actor tree.

import { call, fetchActors, stream, useToken } from "./calls.js";
import { byId, element, following, setBadge, showId } from "./dom.js";
import { Answer, EventList } from "./task.js";
import { showActors } from "./tree.js";

const POLL_INTERVAL = 500;

let agent = null;
let contextId = "";
let answer = null; // the latest
let chatting = new AbortController();
let watching = new AbortController();
let needsToken = false;

function showControls() {
  byId("send").disabled = !agent || Boolean(answer?.isWorking);
  byId("cancel").disabled = !(answer?.taskId && (answer.isWorking || answer.isAsking));
  byId("text").placeholder = answer?.isAsking ? "Your answer" : "Message";
  if (byId("context").title !== contextId) showId(byId("context"), contextId, "context");
}

function partOf(text) {
  if (!byId("as-data").checked) return JSON.stringify({ text });
  JSON.parse(text);
  return `{"data":${text}}`;
}

async function send(text) {
  const chat = byId("chat");
  const asking = answer?.isAsking ? answer : null;
  let part;
  try {
    part = partOf(text);
  } catch (error) {
    byId("text").setCustomValidity(`This is not JSON: ${error.message}`);
    byId("text").reportValidity();
    return;
  }
  const fields = JSON.stringify({ messageId: crypto.randomUUID(), role: "ROLE_USER", contextId, taskId: asking?.taskId });
  const params = `{"message":${fields.slice(0, -1)},"parts":[${part}]}}`;
  const own = (answer = new Answer());
  const { signal } = chatting;
  watching.abort();
  const events = asking && EventList.current?.taskId === asking.taskId ? EventList.current : new EventList();
  byId("text").value = "";
  chat.append(element("div", "bubble user", text), own.node);
  chat.scrollTop = chat.scrollHeight;
  showControls();
  try {
    for await (const batch of stream(agent, "SendStreamingMessage", params, signal)) {
      following(chat, () => batch.forEach(({ event }) => own.take(event)));
      events.add(batch);
      contextId = own.contextId;
      showControls();
    }
    if (own.isWorking) throw new Error("The stream ended before the task did.");
  } catch (error) {
    if (signal.aborted) return;
    following(chat, () => own.lose(error.message));
    if (!own.taskId) {
      byId("text").value ||= text;
      if (asking) await resumeAsking(asking);
    }
  }
  showControls();
}

// An answer was refused. Its question may still stand, or may have timed out meanwhile.
async function resumeAsking(asking) {
  answer = asking;
  await call(agent, "GetTask", JSON.stringify({ id: asking.taskId, historyLength: 0 })).then(
    (task) => asking.show(task.status),
    () => {}, // the refusal is on the page already
  );
}

async function cancel() {
  const own = answer;
  try {
    const task = await call(agent, "CancelTask", JSON.stringify({ id: own.taskId }));
    if (own.isAsking) own.show(task.status); // a working task's stream says so itself
  } catch (error) {
    own.report(error.message);
  }
  showControls();
}

async function watch(taskId) {
  watching.abort();
  const { signal } = (watching = new AbortController());
  const events = new EventList();
  try {
    for await (const batch of stream(agent, "SubscribeToTask", JSON.stringify({ id: taskId }), signal)) {
      events.add(batch);
    }
  } catch (error) {
    if (!signal.aborted) events.report(error.message);
  }
}

function startAfresh() {
  chatting.abort();
  watching.abort();
  chatting = new AbortController();
  contextId = "";
  answer = null;
  new EventList();
  byId("chat").replaceChildren();
  showControls();
}

function showAgents(agents) {
  const choice = byId("agents");
  if (choice.length !== agents.length) {
    choice.replaceChildren(...agents.map((each) => element("option", "", each.prefix || "/")));
    choice.hidden = agents.length < 2;
  }
  agent = agents[choice.selectedIndex];
  document.title = `${agent.name} · Inspector`;
  for (const field of ["name", "description"]) {
    if (byId(field).textContent !== agent[field]) byId(field).textContent = agent[field];
  }
  showActors(byId("tree"), [agent.tree], watch);
}

async function refresh() {
  let state = "offline";
  try {
    const response = await fetchActors();
    needsToken = response.status === 401 || response.status === 403;
    if (response.ok) showAgents(await response.json());
    if (response.ok || needsToken) state = needsToken ? "token required" : "live";
  } catch (error) {
    if (!(error instanceof TypeError)) throw error; // which is how fetch fails
  }
  if (state !== "live") byId("tree").replaceChildren();
  if (byId("link").textContent !== state) setBadge(byId("link"), state);
  byId("login").hidden = !needsToken;
  showControls();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!byId("send").disabled && byId("text").value.trim()) send(byId("text").value);
});
byId("text").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
});
byId("composer").addEventListener("input", () => byId("text").setCustomValidity(""));
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  useToken(byId("token").value);
  byId("token").value = "";
  refresh();
});
byId("agents").addEventListener("change", () => {
  agent = null;
  startAfresh();
  refresh();
});
byId("cancel").addEventListener("click", cancel);
byId("fresh").addEventListener("click", startAfresh);

while (true) {
  if (!needsToken && !document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL));
}
