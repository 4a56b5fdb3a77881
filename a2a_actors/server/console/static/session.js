// The header: whether the server answers, as whom the page acts, and the form for a token.

import { CallError, describeSite } from "./calls.js";
import { byId, setBadge, setText } from "./dom.js";

const LONGEST_SILENCE = 4000;

let isRefused = false; // Wrong tokens count against a limit, so a refused one is not tried again.

function show(state, problem) {
  setBadge(byId("link"), state);
  setText(byId("problem"), problem);
  document.body.classList.toggle("stale", state !== "live");
}

// Returns nothing unless the server can be used.
export async function readSite() {
  if (isRefused) return null;
  const token = sessionStorage.getItem("token");
  try {
    const site = await describeSite(LONGEST_SILENCE);
    show("live", "");
    byId("who").hidden = !site.authenticates;
    setText(byId("caller"), site.caller || "anonymous");
    return site;
  } catch (error) {
    if (!(error instanceof CallError)) throw error;
    isRefused = error.status === 401 && token === sessionStorage.getItem("token");
    if (isRefused) {
      show("token required", token ? `The token was refused: ${error.message}` : "");
      byId("who").hidden = true;
      byId("login").hidden = false;
    } else if (error.status) show("refused", error.message);
    else show("offline", `${error.message} The page goes on trying.`);
    return null;
  }
}

export function onSignIn(restart) {
  byId("change").addEventListener("click", () => {
    byId("login").hidden = !byId("login").hidden;
    byId("token").focus();
  });
  byId("login").addEventListener("submit", (event) => {
    event.preventDefault();
    const token = byId("token").value.trim().replace(/^bearer\s+/i, "");
    const [stray] = token.match(/[^ -~]/u) ?? [];
    setText(byId("token-problem"), stray ? `A token cannot hold the character ${stray}. Paste it without quotes.` : "");
    if (stray) return;
    sessionStorage.setItem("token", token);
    byId("token").value = "";
    byId("login").hidden = true;
    isRefused = false;
    restart();
  });
}
