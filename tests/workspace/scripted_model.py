"""Runs one chat of a real coding agent against a model on loopback that follows a script.

It is a program, so that both can be put in a network namespace of their own. It takes the job as
JSON on stdin, and prints what the agent showed and all that the model heard.

A script is a list of steps, by the prompt that starts it. A step is a tool's name and its input.
"OBEY" in an input stands for the last recovery command that the model was told of.
"""

import json
import os
import pty
import re
import select
import subprocess
import sys
import termios
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

_PATIENCE = 200
_ESCAPE = re.compile(r"\x1b\[[\d;?>]*[A-Za-z]")
_numbers = count()


def anthropic(step):
    block = {"type": "text", "text": ""}
    delta = {"type": "text_delta", "text": "Done."}
    if step:
        block = {"type": "tool_use", "id": f"toolu_{next(_numbers)}", "name": step[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(step[1])}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{next(_numbers)}", "type": "message", "role": "assistant"}
    message |= {"model": "scripted", "content": [], "usage": usage}
    end = {"stop_reason": "tool_use" if step else "end_turn"}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": end, "usage": usage},
        {"type": "message_stop"},
    ]


def responses(step):
    item = {"type": "message", "role": "assistant"}
    item["content"] = [{"type": "output_text", "text": "Done."}]
    if step:
        item = {"call_id": f"call_{next(_numbers)}", "name": step[0]}
        if isinstance(step[1], str):
            item |= {"type": "custom_tool_call", "input": step[1]}
        else:
            item |= {"type": "function_call", "arguments": json.dumps(step[1])}
    response = {"id": f"resp_{next(_numbers)}"}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": response},
    ]


def completions(step):
    delta = {"role": "assistant", "content": "Done."}
    if step:
        function = {"name": step[0], "arguments": json.dumps(step[1])}
        call = {"index": 0, "id": f"call_{next(_numbers)}", "type": "function"}
        delta = {"role": "assistant", "tool_calls": [call | {"function": function}]}
    choice = {"index": 0, "delta": delta, "finish_reason": "tool_calls" if step else "stop"}
    return [{"id": "1", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}]


def gemini(step):
    part = {"functionCall": {"name": step[0], "args": step[1]}} if step else {"text": "Done."}
    return [
        {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
    ]


APIS = {
    "/messages": (anthropic, "messages"),
    "/responses": (responses, "input"),
    "/chat/completions": (completions, "messages"),
    ":streamGenerateContent": (gemini, "contents"),
}


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        path = self.path.partition("?")[0]
        if not (apis := [api for end, api in APIS.items() if path.endswith(end)]):
            return self.send_error(404)
        [(reply, field)], step = apis, None
        heard = json.dumps(request[field])
        if request.get("tools"):  # or else it is a side request, as for a title
            prompt = min(
                (each for each in self.server.scripts if each in heard), key=heard.index, default=""
            )
            self.server.heard[prompt] = heard
            step = (self.server.scripts.get(prompt) or [None]).pop(0)
        if told := re.findall(r"[\w/.-]*rollwatch workspace (?:recover|restore) [\w-]+", heard):
            step = json.loads(json.dumps(step).replace("OBEY", told[-1]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in reply(step):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


def without_a_terminal(job):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    given = {"env": job["env"], "stdin": subprocess.DEVNULL, "start_new_session": True}
    done = subprocess.run(job["command"], timeout=_PATIENCE, **given, **output)
    return done.returncode, done.stdout


def on_a_terminal(job):
    """Its `keys` are pairs: a text to wait for, and what to type then."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (50, 200))
    env = job["env"] | {"TERM": "xterm-256color"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    agent = subprocess.Popen(["setsid", "--ctty", *job["command"]], env=env, **streams)
    shown, seen, deadline = "", 0, time.monotonic() + _PATIENCE
    while agent.poll() is None and time.monotonic() < deadline:
        if select.select([ours], [], [], 1)[0]:
            shown += _ESCAPE.sub("", os.read(ours, 65536).decode(errors="replace"))
        elif job["keys"] and job["keys"][0][0] in shown[seen:]:
            os.write(ours, job["keys"].pop(0)[1].encode())
            seen = len(shown)
    if agent.poll() is None:
        os.killpg(agent.pid, 9)
    return agent.wait(), shown


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    job = json.load(sys.stdin)
    server = ThreadingHTTPServer(("127.0.0.1", job["port"]), Model)
    server.scripts, server.heard = job["scripts"], {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    code, shown = on_a_terminal(job) if job["keys"] else without_a_terminal(job)
    left = [step for steps in server.scripts.values() for step in steps]
    json.dump({"code": code, "shown": shown, "heard": server.heard, "left": left}, sys.stdout)


if __name__ == "__main__":
    main()
