"""A real ComfyUI on loopback, with the pack in its custom_nodes and all its folders in a scratch directory."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from support import ROOT
from support.comfyui import python_of, version_of

PACK_NAME = "ComfyUI-TiledVideoVAE"


class Rejected(Exception):
    """When the job was queued."""


class Failed(Exception):
    """While it ran."""


class Server:
    def __init__(self, folder, base, port):
        self.folder, self.base, self.url = folder, base, f"http://127.0.0.1:{port}"
        self.python, self.version = python_of(folder), version_of(folder)

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(urllib.request.Request(self.url + path, data), timeout=120) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise Rejected(error.read().decode()) from None

    def queue(self, prompt, **posted):
        answer = self.request("/prompt", {"prompt": prompt, **posted})
        if answer["node_errors"]:
            raise Rejected(json.dumps(answer["node_errors"]))
        return answer["prompt_id"]

    def wait(self, prompt_id):
        deadline = time.monotonic() + 300
        while not (history := self.request(f"/history/{prompt_id}")):
            assert time.monotonic() < deadline, "the job did not end"
            time.sleep(0.03)
        for kind, details in history[prompt_id]["status"]["messages"]:
            if kind == "execution_error":
                raise Failed(f"{details['exception_message']}\n{''.join(details['traceback'][-4:])}")
            if kind == "execution_interrupted":
                raise Failed("interrupted")
        return history[prompt_id]["outputs"]

    def run(self, prompt):
        return self.wait(self.queue(prompt))

    def values(self, *links):
        """Runs the nodes that these outputs need, and returns the outputs."""
        name = uuid.uuid4().hex
        self.run(prompt_for(*(node("ProbeSave", value=link, name=f"{name}{n}") for n, link in enumerate(links))))
        return [torch.load(self.base / f"{name}{number}.pt") for number in range(len(links))]

    def given(self, value):
        """An output that carries `value`."""
        name = uuid.uuid4().hex
        torch.save(value, self.base / f"{name}.pt")
        return node("ProbeLoad", name=name)

    def check(self, name, *args):
        """Runs a function of probe/checks.py inside the host."""
        self.run(prompt_for(node("ProbeCheck", name=name, args=json.dumps(args), once=uuid.uuid4().hex)))

    @contextmanager
    def changed(self, name, *args):
        """Within the block, a function of probe/switch_checks.py has changed the host."""
        self.check(name, *args)
        try:
            yield
        finally:
            self.check("undo")

    def files(self, outputs):
        saved = [file for output in outputs.values() for file in output.get("videos") or output.get("images", [])]
        return [self.base / file["type"] / file["subfolder"] / file["filename"] for file in saved]


class Link:
    """One output of a node. `link[1]` is the same node's second output."""

    def __init__(self, key, nodes, slot=0):
        self.key, self.nodes, self.slot = key, nodes, slot

    def __getitem__(self, slot):
        return Link(self.key, self.nodes, slot)


def node(class_type, **inputs):
    key, links = uuid.uuid4().hex, {name: value for name, value in inputs.items() if isinstance(value, Link)}
    wired = inputs | {name: [link.key, link.slot] for name, link in links.items()}
    return Link(key, prompt_for(*links.values()) | {key: {"class_type": class_type, "inputs": wired}})


def prompt_for(*links):
    return {key: value for link in links for key, value in link.nodes.items()}


def link_folder(link, target):
    """Make `link` lead to a folder. On Windows it is a junction, which takes no privilege as a symbolic link does."""
    if sys.platform == "win32":
        import _winapi

        _winapi.CreateJunction(str(target.resolve()), str(link))
    else:
        link.symlink_to(target)


def _interpreter_of(process):
    """Return the process that runs the Python code. On Windows, an environment's python.exe only starts another."""
    started = psutil.Process(process.pid)
    if sys.platform == "win32":
        for child in started.children():
            if child.cmdline()[1:] == started.cmdline()[1:]:
                return child
    return started


def _stop(process):
    """Kill a Python, and wait until it has let go of its port and its files."""
    with suppress(psutil.NoSuchProcess):
        interpreter = _interpreter_of(process)
        if interpreter.pid != process.pid:
            interpreter.kill()
            interpreter.wait()
    process.kill()
    process.wait()


@contextmanager
def running(folder, base, probe=True, torch_home=None):
    """Measured speeds are kept under `torch_home`, and by default in `base`."""
    for name in "custom_nodes", "input", "models":
        (base / name).mkdir(exist_ok=True)
    link_folder(base / "custom_nodes" / PACK_NAME, ROOT)
    if probe:
        link_folder(base / "custom_nodes" / "probe", ROOT / "tests" / "host" / "probe")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    server, log = Server(folder, base, port), base / "server.log"
    command = [server.python, "main.py"]
    if Path(server.python).parent.name == "python_embeded":
        command.insert(1, "-s")  # as its own launcher does, to keep out the packages of the user's other Pythons
    command += ["--cpu", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"]
    command += ["--base-directory", str(base), "--database-url", "sqlite:///:memory:"]
    environment = os.environ | {"TORCH_HOME": str(torch_home or base / "torch")}
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 240
        while "To see the GUI" not in log.read_text(errors="replace"):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
            time.sleep(0.2)
        server.pid = _interpreter_of(process).pid
        yield server
    finally:
        _stop(process)
