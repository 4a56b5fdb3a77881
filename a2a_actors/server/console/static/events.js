// The open task's events. The latest are drawn, and earlier ones on request.

import { badge, byId, clock, element, following, moveByArrows, setText, stateName } from "./dom.js";
import { json, summaryOf } from "./parts.js";

const PAGE = 500;
const LONGEST_SUMMARY = 120;

const list = byId("events");
let shown = { task: null, most: PAGE, first: 0, end: 0 };

function row({ event, received }, index) {
  const { status, artifact } = event.statusUpdate ?? event.artifactUpdate;
  const text = summaryOf((artifact ?? status.message ?? received)?.parts ?? [], LONGEST_SUMMARY);
  const summary = element(
    "summary",
    "",
    element("span", "number", index + 1),
    status ? badge(stateName(status.state)) : element("span", "type", "artifact"),
    element("span", "summary", artifact ? JSON.stringify(text) : text),
    status && element("span", "time", clock(status.timestamp)),
  );
  summary.tabIndex = -1;
  const made = element("details", "", summary);
  made.addEventListener("toggle", () => made.append(...[received, event].filter(Boolean).map((each) => json(each))), { once: true });
  return made;
}

export function showEvents(task) {
  if (task !== shown.task) {
    shown = { task, most: PAGE, first: 0, end: 0 };
    list.replaceChildren();
  }
  const events = task?.events ?? [];
  const rows = (start, end) => events.slice(start, end).map((each, offset) => row(each, start + offset));
  const first = Math.max(events.length - shown.most, 0);
  if (first !== shown.first || events.length !== shown.end) {
    following(list, () => {
      for (let gone = shown.first; gone < Math.min(first, shown.end); gone++) list.firstChild.remove();
      list.prepend(...rows(first, shown.first));
      list.append(...rows(Math.max(first, shown.end), events.length));
    });
    Object.assign(shown, { first, end: events.length });
  }
  byId("earlier").hidden = !first;
  setText(byId("earlier"), `Show earlier events (${first.toLocaleString("en")})`);
}

moveByArrows(list);
byId("earlier").addEventListener("click", () => {
  shown.most += Math.min(shown.most, 10 * PAGE);
  showEvents(shown.task);
  list.scrollTop = 0;
});
