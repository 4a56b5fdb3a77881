// Runs where @a2a-js/sdk is installed, with URL TOKEN. Prints the SHA-256 of the file that its stock client got.

import { createHash } from "node:crypto";
import { Message } from "@a2a-js/sdk";
import { ClientFactory } from "@a2a-js/sdk/client";

const [url, token] = process.argv.slice(-2);
const client = await new ClientFactory().createFromUrl(url);
const message = Message.fromJSON({ messageId: "m", role: "ROLE_USER", parts: [{ text: "go" }] });
const task = await client.sendMessage({ message }, { serviceParameters: { Authorization: `Bearer ${token}` } });
const response = await fetch(task.artifacts[0].parts[0].content.value);
console.log(createHash("sha256").update(Buffer.from(await response.arrayBuffer())).digest("hex"));
