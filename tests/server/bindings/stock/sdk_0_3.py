"""Runs under a2a-sdk 0.3: python sdk_0_3.py URL TOKEN. Prints what its stock client saw, as JSON."""

import asyncio
import json
import sys

import httpx
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.types import (
    GetTaskPushNotificationConfigParams,
    Message,
    PushNotificationConfig,
    TaskIdParams,
    TaskPushNotificationConfig,
    TaskQueryParams,
    TextPart,
)


async def say(client, text, task_id=None):
    message = Message(message_id=text, role="user", parts=[TextPart(text=text)], task_id=task_id)
    return [task async for task, _ in client.send_message(message)][-1]


async def main(url, token):
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {token}"}, trust_env=False) as http:
        card = await A2ACardResolver(http, url).get_agent_card()
        client = ClientFactory(ClientConfig(httpx_client=http)).create(card)
        asked = await say(client, "ask")
        states = [asked.status.state.value]
        hook = PushNotificationConfig(url="https://hook.invalid/")
        made = await client.set_task_callback(
            TaskPushNotificationConfig(task_id=asked.id, push_notification_config=hook)
        )
        assert await client.get_task_callback(GetTaskPushNotificationConfigParams(id=asked.id)) == made
        done = await say(client, "stream 3", asked.id)
        states.append((await client.get_task(TaskQueryParams(id=asked.id))).status.state.value)
        states.append(
            (await client.cancel_task(TaskIdParams(id=(await say(client, "ask")).id))).status.state.value
        )
        assert [skill.id for skill in (await client.get_card()).skills] == ["main", "hidden"]
        print(
            json.dumps(
                {"states": states, "text": "".join(part.root.text for part in done.artifacts[0].parts)}
            )
        )


asyncio.run(main(*sys.argv[1:]))
