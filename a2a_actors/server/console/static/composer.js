// The message box. A message answers the open task if that asks, steers it if it works, and else starts a task.

import { CallError, call, parseData, upload } from "./calls.js";
import { button, byId, element, setText } from "./dom.js";

let files = [];
let isSending = false;
let unconfirmed = null; // the last send that failed, which may have run all the same

export function showComposer({ agent, open }) {
  const steers = Boolean(open?.isWorking && agent.hasInbox);
  const mustWait = Boolean(open && (!open.state || (open.isWorking && !steers)));
  byId("send").disabled = isSending || mustWait;
  setText(byId("send"), steers ? "Steer" : "Send");
  byId("text").placeholder = steers ? "Steer the running turn" : open?.isAsking ? "Your answer" : "Message";
}

function setFiles(chosen) {
  files = chosen;
  const chip = (file) => {
    const remove = button("×", () => setFiles(files.filter((each) => each !== file)));
    remove.ariaLabel = `Remove ${file.name}`;
    return element("span", "chip", element("span", "filename", file.name), remove);
  };
  byId("attached").replaceChildren(...files.map(chip));
}

function inlinePart(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ raw: reader.result.split(",").at(-1), filename: file.name, mediaType: file.type || undefined });
    reader.onerror = () => reject(new CallError(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

async function partsOf(agent, text) {
  const parts = text.trim() ? [byId("as-data").checked ? { data: parseData(text) } : { text }] : [];
  let room = agent.maxRequestSize / 2; // which leaves enough for base64 and the text
  for (const file of files) {
    const fits = file.size <= room;
    if (fits) room -= file.size;
    parts.push(await (fits ? inlinePart(file) : upload(agent, file)));
  }
  return parts;
}

// Returns the task's id, or nothing if the message stays in the box.
export async function send(conversation) {
  const { agent, open, contextId } = conversation;
  const text = byId("text").value;
  if (byId("send").disabled || !(text.trim() || files.length)) return;
  const [taskId, steers] = [open?.isAsking || open?.isWorking ? open.id : undefined, open?.isWorking];
  isSending = byId("send").disabled = true;
  try {
    const message = { role: "ROLE_USER", contextId, taskId, parts: await partsOf(agent, text) };
    const content = JSON.stringify(message);
    if (unconfirmed?.content !== content) unconfirmed = { content, id: crypto.randomUUID() };
    message.messageId = unconfirmed.id;
    const params = { message, configuration: { returnImmediately: true, historyLength: 0 } };
    const { task } = await call(agent, "SendMessage", params, { "Idempotency-Key": unconfirmed.id });
    unconfirmed = null;
    if (steers) open.expect(message);
    byId("text").value = byId("text").value.replace(text, ""); // What was typed meanwhile stays.
    setFiles([]);
    setText(byId("refusal"), "");
    return task.id;
  } catch (error) {
    if (!(error instanceof CallError || error instanceof SyntaxError)) throw error;
    setText(byId("refusal"), error instanceof SyntaxError ? `This is not JSON: ${error.message}` : error.message);
  } finally {
    isSending = false;
  }
}

byId("text").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
});
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  setFiles([...files, ...target.files]);
  target.value = "";
});
