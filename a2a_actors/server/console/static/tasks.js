// The list of tasks, with its filters.

import { address, go, linkTo } from "./address.js";
import { CallError, view } from "./calls.js";
import { arrange, badge, byId, clock, element, moveByArrows, setText, showId, stateName } from "./dom.js";

const list = byId("tasks");
let rows = new Map(); // by their JSON, so that one that has not changed keeps its element
let pages = []; // the tokens that led to the page that is shown
let nextPage = "";

export function waitOf({ waitsFor, stuck, wakesAt }) {
  return waitsFor && `waits for ${waitsFor}${stuck ? ` (${stuck})` : wakesAt ? ` until ${clock(wakesAt)}` : ""}`;
}

function newRow(task, isOperator) {
  const owner = isOperator && [task.tenant, task.caller || "anonymous"].filter(Boolean).join(" / ");
  const row = element(
    "a",
    "row",
    element("span", "line", badge(stateName(task.state)), showId(element("span", "id"), task.id), element("span", "time", clock(task.since))),
    owner && element("span", "summary owner", owner),
    task.statusText && element("span", "summary", task.statusText),
    element("span", `summary ${task.stuck ? "problem" : "note"}`, [waitOf(task), task.replica && `on ${task.replica}`].filter(Boolean).join(" ")),
  );
  row.dataset.task = task.id;
  row.tabIndex = -1;
  return row;
}

function query() {
  const filters = [...new FormData(byId("filters"))].filter(([, value]) => value);
  return Object.fromEntries(pages.length ? [...filters, ["page", pages.at(-1)]] : filters);
}

export function markOpenTask() {
  for (const row of list.children) {
    row.href = linkTo({ task: row.dataset.task });
    row.ariaCurrent = row.dataset.task === address().task ? "true" : null;
  }
}

export async function readTasks(agent, isOperator) {
  const asked = query();
  let [page, problem] = [{ tasks: [] }, ""];
  try {
    page = await view(agent, "tasks", asked);
  } catch (error) {
    if (!(error instanceof CallError)) throw error;
    if (!error.status) return; // The header says so, and the rows are still the latest that is known.
    problem = error.message;
  }
  if (JSON.stringify(asked) !== JSON.stringify(query())) return;
  const keyed = page.tasks.map((task) => [JSON.stringify({ ...task, wakesAt: task.wakesAt?.slice(0, 16) }), task]);
  rows = new Map(keyed.map(([key, task]) => [key, rows.get(key) ?? newRow(task, isOperator)]));
  arrange(list, [...rows.values()]);
  markOpenTask();
  nextPage = page.nextPageToken;
  setText(byId("tasks-problem"), problem);
  byId("older").disabled = !nextPage;
  byId("newer").disabled = !pages.length;
  byId("paging").hidden = !(nextPage || pages.length);
}

export function forgetTasks() {
  pages = [];
  list.replaceChildren();
}

export function onFilterChange(refresh) {
  const turnTo = (tokens) => {
    pages = tokens;
    byId("older").disabled = true;
    refresh();
  };
  byId("filters").addEventListener("input", () => turnTo([]));
  byId("filters").addEventListener("submit", (event) => event.preventDefault());
  byId("older").addEventListener("click", () => turnTo([...pages, nextPage]));
  byId("newer").addEventListener("click", () => turnTo(pages.slice(0, -1)));
}

moveByArrows(list);
byId("find").addEventListener("change", ({ target }) => {
  if (target.value.trim()) go({ task: target.value.trim() });
  target.value = "";
});
