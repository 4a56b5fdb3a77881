// Whatever an agent or a caller wrote reaches the page only as text nodes, through `element` or `append`.

export const byId = (id) => document.getElementById(id);

// Children that are false, null or undefined are left out.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

export function button(label, onClick, className = "") {
  return Object.assign(element("button", className, label), { type: "button", onclick: onClick });
}

// Writing the same text again would undo the reader's selection.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
  return node;
}

// Ids that were made at about the same time begin alike, so it is their end that tells them apart.
export function showId(node, id, noun = "") {
  node.title = id;
  return setText(node, id && `${noun} ${/^[\da-f-]{36}$/.test(id) ? `…${id.slice(-8)}` : id}`.trim());
}

export const stateName = (state) => state.replace("TASK_STATE_", "").toLowerCase().replace("_", "-");

export const setBadge = (badge, state) => setText(badge, (badge.dataset.state = state));

export const badge = (state) => setBadge(element("span", "badge"), state);

export function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m ${String(Math.floor(seconds % 60)).padStart(2, "0")}s`;
  return seconds < 86400 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(1)} d`;
}

export function clock(time) {
  const date = new Date(time);
  const day = date.toDateString() === new Date().toDateString() ? {} : { dateStyle: "short" };
  return date.toLocaleString(undefined, { ...day, timeStyle: "medium", hourCycle: "h23" });
}

// Changes a list, and follows its end unless the reader has scrolled away from there.
// `grown` is by how many pixels it has grown already.
export function following(list, change, grown = 0) {
  const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40 + grown;
  change();
  if (isAtEnd) list.scrollTop = list.scrollHeight;
}

// Makes these the children. Those that are in place stay untouched, and so keep focus and selection.
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let place = parent.firstElementChild;
  for (const node of nodes) {
    if (node === place) place = place.nextElementSibling;
    else parent.insertBefore(node, place);
  }
}

// A long list is one stop of the Tab key. Its rows, which have a tabindex of -1, are reached by the arrow keys.
export function moveByArrows(list) {
  list.tabIndex = 0;
  list.addEventListener("keydown", (event) => {
    const rows = [...list.querySelectorAll('[tabindex="-1"]')];
    const at = rows.indexOf(document.activeElement);
    const to = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: rows.length - 1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    rows[to]?.focus();
  });
}
