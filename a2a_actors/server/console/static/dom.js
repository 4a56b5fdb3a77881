// Whatever an agent or a caller wrote reaches the page only as text nodes, through `element` or `append`.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Ids that were made at about the same time begin alike, so it is their end that tells them apart.
export function showId(node, id, noun = "") {
  node.textContent = id && `${noun} ${/^[\da-f-]{36}$/.test(id) ? `…${id.slice(-8)}` : id}`.trim();
  node.title = id;
  return node;
}

export function setBadge(badge, state) {
  badge.textContent = badge.dataset.state = state;
  return badge;
}

export const badge = (state) => setBadge(element("span", "badge"), state);

// Changes a list, and follows its end unless the reader has scrolled away from there.
export function following(list, change) {
  const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
  change();
  if (isAtEnd) list.scrollTop = list.scrollHeight;
}
