// The address bar names what is open, as in #task=ID&agent=/second&tenant=acme. It never keeps the key.

export const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const linkTo = (changes) =>
  `#${new URLSearchParams(Object.entries({ ...address(), ...changes }).filter(([, value]) => value))}`;

// Unlike an assignment to `location`, this tells the page before it returns.
export function go(changes) {
  history.pushState(null, "", linkTo(changes));
  dispatchEvent(new Event("hashchange"));
}

export function takeKey() {
  const { key } = address();
  if (!key) return;
  if (/^[ -~]+$/.test(key)) localStorage.setItem("key", key);
  history.replaceState(null, "", linkTo({ key: "" }));
}
