// Requests to the server: the console's own views, and A2A's JSON-RPC binding for what a caller may do.

import { address } from "./address.js";

const LONGEST_WAIT = 30_000;

// `status` is 0 if no answer came.
export class CallError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

// The token lasts as long as the tab. The key is shared by all tabs, since it ends with the server.
function credentials() {
  const [token, key] = [sessionStorage.getItem("token"), localStorage.getItem("key")];
  return { ...(token && { Authorization: `Bearer ${token}` }), ...(key && { "X-Console-Key": key }) };
}

// Numbers such as 1.0 and 9007199254740993 would otherwise be shown as other numbers.
const keepDigits = (_, value, context) =>
  typeof value === "number" && context && context.source !== String(value) ? JSON.rawJSON(context.source) : value;

// A reviver makes parsing several times slower, and only these members hold an agent's numbers.
export const parseJson = (text) => JSON.parse(text, /"(data|metadata|result)":/.test(text) ? keepDigits : undefined);

async function request(url, { headers, wait = LONGEST_WAIT, ...options }) {
  let response, body;
  try {
    const signal = wait ? AbortSignal.timeout(wait) : null;
    response = await fetch(url, { ...options, headers: { ...headers, ...credentials() }, signal });
    body = await response.text();
  } catch (error) {
    throw new CallError(error.name === "TimeoutError" ? "The server does not answer." : "The server cannot be reached.");
  }
  const reply = response.headers.get("content-type")?.includes("json") ? parseJson(body) : { error: { message: body } };
  if (reply.error) throw new CallError(reply.error.message, response.status);
  return reply;
}

export const describeSite = (wait) => request("/inspect/api/site", { wait });

export function view(agent, name, query = {}, method = "GET") {
  const { tenant } = address();
  return request(`/inspect/api/${name}?${new URLSearchParams({ agent: agent.prefix, ...(tenant && { tenant }), ...query })}`, { method });
}

const protocolHeaders = (agent) => ({
  "A2A-Version": "1.0",
  ...(agent.extensions.length && { "A2A-Extensions": agent.extensions.join(",") }),
});

export async function call(agent, method, params, headers = {}) {
  const body = JSON.stringify({ jsonrpc: "2.0", id: 1, method, params: { tenant: address().tenant, ...params } });
  headers = { "Content-Type": "application/json", ...protocolHeaders(agent), ...headers };
  return (await request(`${agent.prefix}/`, { method: "POST", headers, body })).result;
}

// Returns the part that names the stored file.
export function upload(agent, file) {
  const query = new URLSearchParams({ name: file.name, tenant: address().tenant ?? "" });
  return request(`${agent.prefix}/files?${query}`, { method: "POST", headers: protocolHeaders(agent), body: file, wait: 0 });
}

export const parseData = (text) => JSON.parse(text, keepDigits);
