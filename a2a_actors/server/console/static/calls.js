// The page is an ordinary client of the JSON-RPC binding. Its token is kept in memory only.

let token = "";

export function useToken(value) {
  token = value.trim().replace(/^bearer\s+/i, "");
}

const credentials = () => (token ? { Authorization: `Bearer ${token}` } : {});

export const fetchActors = () => fetch("/inspect/actors", { headers: credentials() });

// `params` is JSON text, so that numbers go out as they were typed.
function post(agent, method, params, signal) {
  const headers = { "Content-Type": "application/json", "A2A-Version": "1.0", ...credentials() };
  if (agent.extensions.length) headers["A2A-Extensions"] = agent.extensions.join(",");
  const body = `{"jsonrpc":"2.0","id":1,"method":"${method}","params":${params}}`;
  return fetch(`${agent.prefix}/`, { method: "POST", headers, body, signal });
}

// Integers past 2^53 would otherwise be shown rounded.
const keepDigits = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value;

function resultOf(text) {
  const { result, error } = JSON.parse(text, keepDigits);
  if (error) throw new Error(error.message);
  return result;
}

export async function call(agent, method, params) {
  return resultOf(await (await post(agent, method, params)).text());
}

// Yields the events of each read together, as [{number, event}], so that the page is laid out once for all.
export async function* stream(agent, method, params, signal) {
  const response = await post(agent, method, params, signal);
  if (!response.headers.get("content-type").startsWith("text/event-stream")) resultOf(await response.text());
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let number = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = read.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    const batch = [];
    try {
      for (const line of lines) {
        if (line.startsWith("id: ")) number = line.slice(4);
        if (line.startsWith("data: ")) batch.push({ number, event: resultOf(line.slice(6)) });
      }
    } finally {
      if (batch.length) yield batch; // also those that came before an error
    }
  }
}
