"""Sends a message with a webhook, and prints what the webhook receives."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

from shout import agent

from a2a_actors import TaskPushNotificationConfig, open_blocking_runtime

states: list[str] = []


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        [(kind, event)] = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).items()
        print(self.headers["X-A2A-Event-Id"], kind)
        if "status" in event:
            states.append(event["status"]["state"])
        self.send_response(204)
        self.end_headers()


if __name__ == "__main__":
    with (
        HTTPServer(("127.0.0.1", 0), Webhook) as server,
        open_blocking_runtime(agent, allow_webhooks=["127.0.0.1"]) as runtime,
    ):
        push = TaskPushNotificationConfig(url=f"http://127.0.0.1:{server.server_port}/")
        runtime.send("hello", push=push, wait=False)
        while "TASK_STATE_COMPLETED" not in states:
            server.handle_request()
        print("The task is completed.")
