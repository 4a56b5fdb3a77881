// Ties the page together: the address says what is open, and each pane is read from the server in its own loop.

import { address, go, takeKey } from "./address.js";
import { CallError, call, view } from "./calls.js";
import { send, showComposer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { byId, element, moveByArrows, setText } from "./dom.js";
import { showEvents } from "./events.js";
import { poll } from "./poll.js";
import { onSignIn, readSite } from "./session.js";
import { forgetTasks, markOpenTask, onFilterChange, readTasks } from "./tasks.js";
import { showNoTimeline, showTimeline } from "./timeline.js";
import { showActors } from "./tree.js";

const NO_KEY =
  "Steps, tracebacks and retry are for whoever runs the agent. Open the link with the key that " +
  "a2a-actors serve printed. In Python, pass inspect_key= and add #key=… to this address.";

let site = null; // null while the server cannot be used
let conversation = null;
let place = ""; // the agent, tenant and caller that the panes show
let reported = ""; // how the open task stood when its timeline was read

// A production store is asked less often.
const pause = (milliseconds) => () => (site?.isOperator ? 3 : 1) * milliseconds;
const whileLive = (job) => async () => site && job(conversation);

function choose(group, name) {
  document.body.dataset[group] = name;
  for (const each of document.querySelectorAll(`button[data-${group}]`)) each.ariaPressed = each.dataset[group] === name;
}

function showOpenTask() {
  const open = conversation?.open;
  byId("send").disabled = true;
  if (site) showComposer(conversation);
  byId("cancel").hidden = !(open?.isWorking || open?.isAsking);
  showEvents(open);
}

function followAddress() {
  const { agent: prefix, tenant = "", task } = address();
  const agent = site.agents.find((each) => each.prefix === prefix) ?? site.agents[0];
  const [left, before] = [place, conversation];
  place = JSON.stringify([agent.prefix, tenant, site.caller]);
  if (place !== left) {
    forgetTasks();
    byId("tenant").value = tenant;
  }
  if (place !== left || (task ? !conversation.has(task) : conversation.open)) {
    conversation?.close();
    conversation = new Conversation(agent);
  }
  conversation.agent = agent;
  if (conversation !== before || conversation.open?.id !== task) {
    if (task) conversation.select(task);
    if (task) choose("pane", "chat");
    reported = "";
    showNoTimeline(task ? "" : "Open a task to see its turns and steps.");
    for (const id of ["refusal", "action-problem"]) setText(byId(id), "");
    markOpenTask();
    refresh();
  }
  showAgent(agent);
}

function showAgent(agent) {
  const choice = byId("agents");
  if (choice.length !== site.agents.length) {
    choice.replaceChildren(...site.agents.map(({ prefix }) => Object.assign(element("option", "", prefix || "/"), { value: prefix })));
  }
  choice.hidden = site.agents.length < 2;
  if (choice.value !== agent.prefix) choice.value = agent.prefix;
  document.title = `${agent.name} · ${site.isOperator ? "Console" : "Inspector"}`;
  document.body.classList.toggle("operator", Boolean(site.isOperator));
  if (site.isOperator) byId("chat").dataset.empty = "Choose a task from the list.";
  if (site.isOperator && !conversation.open) choose("pane", "tasks");
  for (const field of ["name", "description"]) setText(byId(field), agent[field]);
}

async function readTimeline({ agent, open }) {
  if (!open) return;
  if (!site.hasKey) return showNoTimeline(NO_KEY);
  // A step leaves no event, so a working task is read again even if it has none that is new.
  const stood = `${open.id} ${open.state} ${open.events.length}`;
  if (stood === reported && !open.isWorking) return;
  try {
    const report = await view(agent, "report", { task: open.id });
    if (open !== conversation.open) return;
    showTimeline(report, retry);
    reported = stood;
  } catch (error) {
    if (!(error instanceof CallError)) throw error;
    if (error.status && open === conversation.open) showNoTimeline(error.message);
  }
}

async function readActors({ agent }) {
  if (document.body.dataset.tab !== "actors") return;
  const trees = await Promise.allSettled([view(agent, "actors")]);
  showActors(byId("tree"), trees.flatMap((each) => each.value ?? []), (task) => go({ task }));
}

function goToOwnTask(from, task) {
  if (from !== conversation) return;
  conversation.add(task);
  if (task !== address().task) go({ task });
  refresh();
}

async function act(question, action) {
  const from = conversation;
  if (!site || (site.isOperator && !confirm(question))) return;
  try {
    setText(byId("action-problem"), "");
    goToOwnTask(from, (await action(from.agent, from.open.id)).id);
  } catch (error) {
    if (!(error instanceof CallError)) throw error;
    setText(byId("action-problem"), error.message);
  }
}

function retry(from) {
  act("Run this task again, as its caller?", (agent, task) => view(agent, "retry", { task, ...(from && { from }) }, "POST"));
}

function cancel() {
  act("Cancel this caller's task?", (agent, id) =>
    site.isOperator ? view(agent, "cancel", { task: id }, "POST") : call(agent, "CancelTask", { id }),
  );
}

takeKey();
const refreshSite = poll(async () => {
  const wasLive = Boolean(site);
  if ((site = await readSite())) followAddress();
  if (site && !wasLive) refresh();
  showOpenTask();
}, pause(1000));
const refreshTasks = poll(whileLive(({ agent }) => readTasks(agent, site.isOperator)), pause(1000));
const refreshTimeline = poll(whileLive(readTimeline), pause(1000));
const refreshActors = poll(whileLive(readActors), pause(500));
const refreshConversation = poll(
  whileLive(async (own) => {
    const before = own.open?.state;
    await own.read();
    showOpenTask();
    if (own.open?.state !== before) for (const wake of [refreshTasks, refreshTimeline]) wake();
  }),
  () => pause(conversation?.isBusy ? 100 : 1000)(),
);

function refresh() {
  for (const wake of [refreshConversation, refreshTasks, refreshTimeline, refreshActors]) wake();
}

addEventListener("hashchange", () => {
  takeKey();
  if (site) followAddress();
  showOpenTask();
  refreshSite();
});
document.addEventListener("visibilitychange", refreshSite);
onSignIn(refreshSite);
onFilterChange(refreshTasks);
moveByArrows(byId("tree"));
for (const group of ["pane", "tab"]) {
  choose(group, document.body.dataset[group]);
  for (const each of document.querySelectorAll(`button[data-${group}]`)) {
    each.addEventListener("click", () => {
      choose(group, each.dataset[group]);
      refreshActors();
    });
  }
}
byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  const from = conversation;
  const task = site && (await send(from));
  if (task) goToOwnTask(from, task);
  showOpenTask();
});
byId("tasks").addEventListener("click", ({ target }) => target.closest("a") && choose("pane", "chat"));
byId("agents").addEventListener("change", ({ target }) => go({ agent: target.value, task: "" }));
byId("tenant").addEventListener("change", ({ target }) => site?.isOperator || go({ tenant: target.value, task: "" }));
byId("markdown").addEventListener("change", () => conversation?.redraw());
byId("fresh").addEventListener("click", () => go({ task: "" }));
byId("retry").addEventListener("click", () => retry());
byId("cancel").addEventListener("click", cancel);
